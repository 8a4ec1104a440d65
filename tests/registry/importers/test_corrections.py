"""Correcting, replacing and undoing imports."""

import pytest
from django.core.exceptions import ValidationError

from kb import incidents
from kb.fleet.inventory import ensure_fleet
from kb.importers.base import record_id
from kb.incidents import PastIncident, store_history
from kb.models.fleet import Fleet, FleetSize, Node
from kb.models.imports import Import, ImportBatch
from kb.models.incident import Incident
from kb.models.run import Run
from kb.models.span import ObservedSpan
from registry.importers import Options, import_file, undo_import
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from tests.kb.helpers import listed, ok
from trainkeep.times import parse_time
from trainkeep_site.core.errors import Conflict

HEADER = "title,cause,node,start,end\n"
FAN = "Fan,host,g1,2025-01-05 10:00,2025-01-05 12:00\n"
XID = "Xid,gpu,g2,2025-01-06 10:00,2025-01-06 11:00\n"
LINK = "Link,network,g3,2025-01-07 10:00,2025-01-07 10:30\n"
JOBS = """\
JobID|JobName|State|Start|End|NodeList|FailedNode
7|llama|NODE_FAIL|2025-01-20T01:00:00|2025-01-20T05:00:00|g[1-8]|g3
8|eval|COMPLETED|2025-01-20T10:00:00|2025-01-20T11:00:00|g4|
"""


def stored():
    """Title, cause, node, and the hours of its start and of its node's return."""
    return [
        (one.title, one.cause, link.node.name, one.occurred_at.hour, link.cleared_at.hour)
        for one in Incident.objects.filter(status__in=Incident.STANDING).order_by("occurred_at")
        for link in one.node_links.all()
    ]


def undo(outcome):
    return undo_import(Import.objects.get(pk=outcome.id), actor="ana")


def replace(outcome, content, format="csv", **more):
    preview = more.pop("preview", False)
    about = {"actor": "ana", "replace": outcome.id, "preview": preview}
    return import_file(format, content.encode(), Options(**more), **about)


def assert_nothing_is_left():
    for model in (Incident, Attempt, Run, Node, Fleet, FleetSize, ObservedSpan, ImportBatch):
        assert not model._base_manager.exists(), model


def test_undo_removes_all_that_an_import_made(load, api, run_jobs):
    outcome = load("csv", "date,node,run,rack\n2025-01-05,g1,llama,R1\n", fleet="a", nodes=10)
    ok(api.get("/api/v1/fleets/a/reliability/"))
    assert undo(outcome).state == "undone"
    assert_nothing_is_left()
    assert listed(api, q="llama") == []
    assert load("csv", "date,node\n2025-01-05,g1\n", fleet="a").incidents.created == 1


def test_undo_leaves_what_was_there_before(load):
    load("csv", "date,node,rack\n2024-01-01,g1,R1\n", nodes=8, start="2024-01-01")
    undo(load("csv", "date,node,rack\n2025-01-05,g1,R2\n", nodes=10, start="2024-01-01"))
    assert Incident.objects.get().occurred_at.year == ObservedSpan.objects.get().until.year == 2024
    assert (FleetSize.objects.get().nodes, Node.objects.get().rack) == (8, "R1")


def test_corrected_rows_are_stored_and_can_be_taken_back(load, api):
    load("csv", "id," + HEADER + "T-1," + FAN + "T-2," + XID)
    before, ids = stored(), set(Incident.objects.values_list("id", flat=True))
    corrected = "id," + HEADER + "T-1,Riser,gpu,g7,2025-01-05 09:00,2025-01-05 14:00\nT-2," + XID

    assert "cause from 'host' to 'gpu'" in load("csv", corrected, preview=True).corrections[0]
    assert stored() == before
    outcome = load("csv", corrected)

    assert vars(outcome.incidents) == {"created": 0, "updated": 1, "unchanged": 1}
    assert stored() == [("Riser", "gpu", "g7", 9, 14), before[1]]
    assert set(Incident.objects.values_list("id", flat=True)) == ids
    assert (len(listed(api, q="riser")), listed(api, q="fan")) == (1, [])
    undo(outcome)
    assert stored() == before and not Node.objects.filter(name="g7").exists()


@pytest.mark.parametrize("later", [FAN + XID, FAN + XID + LINK])
def test_the_right_zone_moves_the_incidents_and_doubles_none(load, later):
    load("csv", HEADER + FAN + XID)
    outcome = load("csv", HEADER + later, zone="Asia/Tokyo")
    assert outcome.incidents.updated == 2
    assert stored()[:2] == [("Fan", "host", "g1", 1, 3), ("Xid", "gpu", "g2", 1, 2)]
    assert Incident.objects.count() == later.count("\n")
    assert load("csv", HEADER + later).id is None  # It is read as it was the last time.


def test_an_old_copy_sent_again_takes_back_no_correction(load):
    load("csv", HEADER + FAN)
    load("csv", HEADER + FAN.replace("12:00", "15:00"))
    assert load("csv", HEADER + FAN).incidents.updated == 0
    assert stored() == [("Fan", "host", "g1", 10, 15)]


def test_an_empty_cell_erases_only_in_a_replacement(load):
    first = load("csv", HEADER + FAN)
    bare = HEADER + "Fan,,g1,2025-01-05 10:00,\n"
    assert load("csv", bare).incidents.unchanged == 1
    replace(first, bare)
    fields = ("cause", "status", "recovered_at", "node_links__cleared_at")
    assert Incident.objects.values_list(*fields).get() == ("unknown", "open", None, None)


def test_a_correction_overwrites_no_edit(load):
    load("csv", HEADER + FAN)
    incidents.update_incident(Incident.objects.get(), actor="ana", cause="storage")
    outcome = load("csv", HEADER + FAN.replace("host", "gpu").replace("12:00", "15:00"))
    assert stored() == [("Fan", "storage", "g1", 10, 15)]
    assert any("Not all of 1 row is stored" in warning for warning in outcome.warnings)


def test_the_row_numbers_of_another_month_overwrite_nothing(load):
    load("csv", "number," + HEADER + "1," + FAN)
    february = "number," + HEADER + "1," + XID.replace("-01-", "-02-")
    assert load("csv", february).incidents.created == 1
    assert load("csv", february.replace("Xid", "Xid 79")).incidents.updated == 1
    assert [row[0] for row in stored()] == ["Fan", "Xid 79"]


@pytest.mark.parametrize(
    "january",
    [
        f"id,{HEADER}1,{FAN}2,{XID}",
        "id,node,start\n1,g1,2025-01-05\n2,g2,2025-01-06\n",
        "id,node,start\nT-1,g1,2025-01-05\nT-2,g2,2025-01-06\n",
    ],
)
def test_a_node_that_heads_two_months_sheets_has_failed_twice(load, january):
    load("csv", january)
    assert load("csv", january.replace("-01-0", "-02-1")).incidents.created == 2
    assert sorted(one.occurred_at.month for one in Incident.objects.all()) == [1, 1, 2, 2]


def test_a_wrong_year_in_every_numbered_row_is_corrected(load):
    sheet = f"id,{HEADER}1,{FAN}2,{XID}"
    load("csv", sheet.replace("2025", "2024"))
    load("csv", sheet)
    assert [one.occurred_at.year for one in Incident.objects.all()] == [2025, 2025]


def test_a_later_edition_may_move_a_numbered_row_to_another_month(load):
    load("csv", f"id,{HEADER}1,{FAN}2,{XID}")
    load("csv", f"id,{HEADER}1,{FAN}2,{XID.replace('-01-', '-02-')}")
    assert sorted(one.occurred_at.month for one in Incident.objects.all()) == [1, 2]


@pytest.mark.parametrize(
    ("wrong", "right", "expected"),
    [
        ("g2", "g7", ("Xid", "gpu", "g7", 10, 11)),
        ("Xid", "Xid 79", ("Xid 79", "gpu", "g2", 10, 11)),
        ("06 10:00", "06 08:00", ("Xid", "gpu", "g2", 8, 11)),
    ],
)
def test_a_corrected_row_with_no_id_is_not_doubled(load, wrong, right, expected):
    load("csv", HEADER + FAN + XID)
    before, corrected = stored(), HEADER + FAN + XID.replace(wrong, right)
    outcome = load("csv", corrected)
    assert stored() == [before[0], expected]
    assert load("csv", corrected + "\n").incidents.unchanged == 2
    undo(outcome)
    assert stored() == before


def test_rows_with_no_id_can_be_corrected_one_after_another(load):
    sheet = HEADER + FAN + XID + LINK
    load("csv", sheet, zone="Asia/Tokyo")
    load("csv", sheet := sheet.replace("g2", "g7"))
    load("csv", sheet.replace("Fan", "PSU"))
    assert [row[::2] for row in stored()] == [("PSU", "g1", 3), ("Xid", "g7", 2), ("Link", "g3", 1)]


def test_another_node_that_failed_at_the_same_time_is_another_incident(load):
    load("csv", HEADER + FAN + XID)
    load("csv", HEADER + FAN + XID.replace("g2", "g7") + XID)
    load("csv", HEADER + FAN.replace("g1", "g8"))
    assert sorted(row[2] for row in stored()) == ["g1", "g2", "g7", "g8"]


def test_a_later_edition_keeps_the_zone(load):
    load("csv", HEADER + FAN + XID, zone="Asia/Tokyo")
    load("csv", HEADER + FAN + XID + LINK)
    load("csv", HEADER + FAN + XID + LINK.replace("10:30", "12:00"))
    assert [row[3:] for row in stored()] == [(1, 3), (1, 2), (1, 3)]
    load("csv", HEADER + XID + FAN + LINK, zone="UTC")
    assert [row[3] for row in stored()] == [10, 10, 10]


def test_rows_that_release_1_0_stored_are_recognised(load):
    fleet = ensure_fleet()
    for hour in (9, 10):
        at = parse_time(f"2025-01-05 {hour}:00")
        key = record_id("table", "default", at.isoformat(), "fan", "", ["g1"], 0)
        past = Incident(id=key, title="Fan", source="import", occurred_at=at)
        store_history(fleet, [PastIncident(past, {"g1": None})], actor="import")
    sheet = "title,node,start\nFan,g1,2025-01-05 10:00\nFan,g1,2025-01-05 11:00\n"
    outcome = load("csv", sheet, zone="Europe/Paris")
    assert vars(outcome.incidents) == {"created": 0, "updated": 0, "unchanged": 2}


def test_a_replacement_is_the_whole_truth(load):
    first = load("csv", HEADER + FAN + XID, nodes=10)
    fan = Incident.objects.get(title="Fan").id
    assert replace(first, HEADER + FAN + LINK, preview=True).removed == 1
    with pytest.raises(ValidationError, match="Line 3"):
        replace(first, HEADER + FAN + "Link,,,soon\n")
    with pytest.raises(ValidationError, match="is in the fleet default"):
        replace(first, HEADER + FAN, fleet="b")
    assert [row[0] for row in stored()] == ["Fan", "Xid"]

    second = replace(first, HEADER + FAN + LINK)

    assert [row[0] for row in stored()] == ["Fan", "Link"]
    assert Incident._base_manager.count() == 2 and Incident.objects.get(title="Fan").id == fan
    assert (ObservedSpan.objects.get().until.day, FleetSize.objects.get().nodes) == (7, 10)
    assert sorted(Node.objects.values_list("name", flat=True)) == ["g1", "g3"]
    with pytest.raises(Conflict, match="is replaced"):
        undo(first)
    undo(second)
    assert_nothing_is_left()


def test_an_import_that_a_later_one_relies_on_is_undone_after_it(load):
    first, second = load("csv", HEADER + FAN), load("csv", HEADER + FAN + XID)
    with pytest.raises(Conflict, match=f"also in import {second.id}"):
        undo(first)
    undo(second)
    assert [row[0] for row in stored()] == ["Fan"]
    undo(first)
    assert_nothing_is_left()


def test_undo_keeps_what_people_wrote_and_counts_it_no_longer(load):
    outcome = load("csv", HEADER + FAN + XID)
    incidents.add_comment(Incident.objects.get(title="Fan"), "Called the vendor", actor="ana")

    assert "'Fan'" in undo(outcome).outcome["warnings"][0]

    kept = Incident.objects.get()
    assert kept.status == "dismissed" and kept.timeline.filter(text="Called the vendor").exists()
    load("csv", HEADER + FAN + XID)
    assert [row[0] for row in stored()] == ["Fan", "Xid"]


def test_taint_follows_an_import_its_correction_and_its_undo(load, story):
    attempt = story.start(0, nodes=["n1"])
    early, late = story.save(100, 1, attempt), story.save(200, 5, attempt)

    def sheet(since):
        return f"id,cause,node,start,suspect_since\nA,sdc,n1,{story.at(6)},{story.at(since)}\n"

    first = load("csv", sheet(3))
    assert (story.tainted(), story.resume_id()) == ({late}, early)
    second = load("csv", sheet(0.5))
    assert story.tainted() == {early, late}
    undo(second)
    assert story.tainted() == {late}
    undo(first)
    assert (story.tainted(), story.resume_id()) == (set(), late)


def test_corruption_on_an_idle_node_taints_a_job_that_is_reported_later(load, story):
    load("csv", f"cause,node,start\nsdc,n1,{story.at(2)}\n")
    saved = story.save(100, 5, story.start(3, nodes=["n1"]))
    assert story.tainted() == {saved}


def test_jobs_in_the_right_zone_replace_those_in_the_wrong_one(load):
    load("sacct", JOBS)
    assert ObservedSpan.objects.values_list("since__hour", "until__hour").get() == (1, 11)
    outcome = load("sacct", JOBS, zone="Europe/Paris", runs="name")

    attempts = Attempt._base_manager.order_by("started_at")
    assert [(one.run.name, one.started_at.hour) for one in attempts] == [("llama", 0), ("eval", 9)]
    assert Incident._base_manager.get().attempt_id == attempts[0].id
    assert Run.objects.count() == 2
    assert load("sacct", JOBS + "\n", zone="Europe/Paris", runs="name").id is None
    undo(outcome)
    assert_nothing_is_left()


def test_undoing_imported_jobs_deletes_no_checkpoint(load, story):
    start, end = (story.at(hour)[:19] for hour in (0, 4))
    outcome = load(
        "sacct", f"JobID|JobName|State|Start|End\n1|llm|FAILED|{start}|{end}", runs="name"
    )
    saved = story.save(100, 2)
    assert Checkpoint.objects.get().attempt.job_id == "1"
    undo(outcome)
    assert story.resume_id() == saved and Checkpoint.objects.get().attempt.implicit
    assert not Incident._base_manager.exists()


def test_a_kernel_log_read_in_the_right_zone_is_not_doubled(load):
    log = "Mar  2 2025 10:00:00 g1 kernel: NVRM: Xid (PCI:0000:9b:00): 79, fallen off the bus."
    load("dmesg", log)
    outcome = load("dmesg", log, zone="Asia/Tokyo")
    assert Incident._base_manager.get().occurred_at.hour == 1
    undo(outcome)
    assert_nothing_is_left()
