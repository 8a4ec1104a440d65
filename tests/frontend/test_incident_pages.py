import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from kb import incidents
from kb.models.incident import Incident
from tests.frontend.reading import Document, submit, text_of

NEW = "/incidents/new/"
LOG = (
    "2025-03-30 01:10:00 step 10\n"
    "2025-03-30 01:12:03 gpu017 kernel: NVRM: Xid (PCI:0000:9a:00): 79, "
    "GPU has fallen off the bus.\n"
)


@pytest.fixture
def incident(db):
    return incidents.create_incident(actor="t", title="Link flaps", nodes=["gpu1"])[0]


def page_of(incident):
    return f"/incidents/{incident.pk}/"


def test_only_the_title_is_required(web):
    response = web.post(NEW, {"title": "Job hangs"}, follow=True)

    stored = Incident.objects.get()
    assert (stored.title, stored.cause, stored.source) == ("Job hangs", "unknown", "manual")
    assert response.redirect_chain == [(page_of(stored), 302)]


def test_times_are_typed_and_shown_in_the_viewers_zone(web):
    web.cookies["trainkeep_zone"] = "Asia%2FTokyo"

    response = submit(web, NEW, "title", title="x", occurred_at="30 Mar 2025 3:12am")

    assert Incident.objects.get().occurred_at == datetime(2025, 3, 29, 18, 12, tzinfo=UTC)
    assert "Occurred 2025-03-30 03:12:00" in text_of(response)


def test_what_a_service_refuses_is_shown_at_its_field_with_all_that_was_typed(web):
    typed = {"title": "x", "log": LOG, "occurred_at": "5 min ago", "detected_at": "10 min ago"}

    response = submit(web, NEW, "title", **typed)

    assert response.status_code == 400
    assert list(response.context["form"].errors) == ["detected_at"]
    assert Document(response).form("title").items() >= typed.items()
    assert not Incident.objects.exists()


def test_a_second_click_logs_nothing_twice_but_a_changed_form_does(web):
    values = Document(web.get(NEW)).form("title") | {"title": "x", "log": LOG}

    for title in ("x", "x", "y"):
        web.post(NEW, values | {"title": title})

    assert sorted((one.title, one.evidence.count()) for one in Incident.objects.all()) == [
        ("x", 1),
        ("y", 1),
    ]


def test_a_form_that_is_sent_again_with_another_log_loses_neither(web):
    values = Document(web.get(NEW)).form("title") | {"title": "x"}
    for words in (b"one", b"two"):
        web.post(NEW, values | {"log_files": SimpleUploadedFile("job.log", words)})
    assert sorted(Incident.objects.values_list("evidence__text", flat=True)) == ["one", "two"]


def test_an_uploaded_log_suggests_the_fields_and_what_fixed_it_before(web):
    incidents.create_incident(actor="t", title="Old", log=LOG, recovery_action="Reseated the riser")
    upload = SimpleUploadedFile("job.log.gz", gzip.compress(LOG.encode()))

    response = web.post(f"{NEW}suggestions/", {"log_files": upload})

    fill = json.loads(response.context["fill"])
    assert (fill["cause"], fill["nodes"]) == ("gpu", "gpu017")
    assert fill["occurred_at"] == "2025-03-30 01:12:03"
    assert "Reseated the riser" in text_of(response)
    assert "Runbook: GPU failure" in text_of(response)


def test_a_mistyped_run_draws_a_warning(web):
    assert "Check the spelling" in text_of(submit(web, NEW, "title", title="x", run="lama"))


def test_one_click_stamps_each_phase_and_the_last_resolves(web, incident):
    for field in ("detected_at", "localized_at", "restarted_at", "recovered_at"):
        assert Document(web.get(page_of(incident))).form("field")["field"] == field
        submit(web, page_of(incident), "field")

    incident.refresh_from_db()
    assert incident.status == "resolved"


def test_an_edit_changes_only_what_was_changed(web, incident):
    values = Document(web.get(f"{page_of(incident)}edit/")).form("title")
    incidents.update_incident(incident, actor="other", root_cause="A cable")

    web.post(f"{page_of(incident)}edit/", values | {"title": "Port 3 flaps"})

    stored = Incident.objects.get()
    assert (stored.title, stored.root_cause) == ("Port 3 flaps", "A cable")
    assert stored.occurred_at == incident.occurred_at


def test_two_edits_of_one_field_are_both_seen_before_one_wins(web, incident):
    url = f"{page_of(incident)}edit/"
    values = Document(web.get(url)).form("title")
    incidents.update_incident(incident, actor="other", root_cause="A cable")

    refused = web.post(url, values | {"root_cause": "A switch"})

    assert "What is saved now A cable" in text_of(refused)
    assert Incident.objects.get().root_cause == "A cable"
    web.post(url, Document(refused).form("title"))
    assert Incident.objects.get().root_cause == "A switch"


def test_evidence_is_attached_whole_or_not_at_all(web, incident):
    url = f"{page_of(incident)}evidence/"

    assert submit(web, url, "log", log=LOG, url="javascript:alert(1)").status_code == 400
    assert not incident.evidence.exists()

    page = SimpleUploadedFile("report.html", b"<script>alert(1)</script>")
    response = submit(web, url, "log", log=LOG, file=page)

    assert b"<mark>2025-03-30 01:12:03 gpu017" in response.content
    download = web.get(f"/incidents/evidence/{incident.evidence.get(kind='file').pk}/download/")
    assert download["Content-Type"] == "application/octet-stream"
    assert download["Content-Disposition"] == 'attachment; filename="report.html"'


def test_merging_takes_a_pasted_address(web, incident):
    other, _ = incidents.create_incident(actor="t", title="The same")

    pasted = {"into": f"http://testserver{page_of(incident)}"}
    shown = web.post(f"{page_of(other)}merge/", pasted).context["shown"]
    web.post(f"{page_of(other)}merge/", pasted | {"shown": shown})

    assert "Merged into Link flaps" in text_of(web.get(page_of(other)))


def test_the_export_holds_what_the_filters_show(web, incident):
    old = timezone.now() - timedelta(days=9)
    incidents.create_incident(actor="t", title="Link flaps again", occurred_at=old)
    incidents.create_incident(actor="t", title="Disk full")
    query = "?q=flaps&since=2+days+ago"

    listed = web.get(f"/incidents/{query}")
    exported = b"".join(web.get(f"/incidents/export.csv{query}").streaming_content)

    assert listed.context["page"].rows == [incident]
    assert f"/incidents/export.csv{query}".replace("&", "&amp;") in listed.content.decode()
    rows = csv.DictReader(io.StringIO(exported.decode("utf-8-sig")))
    assert [row["title"] for row in rows] == ["Link flaps"]


def test_an_export_with_an_unreadable_filter_is_refused_rather_than_widened(web, incident):
    assert web.get("/incidents/export.csv?since=whenever").status_code == 400


def test_a_button_never_sends_the_user_to_another_site(web, incident):
    response = web.post(f"{page_of(incident)}restore/", {"back": "//elsewhere.invalid/"})

    assert response.url == "/"
