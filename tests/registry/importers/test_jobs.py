"""A large import is written in parts, as a job, and still counts all at once or not at all."""

import contextlib
import uuid
import zlib

import psutil
import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import override_settings

from kb.importers import staging
from kb.models.fleet import Fleet, Node
from kb.models.imports import Import, ImportUpload
from kb.models.incident import Incident, IncidentNode
from registry.importers import finishing, running, submitting
from registry.models.attempt import Attempt
from tests.kb.helpers import listed, ok
from trainkeep_site.accounts.users import create_user
from trainkeep_site.core import jobs
from workers import import_process
from workers.runtime.presence import Presence

SHEET = "title,node,start\n" + "".join(f"Fan,g{n},2025-01-{n:02}\n" for n in range(1, 10))
URL = "/api/v1/imports/csv/"


class Killed(BaseException):
    """Like SIGKILL, it lets nothing clear up."""


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(staging, "BATCH_ROWS", 2)


def kill_at(patch, module, name, call):
    original, calls = getattr(module, name), iter(range(1, 100))

    def dying(*args, **kwargs):
        if next(calls) == call:
            raise Killed
        return original(*args, **kwargs)

    patch.setattr(module, name, dying)


def test_an_upload_is_a_job_whose_record_can_be_polled_and_undone(api, run_jobs, monkeypatch):
    query = "?wait=false&name=jan.csv&column=title=root_cause&column=node=nodes"
    accepted = api.post(URL + query, SHEET, content_type="text/csv")
    assert ok(accepted, 202)["state"] == "queued" and not Incident.objects.exists()

    assert "import" in run_jobs()

    record = ok(api.get(accepted["Location"]))
    assert (record["state"], record["progress"], record["file_name"]) == ("done", 1, "jan.csv")
    assert record["outcome"]["incidents"]["created"] == 9
    assert Incident.objects.filter(root_cause="Fan").count() == 9
    assert ok(api.get("/api/v1/imports/"))["results"] == [record]
    assert not ImportUpload.objects.exists()

    monkeypatch.setattr(submitting, "SMALL_UNDO_BATCHES", 1)
    assert ok(api.post(accepted["Location"] + "undo/"))["state"] == "undoing"
    assert listed(api) == [] and Incident._base_manager.count() == 9
    run_jobs()
    assert not Incident._base_manager.exists()
    assert ok(api.post(accepted["Location"] + "undo/"))["state"] == "undone"


def test_a_job_that_is_refused_keeps_its_reasons(api, run_jobs):
    accepted = api.post(f"{URL}?wait=false", SHEET + "Fan,g1,soon\n", content_type="text/csv")
    run_jobs()
    record = ok(api.get(accepted["Location"]))
    assert record["state"] == "failed" and record["problems"]["file"][0].startswith("Line 11")
    assert not (Fleet.objects.exists() or ImportUpload.objects.exists())


def test_a_large_upload_still_answers_with_its_outcome(api, run_jobs, monkeypatch):
    Presence("test", jobs.QUEUES).announce()
    monkeypatch.setattr(submitting, "SMALL_FILE_BYTES", 10)
    ran = []
    monkeypatch.setattr(submitting.time, "sleep", lambda _: ran.extend(run_jobs()))
    assert ok(api.post(URL, SHEET, content_type="text/csv"))["incidents"]["created"] == 9
    assert "import" in ran
    refusal = ok(api.post(URL, "date\nsoon\nlater\n", content_type="text/csv"), 400)
    assert refusal["error"]["fields"]["file"][0].startswith("Line 2")


def test_a_waiting_upload_shows_no_secret_and_is_read_as_it_was_sent(api, run_jobs):
    sheet = "title,node,start\nLogin with password=hunter2hunter2,g1,2025-01-05\n"
    api.post(f"{URL}?wait=false", sheet, content_type="text/csv")
    stored = bytes(ImportUpload.objects.get().content)
    assert b"hunter2" not in stored
    with pytest.raises(zlib.error):
        zlib.decompress(stored)
    run_jobs()
    incident = Incident.objects.get()
    assert "hunter2" not in incident.title and incident.nodes.get().name == "g1"


def test_a_refusal_quotes_no_part_of_a_secret(api):
    cell = f"see the ticket and use the token hf_{'aB3dE6gH9' * 4}"
    refusal = api.post(URL, f"start,status\n2025-01-05,{cell}\n", content_type="text/csv")
    assert "see the ticket" in refusal.text and "aB3dE" not in refusal.text


def test_a_worker_with_another_key_says_so_or_leaves_it_to_the_request(api, run_jobs, monkeypatch):
    def work_elsewhere(*_):
        with override_settings(SECRET_KEY="that of another machine"):
            run_jobs()

    accepted = api.post(f"{URL}?wait=false", SHEET, content_type="text/csv")
    work_elsewhere()
    record = ok(api.get(accepted["Location"]))
    assert record["state"] == "failed" and "TRAINKEEP_SECRET_KEY" in record["problems"]["file"][0]
    assert not ImportUpload.objects.exists()

    Presence("test", jobs.QUEUES).announce()
    monkeypatch.setattr(submitting, "SMALL_FILE_BYTES", 10)
    monkeypatch.setattr(submitting.time, "sleep", work_elsewhere)
    assert ok(api.post(URL, SHEET, content_type="text/csv"))["incidents"]["created"] == 9


def test_the_rows_of_a_killed_import_never_count_and_are_cleared_up(load, api, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, staging, "insert_history", 3)
        load("csv", SHEET, nodes=9)
    assert Incident._base_manager.count() == 4
    assert listed(api) == listed(api, q="fan") == [] and not IncidentNode.objects.exists()
    assert ok(api.get("/api/v1/fleets/default/reliability/"))["failures"] == 0

    submitting.work_on(None)

    assert Import.objects.get().state == "failed"
    assert not (Incident._base_manager.exists() or Node.objects.exists() or Fleet.objects.exists())


def test_the_upload_of_a_killed_worker_is_imported_once(api, monkeypatch):
    key = ok(api.post(f"{URL}?wait=false", SHEET, content_type="text/csv"), 202)["id"]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, staging, "insert_history", 3)
        submitting.work_on(key)
    submitting.work_on(key)
    assert (Incident.objects.count(), Incident._base_manager.count()) == (9, 9)


def test_a_replacement_that_is_killed_leaves_the_earlier_import_whole(load, monkeypatch):
    load("csv", SHEET)
    before = list(Incident.objects.order_by("id").values_list("id", "occurred_at"))
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, running, "apply_to_fleets", 1)
        load("csv", SHEET, zone="Asia/Tokyo")
    submitting.work_on(None)
    assert list(Incident.objects.order_by("id").values_list("id", "occurred_at")) == before
    assert load("csv", SHEET, zone="Asia/Tokyo").incidents.updated == 9


def test_corrections_that_were_cut_short_are_finished(load, monkeypatch):
    load("csv", SHEET)
    monkeypatch.setattr("trainkeep_site.core.locks._SLICE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        kill_at(patch, finishing, "correct", 1)
        load("csv", SHEET, zone="Asia/Tokyo")
    submitting.work_on(None)
    assert [one.occurred_at.hour for one in Incident.objects.all()] == [15] * 9
    assert list(Import.objects.order_by("id").values_list("state", flat=True)) == [
        "replaced",
        "done",
    ]


def test_a_failure_knows_its_restart_across_batches(load):
    rows = (f"7|NODE_FAIL|2025-01-0{n}T00:00:00|2025-01-0{n}T0{n}:00:00|g1\n" for n in (1, 2, 3))
    load("sacct", "JobID|State|Start|End|NodeList\n" + "".join(rows))
    restarts = [one.restarted_at for one in Incident.objects.order_by("occurred_at")]
    assert [at and at.day for at in restarts] == [2, 3, None]
    assert Attempt.objects.count() == 3


def test_the_pages_map_a_column_follow_the_job_and_undo_it(client, run_jobs, monkeypatch):
    client.force_login(create_user(username="ana", role="oncall", password=None, actor="test"))

    def send(button, **fields):
        file = SimpleUploadedFile("jan.csv", b"Wann,Rechner\n2025-01-05,g1\n")
        return client.post("/import/csv/", {"file": file, button: "yes", **fields}).text

    refused = send("preview")
    assert "No column says when" in refused and 'value="Wann=occurred_at"' in refused
    previewed = send("preview", column=["Wann=occurred_at", ""])
    assert "No column names the nodes" in previewed
    assert 'value="Wann=occurred_at" selected' in previewed and not Import.objects.exists()

    Presence("test", jobs.QUEUES).announce()
    monkeypatch.setattr(submitting, "SMALL_FILE_BYTES", 10)
    assert "Waiting for a worker" in send("store", column=["Wann=occurred_at", "Rechner=nodes"])
    run_jobs()
    key = Import.objects.get().pk
    assert "1 new" in client.get(f"/imports/{key}/").text
    assert "jan.csv" in client.get("/imports/").text
    assert 'value="Rechner=nodes"' in client.get(f"/import/csv/?replace={key}").text
    assert Incident.objects.get().nodes.get().name == "g1"
    assert client.post(f"/imports/{key}/undo/").status_code == 302
    assert not Incident.objects.exists()


@pytest.mark.slow
def test_a_large_upload_outlives_the_process_that_imports_it(server):
    rows = (f"{uuid.uuid4()},apart{n % 9},2025-01-05\n" for n in range(2_000))
    sheet = "title,node,start\n" + "".join(rows)
    key = server.post("imports/csv/?wait=false&fleet=apart", data=sheet).json()["id"]

    def importing():
        found = []
        for child in psutil.Process(server.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * (import_process.__name__ in child.cmdline())
        return found

    server.wait_until(importing)[0].kill()
    server.wait_until(lambda: server.get(f"imports/{key}/").json()["state"] == "done")
    assert server.get(f"imports/{key}/").json()["outcome"]["incidents"]["created"] == 2_000
