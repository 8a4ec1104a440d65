"""With no spare left, `--min-nodes` lets a job go on."""

from trainkeep.supervisor.decisions import Means, decide
from trainkeep.supervisor.faults import Fault, Outcome
from trainkeep.supervisor.launchers import LocalLauncher
from trainkeep.supervisor.memory import Memory
from trainkeep.supervisor.pool import Pool


def action_after(cause, nodes, **means):
    outcome = Outcome("failed", Fault(cause, "It broke", nodes), 1, False, None)
    return decide(outcome, Means([], 2, 10, 0, **means), Memory()).action


def test_a_lost_node_is_done_without_as_far_as_allowed():
    assert action_after("gpu", ["n1"], may_lose=1) == "restart"
    assert action_after("gpu", ["n1", "n2"], may_lose=1) == "requeue"


def test_a_job_that_cannot_run_on_fewer_nodes_is_requeued():
    assert action_after("gpu_oom", [], is_short=True) == "requeue"
    assert action_after("gpu_oom", [], is_short=True, can_requeue=False) == "give_up"
    assert action_after("gpu_oom", []) == "give_up"


def test_spares_come_first_and_a_repaired_node_is_taken_back():
    standing = {"quarantined": [], "barred": [], "suspect": []}
    pool = Pool(LocalLauncher(["n1", "n2", "n3", "n4"]), standing, Memory(), 3, False, least=2)

    def training_without(*barred):
        standing["barred"] = barred
        return pool.arrange() and pool.training

    assert training_without() == ["n1", "n2", "n3"]
    assert training_without("n1", "n2") == ["n4", "n3"]
    assert training_without("n1", "n2", "n3") is False
    assert training_without("n1") == ["n4", "n3", "n2"]
