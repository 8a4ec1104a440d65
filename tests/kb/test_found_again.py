import gzip
import random
from datetime import UTC, datetime
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection
from markdown_it import MarkdownIt

from kb import incidents
from kb.models.evidence import EvidenceFile
from kb.models.incident import Incident, IncidentTerms
from tests.kb.helpers import XID_79, listed, ok, url
from trainkeep.times import parse_until

LONG_LOG = "warming up\n" + "all is well\n" * 20_000 + "the quokka left\n"


def titles(api, **query):
    return sorted(one["title"] for one in listed(api, **query))


def attach(incident, name, content):
    stored = Incident.objects.get(id=incident["id"])
    return incidents.add_file(stored, name, content, actor="test")[0]


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("2025-03-01", "2025-03-01T23:00"),
        ("1 March 2025", "2025-03-01T23:00"),
        ("2025-03-30", "2025-03-30T22:00"),  # A day of 23 hours.
        ("2025-03-01 00:00", "2025-02-28T23:00"),
        ("2025-03-01 midnight", "2025-02-28T23:00"),
        ("2025-03-01T12:00:00Z", "2025-03-01T12:00"),
        ("20250301T1200", "2025-03-01T11:00"),
        ("1740830400", "2025-03-01T12:00"),
    ],
)
def test_until_includes_a_day_that_has_no_time(text, end):
    assert parse_until(text, "Europe/Berlin") == datetime.fromisoformat(end).replace(tzinfo=UTC)


def test_a_day_to_the_same_day_finds_that_day(api, log_incident):
    for title, time in [("late", "2025-03-01T23:59:59Z"), ("next", "2025-03-02T00:00:00Z")]:
        log_incident(title, occurred_at=time)
    assert titles(api, since="2025-03-01", until="2025-03-01") == ["late"]
    assert titles(api, until="2025-03-01T00:00:00Z") == []


def test_a_name_and_its_number_are_found_however_they_are_typed(api, log_incident):
    log_incident("Xid 79 again")
    log_incident("kernel", log=XID_79)
    log_incident("Xid 48 on rank 79", nodes=["gpu018"])
    assert titles(api, q="Xid79") == titles(api, q="xid79") == ["Xid 79 again", "kernel"]
    assert titles(api, q="GPU017") == titles(api, node="GPU017") == ["kernel"]


def test_the_end_of_a_log_and_text_files_are_searched(api, log_incident):
    log_incident("log", log=LONG_LOG)
    attach(log_incident("packed"), "job.log.gz", gzip.compress(LONG_LOG.encode()))
    attach(log_incident("wide"), "notes.txt", "a quokka".encode("utf-16"))
    attach(log_incident("binary"), "core", random.Random(0).randbytes(5_000) + b" quokka ")
    assert titles(api, q="quokka") == ["log", "packed", "wide"]
    assert titles(api, q="warming") == ["log", "packed"]


def test_what_an_earlier_release_stored_is_indexed_too(api, log_incident):
    attach(log_incident("Xid 79", log=LONG_LOG), "notes.txt", b"a wombat")
    IncidentTerms.objects.update(terms="xid 79")
    EvidenceFile.objects.update(searched_text=None)
    migration = import_module("kb.migrations.0020_index_more_words")
    migration.index_more(apps, SimpleNamespace(connection=connection))
    assert titles(api, q="xid xid79 quokka wombat") == ["Xid 79"]


def test_a_postmortem_has_unrecognised_logs_and_links_that_work(api, log_incident):
    graph = "http://graphs.invalid/d/a_b_?from=1&to=2&var=x*y"
    incident = log_incident(log=LONG_LOG, root_cause=f"See {graph}, and *weep*.")
    file = attach(incident, "ecc.txt", b"0 errors")
    ok(api.post(url(incident, "evidence"), {"url": f"{graph}&z=3", "title": "Graph"}), 201)

    page = MarkdownIt().enable("table").render(api.get(url(incident, "postmortem")).text)
    assert "the quokka left" in page and ", and *weep*." in page
    download = f"http://127.0.0.1:8000/incidents/evidence/{file.id}/download/"
    for link in (graph, f"{graph}&z=3", download):
        assert f'<a href="{link.replace("&", "&amp;")}">' in page


def test_recurring_unknown_errors_are_offered_until_a_signature_knows_them(api, log_incident):
    def crash(number, words, **fields):
        log = (
            f"step {number} loss 2.{number}\n[rank{number}]: {words}\n"
            f"srun: error: gpu{number}: task 0: Exited with exit code 1\n"
        )
        return log_incident(f"Crash {number}", log=log, **fields)["id"]

    pumps = [crash(1, "coolant pump 7 stalled at 12 rpm")]
    pumps += [crash(n, f"coolant pump {n} stalled at {n}00 rpm", cause="host") for n in (2, 3)]
    for number, words in enumerate(["the door is ajar", "the door is ajar", "once only"], 4):
        crash(number, words)
    for _ in range(4):
        log_incident(log=XID_79)

    first, second = ok(api.get("/api/v1/signatures/unknown-errors/"))["results"]
    assert first["incidents"] == pumps[::-1]
    assert first["pattern"] == r"coolant pump \d+ stalled at \d+ rpm"
    assert second["pattern"] == "the door is ajar"

    offer = {"name": "Pump", "pattern": first["pattern"], "cause": first["cause"]}
    ok(api.post("/api/v1/signatures/", offer), 201)
    assert ok(api.get("/api/v1/signatures/unknown-errors/"))["results"] == [second]
    assert log_incident(log="coolant pump 9 stalled at 3 rpm\n")["cause"] == "host"
