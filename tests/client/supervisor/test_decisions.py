"""The table of causes and actions in docs/supervise.md."""

import pytest

from trainkeep.supervisor.decisions import Means, decide
from trainkeep.supervisor.faults import Fault, Outcome
from trainkeep.supervisor.memory import Memory


@pytest.fixture
def memory():
    return Memory()


@pytest.fixture
def after(memory):
    def decision(cause, nodes=(), *, saved=True, spares=("s1",), room=2, now=0, slow=None, **facts):
        outcome = Outcome("failed", Fault(cause, "It broke", [*nodes], **facts), 1, saved, slow)
        return decide(outcome, Means([*spares], room, 10, now), memory)

    return decision


@pytest.mark.parametrize(
    ("cause", "nodes", "facts", "expected"),
    [
        ("gpu", ["n2"], {}, ("restart", "swap", ["n2"], ["n2"])),
        ("gpu", ["n2"], {"spares": []}, ("requeue", "swap", ["n2"], ["n2"])),
        ("host", ["n2"], {"is_down_in_slurm": True, "room": 0}, ("restart", "swap", [], [])),
        ("sdc", ["n2"], {"room": 0}, ("restart", "swap", ["n2"], [])),
        ("sdc", [], {}, ("restart", "rollback", [], [])),
        ("dataloader", [], {"rolls_back": True}, ("restart", "rollback", [], [])),
        ("numerics", [], {"is_halted": True}, ("give_up", None, [], [])),
        ("network", [], {}, ("restart", "restart", [], [])),
        ("gpu_oom", [], {}, ("restart", "restart", [], [])),
        ("gpu_oom", [], {"saved": False}, ("give_up", None, [], [])),
        ("host_oom", [], {"saved": False, "is_sure": False}, ("restart", "restart", [], [])),
    ],
)
def test_the_action_follows_the_cause(after, cause, nodes, facts, expected):
    found = after(cause, nodes, **facts)
    assert (found.action, found.remedy, found.leave, found.exclude) == expected
    assert found.page == (found.action == "give_up")


def test_the_pause_grows_and_three_restarts_without_progress_are_the_last(after):
    found = [after("unknown", saved=False) for _ in range(4)]
    assert [(each.action, each.pause) for each in found] == [
        *[("restart", pause) for pause in (0, 5, 10)],
        ("give_up", 0),
    ]


def test_progress_begins_the_count_again(after):
    found = [after("unknown", saved=saved) for saved in (False, False, True, False, False)]
    assert {each.action for each in found} == {"restart"}


def test_a_storage_outage_uses_up_no_restarts(after, memory):
    found = [after("storage", saved=False) for _ in range(30)]
    assert {each.action for each in found} == {"restart"}
    assert [each.pause for each in found[:3]] + [found[-1].pause] == [5, 10, 20, 300]
    assert sum(each.page for each in found) == 1
    assert (memory.restarts, after("unknown", saved=False).pause) == ([], 0)


def test_the_culprit_of_a_hang_is_swapped_when_it_is_named_twice(after):
    found = [after("hang", [node]).leave for node in ("n1", "n2", "n1")]
    assert found == [[], [], ["n1"]]


def test_at_the_limit_of_exclusions_it_pages_and_keeps_the_node(after):
    found = after("gpu", ["n2"], room=0)
    assert (found.action, found.leave, found.page) == ("restart", [], True)


def test_a_lone_machine_is_restarted_after_a_hardware_fault(memory):
    outcome = Outcome("failed", Fault("gpu", "Xid 79", ["here"]))
    found = decide(outcome, Means([], 2, 10, 0, can_requeue=False), memory)
    assert (found.action, found.leave, found.page) == ("restart", [], True)


def test_the_eleventh_restart_of_an_hour_pages_and_waits_its_turn(after):
    found = [after("unknown", now=minute * 60) for minute in range(11)]
    assert [each.page for each in found] == [False] * 10 + [True]
    assert found[-1].pause == 50 * 60
    assert not after("unknown", now=3 * 3600).page


def test_no_restart_goes_back_onto_a_slow_node_while_a_spare_is_ready(after):
    assert after("unknown", slow=Fault("fail_slow", "n2 is slow", ["n2"])).leave == ["n2"]
