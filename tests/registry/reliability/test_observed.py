"""Time for which there is no record is not time without faults."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import pytest
from django.http import QueryDict
from django.utils import timezone
from pytest import approx

from frontend.periods import period_in
from kb import incidents
from kb.fleet import fleets
from kb.fleet.inventory import ensure_fleet
from kb.spans import forget_spans, record_span
from registry.importers import Options, import_file
from registry.reliability import snapshots
from registry.reliability.periods import Period

ROUTE = "/api/v1/fleets/lab/"


def day(month, number):
    return datetime(2025, month, number, tzinfo=UTC)


def fail(fleet, at, node="a1", hours=0):
    ended = at + timedelta(hours=hours)
    incident, _ = incidents.create_incident(
        actor="t", title="Fault", fleet=fleet, nodes=[node], occurred_at=at, recovered_at=ended
    )
    incident.node_links.update(cleared_at=ended)


@pytest.fixture
def lab(db):
    """Ten nodes, and a source for January 2025 with four failures of 12 hours each."""
    fleet = ensure_fleet("lab")
    fleets.set_size(fleet, 10, day(1, 1))
    record_span(fleet, "january", day(1, 1), day(2, 1))
    for number in (3, 10, 17, 24):
        fail(fleet, day(1, number), f"a{number}", hours=12)
    return fleet


def test_exposure_ends_with_the_source(api, lab):
    metrics = api.get(f"{ROUTE}reliability/").json()
    assert (metrics["failures"], metrics["node_mtbf_days"]) == (4, (310 - 2) / 4)
    assert (metrics["since"], metrics["until"]) == ("2025-01-01T00:00:00Z", "2025-02-01T00:00:00Z")
    quarter = api.get(f"{ROUTE}reliability/?quarter=2025-Q1").json()
    assert (quarter["node_mtbf_days"], [gap["days"] for gap in quarter["gaps"]]) == (77, [59])
    february = api.get(f"{ROUTE}reliability/?month=2025-02").json()
    assert (february["observed_days"], february["node_mtbf_ci95_days"]) == (0, [None, None])


def test_the_gap_between_two_sources_counts_as_no_time(api, lab):
    record_span(lab, "march", day(3, 1), day(4, 1))
    fail(lab, day(3, 5), hours=24)
    metrics = api.get(f"{ROUTE}reliability/").json()
    assert metrics["node_mtbf_days"] == approx((620 - 3) / 5)
    assert metrics["nodes_down"]["mean"] == approx(3 / 62)
    assert [(gap["since"][:10], gap["days"]) for gap in metrics["gaps"]] == [("2025-02-01", 28)]
    spares = api.get(f"{ROUTE}spares/").json()
    assert [at[:10] for at in spares["backtest_days"][:2]] == ["2025-01-31", "2025-03-01"]
    assert len(spares["daily_peak_down"]) == 62 - 30
    assert api.get("/api/v1/nodes/a1/reliability/").json()["node_mtbf_days"] == 61

    forget_spans("march")
    assert api.get(f"{ROUTE}reliability/").json()["observed_days"] == 32


def test_a_recent_report_adds_only_its_own_days(api, lab):
    fail(lab, timezone.now() - timedelta(days=2))
    metrics = api.get(f"{ROUTE}reliability/").json()
    assert metrics["node_mtbf_days"] == approx((308 + 20) / 5, rel=1e-3)
    snapshots.refresh(lab)
    assert api.get("/api/v1/nodes/a1/reliability/").json()["node_mtbf_days"] == approx(33, rel=1e-3)


def test_history_typed_in_by_hand_is_not_counted_up_to_today(api, lab):
    forget_spans("january")
    assert api.get(f"{ROUTE}reliability/").json()["observed_days"] == 23.5


def test_a_size_that_is_set_later_reaches_back_to_the_first_job(history):
    history.fleet.sizes.all().delete()
    history.attempt("llm", 0, 24, "completed")
    history.incident(90, nodes=["n0"])
    fleets.set_size(history.fleet, 10)
    assert history.get("fleets/pod/reliability", until=96)["node_mtbf_days"] == approx(954 / 24)


def test_a_record_that_is_only_a_failure_has_no_mtbf(api):
    fail(ensure_fleet("lab"), timezone.now() - timedelta(days=3))
    for route in (f"{ROUTE}reliability/", "/api/v1/nodes/a1/reliability/"):
        metrics = api.get(route).json()
        assert (metrics["failures"], metrics["node_mtbf_ci95_days"]) == (1, [None, None])
        assert "begins with a failure" in " ".join(metrics["notes"])


def test_a_person_states_and_withdraws_a_span(api, lab):
    body = {"since": "2025-02-01", "until": "2025-02-28", "label": "A quiet month"}
    span = api.post(f"{ROUTE}spans/", body).json()
    assert api.get(f"{ROUTE}reliability/").json()["node_mtbf_days"] == (590 - 2) / 4
    listed = api.get(f"{ROUTE}spans/").json()["results"]
    assert [each["id"] for each in listed] == [span["id"], "january"]
    assert api.delete(f"{ROUTE}spans/{listed[1]['id']}/").status_code == 204
    assert api.delete(f"{ROUTE}spans/{span['id']}/").status_code == 204
    for wrong in ({"since": "2025-03-01", "until": "2025-02-01"}, {"since": "2199-01-01"}):
        assert api.post(f"{ROUTE}spans/", wrong).status_code == 400
    assert not lab.spans.exists()


def test_the_fixed_reserve_is_what_would_have_held(api, lab):
    for node in ("b1", "b2"):
        fail(lab, day(1, 3), node, hours=6)
    spares = api.get(f"{ROUTE}spares/").json()
    # Three were down for 6 of the month's 744 hours, which is under 1%, and one for 42 more.
    assert spares["fixed_reserve"] == 1
    held = {row["nodes"]: row["coverage"] for row in spares["fixed_reserves"]}
    assert held == approx({0: 696 / 744, 1: 738 / 744, 3: 1})
    assert api.get(f"{ROUTE}spares/?until=2025-01-04").json()["fixed_reserve"] is None


def sheet(text, format="csv"):
    import_file(format, text.encode(), Options(fleet="lab"), actor="t")


def test_a_fault_that_slurm_and_a_sheet_both_note_is_one_failure(api, lab):
    job = "7|llama|NODE_FAIL|2025-01-28T01:00:00|2025-01-28T05:00:00|g[1-2]|g2"
    sheet(f"JobID|JobName|State|Start|End|NodeList|FailedNode\n{job}\n", "sacct")
    sheet("start,end,node\n2025-01-28 05:05,2025-01-29 05:00,g2\n")
    metrics = api.get(f"{ROUTE}reliability/").json()
    assert (metrics["failures"], metrics["node_mtbf_days"]) == (5, approx((310 - 3) / 5))
    assert metrics["repair_hours"]["finished"] == 5


def test_a_row_with_no_end_does_not_swallow_its_nodes_later_failures(api, lab):
    sheet("start,end,node\n2025-01-25,,g9\n2025-01-27,,g9\n2025-01-29,2025-01-30,g9\n")
    metrics = api.get(f"{ROUTE}reliability/").json()
    assert (metrics["failures"], metrics["repair_hours"]["finished"]) == (4 + 3, 4 + 1)


def test_the_report_says_how_many_failures_it_could_not_count(api, lab):
    sheet("start,title\n2025-01-05,Fan\n2025-01-06,PSU\n2025-02-06,Fan\n")
    notes = " ".join(api.get(f"{ROUTE}report/?month=2025-01").json()["notes"])
    assert "for want of a node or a run: 2 failures" in notes


def test_a_gap_to_the_end_of_its_own_day_does_not_seem_to_run_backwards():
    assert Period(day(1, 31) + timedelta(hours=15), day(2, 1)).dates == "2025-01-31 15:00 to 24:00"


def test_a_date_as_the_end_includes_its_day(api, lab):
    for until, failures in (("2025-01-10", 2), ("2025-01-10T00:00:00Z", 1), ("2025-01-09", 1)):
        for route in ("reliability", "report"):
            assert api.get(f"{ROUTE}{route}/", {"until": until}).json()["failures"] == failures
        exported = api.get("/api/v1/exports/json/", {"until": until}).getvalue()
        assert len(json.loads(exported)["incidents"]) == failures
    week = Period(day(1, 8), day(1, 15))
    assert week.query == {"since": "2025-01-08", "until": "2025-01-14"}
    assert period_in(QueryDict(urlencode(week.query)))[0] == week


def test_the_costliest_incidents_name_their_nodes(api, lab):
    sheet('start,end,node\n2025-01-25,,g9\n2025-01-28,2025-01-29,"g[9-19]"\n')
    first, *others = api.get(f"{ROUTE}report/?month=2025-01").json()["costliest"]
    assert (len(first["nodes"]), first["down_gpu_hours"]) == (11, 11 * 24 * 8)
    # The row with no end is not among them, as nobody knows how long its node was down.
    assert sorted(row["nodes"] for row in others) == [["a10"], ["a17"], ["a24"], ["a3"]]
    assert b"and 3 more" in api.get(f"{ROUTE}report.md?month=2025-01").content


def move(api, nodes, fleet):
    body = {"nodes": nodes, "fleet": fleet, "with_history": True}
    assert api.patch("/api/v1/nodes/", body).status_code == 200
    return api.get(f"/api/v1/fleets/{fleet}/reliability/").json()


@pytest.fixture
def other(lab):
    """A fleet that was observed from January to March."""
    fleet = ensure_fleet("other")
    record_span(fleet, "quarter", day(1, 1), day(4, 1))
    for node, at in (("b1", day(1, 5)), ("b1", day(3, 5)), ("b2", day(3, 9))):
        fail(fleet, at, node)
    return fleet


def test_a_moved_node_brings_no_failure_from_when_its_new_fleet_was_not_observed(api, other):
    metrics = move(api, "b1", "lab")
    assert (metrics["failures"], metrics["node_mtbf_days"]) == (5, (310 - 2) / 5)
    assert "not observed then: 1 failure of nodes that were moved" in " ".join(metrics["notes"])
    assert move(api, "b1", "other")["failures"] == 3
    assert [one.details for one in other.incidents.all()] == [{}] * 3


@pytest.mark.parametrize(("nodes", "fleet", "failures"), [("b1", "new", 2), ("b[1-2]", "lab", 7)])
def test_spans_follow_nodes_that_make_up_either_fleet(api, other, nodes, fleet, failures):
    metrics = move(api, nodes, fleet)
    assert (metrics["failures"], metrics["observed_days"]) == (failures, 90)
