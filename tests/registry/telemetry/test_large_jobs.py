"""A job too large to report every rank, from the ranks' offers to the incident."""

import numpy as np
import pytest

from registry.models.telemetry import StepTimes
from tests.kb.helpers import at, listed, ok, start_attempt
from trainkeep.guards.timed_ranks import TimedRanks

TELEMETRY = "/api/v1/runs/llama/telemetry/"
SIZE = 256


def train(api, run_jobs, slow=(), starved=()):
    attempt = start_attempt(api, started_at=at(0), world_size=SIZE, gpus=SIZE)
    ranks, rng = [TimedRanks(rank, SIZE) for rank in range(SIZE)], np.random.default_rng(0)
    for first in range(1, 80, 10):
        times = np.stack([rng.normal(1, 0.02, (SIZE, 10)), np.full((SIZE, 10), 0.001)], axis=2)
        times[list(slow), :, 0] *= 1.3
        times[list(starved), :, 1] = 0.5
        maxima = np.max([rank.offer(own) for rank, own in zip(ranks, times, strict=True)], axis=0)
        reported = [rank.take(maxima) for rank in ranks][0]
        assert len(reported) <= 64
        entries = [
            {"rank": rank, "node": f"gpu{rank // 4}", "role": role}
            | {"steps": [[step, *pair] for step, pair in enumerate(pairs, first)]}
            for rank, role, pairs in reported
        ]
        body = {"attempt": attempt, "sent_at": at(first + 9), "ranks": entries}
        ok(api.post(TELEMETRY, body), 201)
    run_jobs()
    return [(each["cause"], each["nodes"]) for each in listed(api)]


def unsampled():
    rank = TimedRanks(0, SIZE)
    sampled = {each.rank for each in rank.take(np.zeros_like(rank.offer(np.zeros((1, 2)))))}
    return max(set(range(SIZE)) - sampled)


def test_one_slow_rank_outside_the_sample_is_found(api, run_jobs):
    rank = unsampled()

    assert train(api, run_jobs, slow=[rank]) == [("fail_slow", [f"gpu{rank // 4}"])]
    times = ok(api.get(TELEMETRY))
    assert (times["rank_count"], times["ranks"][0]["rank"]) == (SIZE, rank)
    assert times["ranks"][0]["ratio"] == pytest.approx(1.3, abs=0.05)


def test_one_starved_rank_outside_the_sample_is_found(api, run_jobs):
    assert train(api, run_jobs, starved=[unsampled()]) == [("dataloader", [])]


@pytest.mark.parametrize("slow", [[], range(192, 256)], ids=["even", "a heavy pipeline stage"])
def test_the_slowest_of_healthy_ranks_are_not_accused(api, run_jobs, slow):
    assert train(api, run_jobs, slow=slow) == []
    working = StepTimes.objects.get().working["rounds"]
    assert working["recent"][-1]["step"] == 75
