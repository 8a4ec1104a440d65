"""When a running job is stopped for a slow node, and when for silence."""

import time
from types import SimpleNamespace

import pytest

from trainkeep.hangs.verdict import name_culprits
from trainkeep.supervisor.decisions import Means, decide
from trainkeep.supervisor.faults import Outcome
from trainkeep.supervisor.hang_watch import Silence
from trainkeep.supervisor.memory import Memory
from trainkeep.supervisor.watching import Watch
from trainkeep.training.supervision import Board


def slow(node, **facts):
    found = {"incident": node, "title": f"{node} is slow", "nodes": [node], "ranks": [1]}
    return found | {"lost_share": 0.3, "from_first_steps": False} | facts


@pytest.fixture
def job(tmp_path):
    job = SimpleNamespace(memory=Memory(), saved=10, spares=["n3"], said=[], silence=None)

    def note(*words, **fields):
        job.said.append((words[-1], fields))

    def start(found=None, seconds_left=1e9):
        return Watch(
            context=None,
            wrappers=SimpleNamespace(board=Board(tmp_path), nodes=["n1", "n2"], have_exited=bool),
            standing={"taint": None, "quarantined": [], "deadlines": {}, "slow": found or []},
            memory=job.memory,
            journal=SimpleNamespace(observes=False, decided=note, decided_once=note),
            hangs=SimpleNamespace(first_step_at=time.time() + 60, look=lambda _: job.silence),
            means=lambda: Means(job.spares, 2, 10, 0),
            saved_step=lambda: job.saved,
            limit=SimpleNamespace(left=lambda: seconds_left),
        )

    job.start = start
    return job


def swap(job, found):
    watch = job.start([found])
    assert (watch.look(), watch.look()) == (None, None)
    job.saved += 10
    stop = watch.look()
    return stop and decide(Outcome(stop.reason, stop.fault), watch.means(), job.memory).leave


def test_a_slow_node_is_swapped_at_the_next_checkpoint_and_not_before(job):
    assert swap(job, slow("n2")) == ["n2"]
    assert swap(job, slow("n3")) == ["n3"]


def test_slowness_that_follows_the_rank_releases_the_node_and_ends_the_swapping(job):
    assert swap(job, slow("n2")) == ["n2"]
    assert swap(job, slow("n3", from_first_steps=True)) is None
    assert job.said[-1][1]["release"] == ["n2", "n3"]
    assert swap(job, slow("n1", ranks=[0])) is None


@pytest.mark.parametrize(("spares", "seconds_left"), [([], 9999), (["n3"], 150)])
def test_a_slow_node_stays_without_a_spare_or_a_gain(job, spares, seconds_left):
    job.spares = spares
    watch = job.start([slow("n2")], seconds_left)
    watch.look()
    job.saved += 10
    assert watch.look() is None and job.said[-1][0].startswith("Going on with the slow node n2")


def test_a_silent_log_only_pages(job):
    job.silence = Silence(time.time() - 999, "running", 5, name_culprits([]), is_hang=False)
    assert job.start().look() is None
    assert job.said[-1][1] == {"page": True}
