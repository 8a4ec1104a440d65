"""A node from its fault to its return, and corrections to the list of nodes."""

from datetime import timedelta

import pytest
from django.core.exceptions import ValidationError
from django.utils import timezone

from kb.fleet import nodes
from kb.fleet.inventory import ensure_fleet, ensure_nodes
from kb.fleet.outages import Outage, record_outages
from kb.models.fleet import Node
from kb.models.incident import Incident, IncidentNode
from kb.models.notification import Notification
from kb.notifications.incidents import tell_of_running_overruns
from registry.reliability.outages import read_faults
from registry.reliability.pool import spare_pool
from tests.kb.helpers import at, change_attempt, listed, ok, refused, start_attempt, state_of, url
from trainkeep_site.accounts.models import AuditEntry
from trainkeep_site.core.errors import Conflict

HOUR = 3600


@pytest.fixture
def fault(api, log_incident):
    """A job on n1 and n2 fails at hour 1, and trains again ten minutes later."""

    def play(cause="gpu", blamed=("n1",), then_on=("n3", "n4"), **fields):
        first = start_attempt(api, nodes=["n1", "n2"], started_at=at(0))
        incident = log_incident(
            cause=cause, nodes=blamed, run="llama", occurred_at=at(HOUR), **fields
        )
        change_attempt(api, first, ended_at=at(HOUR), reason="failed")
        second = start_attempt(api, nodes=then_on, started_at=at(HOUR + 300))
        change_attempt(api, second, training_at=at(HOUR + 600))
        assert ok(api.get(url(incident)))["status"] == "resolved"
        return incident

    return play


def excluded(api):
    return ok(api.get("/api/v1/runs/llama/resume/"))["exclude_nodes"]


def outages(name):
    """(start, end) in hours, as the reliability figures read them."""
    found = read_faults(IncidentNode.objects.filter(node__name=name))
    zero = at(0).timestamp()
    return [((f.start - zero) / HOUR, f.end and (f.end - zero) / HOUR) for f in found]


def check(name, passed=True, when=None):
    (node,) = ensure_nodes([name], ensure_fleet())
    return nodes.record_check(node, kind="manual", passed=passed, checked_at=when)


def edit(api, name, status=200, **body):
    return ok(api.patch(f"/api/v1/nodes/{name}/", body), status)


def slurm_says(*outage, **more):
    record_outages([Outage(*outage, **more)], fleet=None, blame_for_stop=lambda _: None)


@pytest.mark.parametrize(
    ("cause", "blamed", "more", "out"),
    [
        *((cause, ["n1"], {}, ["n1"]) for cause in ("gpu_memory", "nvlink", "host", "network")),
        ("gpu", ["n1", "n2"], {}, ["n1", "n2"]),
        ("network", ["n1", "n2"], {}, []),
        ("host", ["n[1-2,5-7]"], {}, []),
        ("gpu", ["n1"], {"game_day": True}, []),
    ],
)
def test_only_a_node_that_is_itself_at_fault_outlasts_the_recovery(
    api, fault, cause, blamed, more, out
):
    fault(cause, blamed, **more)
    assert excluded(api) == out


def test_a_pass_after_the_fault_ends_the_outage_at_that_time(api, fault):
    incident = fault()
    check("n1", when=at(HOUR - 1))
    check("n1", passed=False, when=at(3 * HOUR))
    check("n1", when=at(2 * HOUR))
    assert (excluded(api), outages("n1")) == (["n1"], [(1, None)])

    check("n1", when=at(9 * HOUR))
    assert (excluded(api), outages("n1")) == ([], [(1, 9)])

    ok(api.patch(url(incident), {"cause": "sdc"}))
    check("n1")
    assert state_of("n1") == "quarantined"


def test_a_pass_counts_though_the_fault_is_reported_after_it(api, fault):
    check("n1", when=at(9 * HOUR))
    fault()
    assert (excluded(api), outages("n1")) == ([], [(1, 9)])


def test_slurms_return_ends_it_but_planned_maintenance_does_not(api, fault):
    fault()
    slurm_says("n1", at(2 * HOUR), at(3 * HOUR), "Kernel upgrade", planned=True)
    assert excluded(api) == ["n1"]
    slurm_says("n1", at(5 * HOUR), at(30 * HOUR), "Replace the GPU")
    assert (excluded(api), outages("n1")) == ([], [(1, 30)])


def test_a_node_that_trains_again_is_not_down_yet_stays_excluded(api, fault):
    fault(then_on=["n1", "n2"])
    assert (excluded(api), outages("n1")) == (["n1"], [(1, pytest.approx(7 / 6))])
    slurm_says("n1", at(50 * HOUR), at(60 * HOUR), "Replace the GPU")
    assert (excluded(api), outages("n1")[1]) == ([], (50, 60))


def test_another_job_or_retirement_ends_the_downtime(api, fault):
    fault(blamed=["n1", "n2"])
    start_attempt(api, "other", nodes=["n1"], started_at=at(4 * HOUR))
    edit(api, "n2", state="retired")
    assert outages("n1") == [(1, 4)] and outages("n2")[0][1] is not None
    edit(api, "n1", state="in_service")
    assert excluded(api) == ["n2"]


def test_a_node_sent_to_repair_by_hand_is_down_once_until_it_is_back(api):
    for _ in range(2):
        edit(api, "n1", state="in_repair", reason="Fan is failing")
    check("n1")
    [incident] = listed(api)
    assert (incident["source"], incident["cause"], incident["run"]) == ("repair", "host", None)
    assert [end for _, end in outages("n1")] == [None] and not Notification.objects.exists()

    edit(api, "n1", state="in_service")
    assert outages("n1")[0][1] and listed(api)[0]["status"] == "resolved"


def test_a_repair_just_after_a_fault_is_no_second_failure(api, log_incident):
    log_incident(cause="gpu", nodes=["n1"], recovered_at=timezone.now() - timedelta(hours=1))
    edit(api, "n1", state="in_repair")
    assert [end for _, end in outages("n1")] == [None]


def test_a_node_is_swapped_for_a_spare_without_an_incident(api):
    edit(api, "n1", state="in_service")
    swap = "/api/v1/nodes/n1/swaps/"
    ok(api.post(swap, {}), 409)
    assert (state_of("n1"), listed(api)) == ("in_service", [])

    for name in ("s1", "s2"):
        edit(api, name, state="spare")
        check(name)
    assert ok(api.post(swap, {"reason": "Coolant leak"}), 201)["spare"] == "s1"
    assert [state_of(name) for name in ("n1", "s1")] == ["in_repair", "in_service"]
    assert listed(api)[0]["remedy"] == "swap"
    ok(api.post(swap, {}), 409)


@pytest.mark.parametrize("state", ["suspect", "quarantined", "in_repair", "retired"])
def test_an_unfit_node_is_not_reserved_and_neither_are_the_rest(api, state):
    edit(api, "bad", state=state)
    edit(api, "bad", 409, state="spare")
    with pytest.raises(Conflict, match=f"bad: {state.replace('_', ' ')}"):
        nodes.reserve(ensure_fleet(), ["good", "bad"], actor="ana")
    assert list(Node.objects.values_list("name", "state")) == [("bad", state)]


def test_a_spare_is_ready_only_by_a_pass_since_its_last_failure(api):
    def status():
        return spare_pool(ensure_fleet())["spares"][0]["status"]

    check("s1")
    for state in ("in_repair", "in_service", "spare"):
        edit(api, "s1", state=state)
    assert status() == "stale"
    with pytest.raises(ValidationError, match="future"):
        check("s1", when=timezone.now() + timedelta(days=1))
    check("s1", when=timezone.now() + timedelta(seconds=60))
    check("s1", passed=False)
    assert status() == "failed"


def test_a_name_that_makes_a_node_draws_a_warning(api, log_incident):
    start_attempt(api, nodes=["gpu017"])
    incident = log_incident(cause="sdc", nodes=["gpu017"])
    assert incident["warnings"] == []
    [warning] = ok(api.patch(url(incident), {"nodes": ["gpu17"]}))["warnings"]
    assert warning.startswith("No node was named gpu17 ")
    assert "gpu18" in edit(api, "gpu18", state="quarantined")["warnings"][0]
    assert edit(api, "gpu18", state="in_service")["warnings"] == []


def test_merging_a_slip_into_the_real_node_brings_its_taint_and_its_name(
    api, log_incident, settings
):
    attempt = start_attempt(api, nodes=["gpu017"], started_at=at(0))
    save = {"run": "llama", "step": 1, "attempt": attempt, "saved_at": at(60)}
    saved = ok(
        api.post("/api/v1/checkpoints/", save | {"uri": f"{settings.STORAGE_ROOTS[0]}/1"}), 201
    )
    both = start_attempt(api, "other", nodes=["gpu017", "gpu17"])
    log_incident(cause="sdc", nodes=["gpu17"], occurred_at=at(90))
    twice = log_incident(cause="gpu", nodes=["gpu17", "gpu017"])
    edit(api, "gpu17", rack="r1")
    assert not ok(api.get(f"/api/v1/checkpoints/{saved['id']}/"))["tainted"]

    assert refused(api.post("/api/v1/nodes/gpu17/merge/", {"into": "gpu0017"})) == ["into"]
    for _ in range(2):
        kept = ok(api.post("/api/v1/nodes/gpu17/merge/", {"into": "gpu017"}))
    assert (kept["name"], kept["state"], kept["rack"]) == ("gpu017", "quarantined", "r1")
    assert ok(api.get(f"/api/v1/checkpoints/{saved['id']}/"))["tainted"]
    assert ok(api.get(url(twice)))["nodes"] == ["gpu017"]
    assert ok(api.get(f"/api/v1/runs/other/attempts/{both}/"))["nodes"] == ["gpu017"]

    assert log_incident(nodes=["gpu17", "gpu017"])["nodes"] == ["gpu017"]
    start_attempt(api, "third", nodes=["gpu17", "gpu017"])
    slurm_says("gpu17", at(0), at(1), "Fan")
    assert Node.objects.count() == 1 and len(listed(api, node="gpu17")) == len(listed(api))


def test_only_a_node_on_which_nothing_rests_is_removed(api, log_incident):
    incident = log_incident(cause="sdc", nodes=["slip"])
    assert "1 incident" in ok(api.delete("/api/v1/nodes/slip/"), 409)["error"]["message"]
    ok(api.post(url(incident, "dismiss"), {}))
    assert api.delete("/api/v1/nodes/slip/").status_code == 204
    assert not Node.objects.exists()


def test_moved_nodes_leave_their_incidents_unless_told_otherwise(api, log_incident):
    for names in (["a"], ["b"], ["b", "c"]):
        log_incident(",".join(names), nodes=names)
    assert edit(api, "a", fleet="h100")["fleet"] == "h100"
    edit(api, "b", fleet="h100", with_history=True)
    assert [one["title"] for one in listed(api, fleet="h100")] == ["b"]
    assert ok(api.get("/api/v1/nodes/a/history/"))["results"][0]["reason"] == (
        "Moved from default to h100."
    )


def test_an_incident_says_what_its_nodes_share(api, log_incident):
    ok(api.patch("/api/v1/nodes/", {"nodes": "n[1-4]", "switch": "leaf7"}))
    ok(api.patch("/api/v1/nodes/", {"nodes": "n[1-2]", "rack": "r1"}))
    assert len(ok(api.get("/api/v1/nodes/?rack=r1"))["results"]) == 2
    assert log_incident(nodes="n[1-3]")["nodes_share"] == {"switch": "leaf7"}
    assert "They share: switch leaf7" in Notification.objects.get().text
    assert log_incident(nodes="n[4-5]")["nodes_share"] == {}


def test_an_open_incident_with_no_run_tells_of_its_overrun(log_incident):
    earlier = timezone.now() - timedelta(minutes=10)
    log_incident("Storage is down", cause="storage", detected_at=earlier)
    slurm_says("idle", earlier, None, "Fan")
    Incident.objects.update(created_at=earlier)
    tell_of_running_overruns()
    [told] = Notification.objects.filter(event="budget_overrun")
    assert told.title.startswith("Over budget: localize") and "Storage is down" in told.title


def test_the_audit_log_has_a_budgets_old_and_new_value(api):
    ok(api.post("/api/v1/fleets/h100/budgets/", {"phase": "detect", "cause": "gpu", "seconds": 30}))
    entry = AuditEntry.objects.get(action="budget.set", target="h100")
    assert entry.details == {
        "phase": "detect",
        "cause": "gpu",
        "old_seconds": 60,
        "new_seconds": 30,
    }
