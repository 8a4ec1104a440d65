"""The incident form stores what it shows, and says in the user's words why it cannot."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from kb.models.incident import Incident
from tests.frontend.reading import text_of
from tests.kb.helpers import XID_79, ok, start_attempt, url

NEW = "/incidents/new/"


def test_what_was_removed_from_the_suggestions_stays_out(web, api):
    start_attempt(api, nodes=["gpu017"], started_at="2020-01-01T00:00:00Z")
    web.post(NEW, {"title": "Both", "log": XID_79, "cause": "unknown", "typed": "cause nodes"})
    web.post(NEW, {"title": "Run", "log": XID_79, "typed": "run"})
    stored = Incident.objects.order_by("title")
    assert [(one.cause, bool(one.advice), one.nodes.count(), one.run) for one in stored] == [
        ("unknown", False, 0, None),
        ("gpu", True, 1, None),
    ]


def test_advice_goes_and_comes_with_its_cause(api, log_incident):
    incident = log_incident(log=XID_79)
    corrected = ok(api.patch(url(incident), {"cause": "software"}))
    assert (corrected["advice"], corrected["signature"]) == ("", "")
    assert ok(api.patch(url(incident), {"cause": "gpu"}))["advice"] == incident["advice"] != ""


def test_a_log_in_local_time_is_read_in_the_zone_that_is_given(web):
    at = timezone.now().replace(microsecond=0) - timedelta(minutes=5)
    log = f"{at + timedelta(hours=8):%Y-%m-%d %H:%M:%S}{XID_79[15:]}"
    beside = web.post(NEW + "suggestions/", {"log": log})
    assert "lie in the future" in beside.text and "occurred_at" not in beside.context["fill"]

    web.post(NEW, {"title": "Xid", "log": log, "log_zone": "Asia/Shanghai"})
    assert Incident.objects.get().occurred_at == at


def test_a_future_time_is_refused_unless_the_stop_is_planned(web):
    typed = {"title": "Stop", "occurred_at": f"{timezone.now() + timedelta(hours=8):%F %T}"}
    assert "lies in the future" in web.post(NEW, typed).text
    assert web.post(NEW, typed | {"kind": "planned"}).status_code == 302


def test_times_are_compared_and_named_as_they_were_typed(web):
    web.cookies["trainkeep_zone"] = "Asia/Tokyo"
    typed = {"title": "Stop", "detected_at": "2025-03-01 17:51:06"}
    for early in ("17:50", "17:51:00"):
        answer = web.post(NEW, typed | {"localized_at": f"2025-03-01 {early}"})
        assert "Cannot be before “Detected” (2025-03-01 17:51:06)." in text_of(answer)
    web.post(NEW, typed | {"localized_at": "2025-03-01 17:51"})
    assert Incident.objects.get().localized_at == datetime(2025, 3, 1, 8, 51, 6, tzinfo=UTC)


@pytest.mark.parametrize(
    ("action", "said"), [(None, "already stamped as detected"), ("dismiss", "is dismissed")]
)
def test_a_stamp_that_changes_nothing_says_so(web, api, log_incident, action, said):
    incident = log_incident(detected_at=timezone.now())
    if action:
        ok(api.post(url(incident, action), {}))
    answer = web.post(f"/incidents/{incident['id']}/stamp/", {"field": "detected_at"}, follow=True)
    assert said in text_of(answer)


def test_a_narrow_overrun_shows_its_seconds(web, log_incident):
    now = timezone.now()
    incident = log_incident(restarted_at=now - timedelta(seconds=602), recovered_at=now)
    assert "10 min + 2 s" in web.get(f"/incidents/{incident['id']}/").text
