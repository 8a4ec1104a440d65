import uuid
from datetime import timedelta

import pytest
from django.utils import timezone

from kb.fleet import nodes
from kb.models.fleet import Node
from kb.models.notification import Notification
from registry.reliability.pool import notify_if_short, short_pools


def reserve(node, *checks, days_ago=1):
    """Each check is (hours ago, passed)."""
    nodes.set_state(node, "spare", actor="test")
    Node.objects.filter(pk=node.pk).update(state_since=timezone.now() - timedelta(days=days_ago))
    for hours, passed in checks:
        at = timezone.now() - timedelta(hours=hours)
        nodes.record_check(node, kind="selfcheck", passed=passed, checked_at=at)


def states(*names):
    return [Node.objects.get(name=name).state for name in names]


@pytest.fixture
def pool(history):
    _, _, failed, stale, unchecked, held, newer, oldest = history.nodes
    reserve(failed, (5, True), (1, False))
    reserve(stale, (30, True))
    reserve(unchecked, (1, None))
    reserve(held, (30, True))
    history.incident(99, nodes=[held.name])
    reserve(newer, (5, False), (2, True), (1, None), days_ago=2)
    reserve(oldest, (1, True), days_ago=20)
    return lambda: history.get("fleets/pod/spares")["pool"]


def test_only_a_fresh_pass_makes_a_spare_ready(pool):
    found = pool()
    assert {spare["node"]: spare["status"] for spare in found["spares"]} == {
        "n2": "failed", "n3": "stale", "n4": "unchecked", "n5": "held", "n6": "ready", "n7": "ready"
    }  # fmt: skip
    assert (found["ready"], found["next_to_rotate"]) == (2, "n7")
    assert [spare["node"] for spare in found["spares"] if spare["rotation_due"]] == ["n7"]


def test_a_swap_is_recorded_on_the_incident_once(history, pool, api):
    incident, swap_id = history.incident(99, nodes=["n0"]), str(uuid.uuid4())
    swap = history.post(f"incidents/{incident}/swaps", id=swap_id)
    assert (swap["node"], swap["spare"]) == ("n0", "n7")
    assert history.post(f"incidents/{incident}/swaps", id=swap_id, expect=200) == swap
    assert states("n0", "n7", "n6") == ["in_repair", "in_service", "spare"]
    assert history.get(f"incidents/{incident}")["remedy"] == "swap"
    assert "Swapped n7 in for n0." in str(history.get(f"incidents/{incident}/timeline"))
    history.post(f"incidents/{incident}/swaps", expect=400)

    # The job is back, but the node is still in repair.
    api.patch(f"/api/v1/incidents/{incident}/", {"recovered_at": history.at(99.5).isoformat()})
    assert history.get("fleets/pod/spares")["nodes_down"] == 2


def test_a_spare_that_is_not_ready_is_not_swapped_in(history, pool):
    incident = history.incident(99, nodes=["n0"])
    refused = history.post(f"incidents/{incident}/swaps", spare="n3", expect=409)
    assert "it is stale" in refused["error"]["message"]
    assert list(
        history.post(f"incidents/{incident}/swaps", spare="n1", expect=400)["error"]["fields"]
    ) == ["spare"]
    assert states("n0", "n3") == ["suspect", "spare"]


def test_rotation_takes_turns(history, pool):
    assert history.post("fleets/pod/spares/rotations", node="n1")["spare"] == "n7"
    assert states("n1", "n7") == ["spare", "in_service"]
    assert pool()["next_to_rotate"] == "n6"
    history.post("fleets/pod/spares/rotations", node="n2", expect=409)


def test_a_short_pool_notifies_once(history, run_jobs, django_capture_on_commit_callbacks):
    short = Notification.objects.filter(event="spares_short")
    notify_if_short(history.fleet, 3)
    assert not short.exists(), "it keeps no spares"
    reserve(history.nodes[7], (1, True))
    notify_if_short(history.fleet, 1)
    assert not short.exists()
    for _ in range(2):
        with django_capture_on_commit_callbacks(execute=True):
            nodes.record_check(history.nodes[7], kind="selfcheck", passed=False)
        run_jobs(delayed=True)
    assert [(fleet.name, needed) for fleet, _, needed in short_pools()] == [("pod", 1)]
    assert (short.get().title, short.get().text) == (
        "pod has 0 of the 1 ready spares that it needs",
        "Not ready: n7 (failed).",
    )
