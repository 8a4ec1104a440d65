"""A person is asked to correct a time in the future. A machine's report is never refused."""

import uuid
from datetime import datetime, timedelta

import pytest
from django.utils import timezone

from kb.incidents.editing import stamp_now
from kb.models.incident import Incident
from kb.models.notification import Notification
from kb.notifications.incidents import tell_of_running_overruns
from tests.kb.helpers import at, listed, ok, refused, start_attempt, url

INCIDENTS = "/api/v1/incidents/"
FIELDS = ["occurred_at", "detected_at", "restarted_at", "recovered_at", "suspect_since"]


def ahead(**length):
    return timezone.now() + timedelta(**length)


def is_past(stated):
    return datetime.fromisoformat(stated) <= timezone.now()


@pytest.mark.parametrize("field", FIELDS)
def test_on_call_is_refused(api, log_incident, field):
    future = {field: ahead(hours=8)}
    assert refused(api.post(INCIDENTS, {"title": "Died", **future})) == [field]
    assert listed(api) == []
    assert refused(api.patch(url(log_incident(occurred_at=at(0))), future)) == [field]


def test_what_may_lie_ahead(api, log_incident):
    log_incident(occurred_at=ahead(minutes=3))
    log_incident(cause="sdc", nodes=["g1"], suspect_until=ahead(days=1))
    planned = log_incident(kind="planned", occurred_at=ahead(days=1))
    ok(api.patch(url(planned), {"recovered_at": ahead(days=2)}))


def test_a_node_is_not_cleared_in_the_future(api, log_incident):
    incident = log_incident(cause="sdc", nodes=["g1"])
    assert refused(api.post(url(incident, "clear"), {"at": ahead(hours=8)})) == ["at"]


@pytest.mark.parametrize(
    ("role", "source"),
    [("trainer", {}), ("trainer", {"source": "crash"}), ("admin", {"source": "crash"})],
)
def test_a_report_from_a_fast_clock_is_set_back(api_as, role, source):
    client, began = api_as(role), ahead(hours=8)
    report = {"id": uuid.uuid4(), "title": "Died", "run": "llama", **source}
    report |= {"occurred_at": began, "detected_at": began + timedelta(seconds=40)}

    incident = ok(client.post(INCIDENTS, report), 201)

    assert is_past(incident["detected_at"]) and incident["phases"][0]["seconds"] == 40
    assert "were set back" in incident["warnings"][0]
    assert ok(client.post(INCIDENTS, report))["id"] == incident["id"]
    start_attempt(client)
    assert ok(client.get(url(incident)))["restarted_at"]
    assert stamp_now(Incident.objects.get(), "recovered_at", actor="ada").status == "resolved"


def test_a_sound_time_stays_beside_one_that_is_ahead(api_as):
    trainer = api_as("trainer")
    report = {"title": "Died", "occurred_at": at(0), "detected_at": ahead(hours=8)}
    incident = ok(trainer.post(INCIDENTS, report), 201)
    assert datetime.fromisoformat(incident["occurred_at"]) == at(0)
    assert is_past(incident["detected_at"])
    edited = ok(trainer.patch(url(incident), {"recovered_at": ahead(hours=8)}))
    assert is_past(edited["recovered_at"])


def test_a_report_that_taints_keeps_its_times_and_still_pages(api_as):
    began = ahead(hours=8)
    report = {"title": "NaN", "cause": "numerics", "run": "llama", "source": "crash"}
    ok(api_as("trainer").post(INCIDENTS, report | {"occurred_at": began}), 201)
    assert Incident.objects.get().occurred_at == began

    Incident.objects.update(created_at=ahead(minutes=-6))
    tell_of_running_overruns()
    assert Notification.objects.get(event="budget_overrun").severity == "critical"


def test_an_alert_from_a_fast_clock_starts_and_ends_now(api):
    alert = {"labels": {"alertname": "LinkDown", "node": "g1"}, "startsAt": ahead(hours=8)}
    for one in (alert, alert | {"status": "resolved", "endsAt": ahead(hours=9)}):
        ok(api.post("/api/v1/alerts/alertmanager/", {"alerts": [one]}))
    (incident,) = listed(api)
    assert is_past(incident["occurred_at"]) and is_past(incident["recovered_at"])
