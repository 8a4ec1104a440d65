import json
import uuid
from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone

from registry.models.telemetry import StepTimes, TelemetryBatch
from registry.telemetry.batches import forget_old
from registry.telemetry.summary import MAX_POINTS
from tests.kb.helpers import at, change_attempt, listed, ok, refused, start_attempt, state_of, url
from tests.registry.telemetry.simulation import accusations, step_times, trial

TELEMETRY = "/api/v1/runs/llama/telemetry/"


class Job:
    """Eight ranks on four nodes, at about a second a step."""

    def __init__(self, api, run_jobs):
        self.api, self.run_jobs = api, run_jobs
        self.attempt = start_attempt(api, started_at=at(0), world_size=8, gpus=8)
        self.rng, self.step = np.random.default_rng(0), 0

    def train(self, steps, slow=None, wait=0.001, batch=10, rank_by_rank=False):
        times = step_times(self.rng, 8, steps)
        for rank, factor in (slow or {}).items():
            times[:, rank] *= factor
        for start in range(0, steps, batch):
            rows = list(enumerate(times[start : start + batch].tolist(), self.step + 1))
            self.step += len(rows)
            ranks = [
                {
                    "rank": rank,
                    "node": f"gpu{rank // 2 + 1}",
                    "steps": [
                        [s, row[rank], wait(s) if callable(wait) else wait] for s, row in rows
                    ],
                }
                for rank in range(8)
            ]
            for part in [[one] for one in ranks] if rank_by_rank else [ranks]:
                body = {"attempt": self.attempt, "sent_at": at(self.step), "step": self.step}
                ok(self.api.post(TELEMETRY, body | {"ranks": part}), 201)
        self.run_jobs()


@pytest.fixture
def job(api, run_jobs):
    return Job(api, run_jobs)


@pytest.mark.parametrize("rank_by_rank", [False, True])
def test_a_slow_rank_gives_one_incident_that_names_and_costs_its_node(api, job, rank_by_rank):
    job.train(40, rank_by_rank=rank_by_rank)
    assert listed(api) == []
    job.train(40, slow={5: 1.5}, rank_by_rank=rank_by_rank)
    job.train(20, slow={5: 1.5}, rank_by_rank=rank_by_rank)

    (incident,) = listed(api)
    assert (incident["cause"], incident["nodes"]) == ("fail_slow", ["gpu3"])
    assert incident["details"]["ranks"] == [5]
    assert incident["details"]["lost_share"] == pytest.approx(1 / 3, abs=0.03)
    assert incident["details"]["lost_seconds"] == pytest.approx(30, abs=5)
    assert all(word in incident["advice"] for word in ("Swap", "reroute", "degrade"))
    assert state_of("gpu3") == "suspect"
    slowest = ok(api.get(TELEMETRY))["ranks"][0]
    assert (slowest["rank"], slowest["ratio"]) == (5, pytest.approx(1.5, abs=0.1))


def test_a_node_that_speeds_up_again_is_resolved_as_of_its_last_slow_round(api, job):
    job.train(60, slow={0: 1.5})
    job.train(100)
    (incident,) = listed(api)
    assert incident["recovered_at"] <= at(70).isoformat()
    assert state_of("gpu1") == "in_service"


@pytest.mark.parametrize("ranks", [range(8), [0, 2, 4]])
def test_a_slowdown_of_all_ranks_or_of_many_nodes_accuses_none(api, job, ranks):
    job.train(40)
    job.train(60, slow=dict.fromkeys(ranks, 1.6))
    assert listed(api) == []


def test_a_dismissed_slow_node_is_not_filed_again(api, job):
    job.train(50, slow={0: 1.5})
    ok(api.post(url(listed(api)[0], "dismiss"), {}))
    job.train(50, slow={0: 1.5})
    assert listed(api) == []


@pytest.mark.parametrize(
    ("nodes", "remedy"), [("gpu[1-4]", "restart"), ("gpu[2-5]", "swap"), ("gpu[2-4]", "degrade")]
)
def test_the_next_attempt_shows_what_was_done_about_a_slow_node(api, job, nodes, remedy):
    job.train(50, slow={0: 1.5})
    change_attempt(api, job.attempt, ended_at=at(60), reason="cancelled")
    assert state_of("gpu1") == "suspect"
    start_attempt(api, nodes=[nodes], started_at=at(100), training_at=at(120))

    (incident,) = listed(api)
    assert (incident["status"], incident["remedy"]) == ("resolved", remedy)
    assert bool(incident["warnings"]) is (remedy == "restart")


def test_waiting_for_data_gives_a_dataloader_incident_with_its_p99(api, job):
    job.train(50, wait=0.08)
    assert listed(api) == []
    job.train(60, wait=0.25)
    (incident,) = listed(api)
    assert (incident["cause"], incident["nodes"], incident["status"]) == ("dataloader", [], "open")
    assert incident["details"]["lost_share"] == pytest.approx(0.2, abs=0.02)
    assert incident["details"]["p99_wait_seconds"] == pytest.approx(0.25, rel=0.03)
    assert "against 50 ms" in incident["advice"]

    change_attempt(api, job.attempt, ended_at=at(200), reason="completed")
    assert listed(api)[0]["status"] == "resolved"


def test_one_long_wait_is_no_stall_but_one_at_every_shard_is(api, job):
    job.train(60, wait=lambda step: 30 if step == 1 else 0)
    assert listed(api) == []
    job.train(100, wait=lambda step: 30 if step % 50 == 0 else 0)
    assert [incident["cause"] for incident in listed(api)] == ["dataloader"]


def test_storage_does_not_grow_with_the_number_of_steps(job):
    def stored():
        times = StepTimes.objects.get()
        assert len(times.series) <= MAX_POINTS
        assert not TelemetryBatch.objects.filter(ranks__isnull=False).exists()
        return len(json.dumps([times.ranks, times.series, times.working]))

    job.train(1_200, batch=600)
    early = stored()
    job.train(2_400, batch=1_000)
    assert stored() < 1.1 * early
    assert sum(point["rounds"] for point in StepTimes.objects.get().series) == 3_600 // 5

    long_ago = timezone.now() - timedelta(days=2)
    TelemetryBatch.objects.update(received_at=long_ago)
    StepTimes.objects.update(updated_at=long_ago)
    forget_old()
    assert not TelemetryBatch.objects.exists()
    assert StepTimes.objects.get().working is None


def test_a_batch_sent_twice_counts_once(api, job):
    ranks = [{"rank": 0, "node": "gpu1", "steps": [[1, 1.0, 0]]}]
    body = {"id": str(uuid.uuid4()), "attempt": job.attempt, "ranks": ranks}
    ok(api.post(TELEMETRY, body), 201)
    ok(api.post(TELEMETRY, body), 200)
    ok(api.post(TELEMETRY, body | {"step": 2}), 409)
    assert TelemetryBatch.objects.count() == 1


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"attempt": str(uuid.UUID(int=1))}, "attempt"),
        ({"phase": "napping"}, "phase"),
        ({"ranks": [7]}, "ranks.0"),
        ({"ranks": [{"rank": -1, "steps": []}]}, "ranks.0.rank"),
        ({"ranks": [{"rank": 0, "steps": [[1, -0.1, 0]]}]}, "ranks.0.steps"),
        ({"ranks": [{"rank": 0, "steps": [[1, "1", 0]]}]}, "ranks.0.steps"),
        ({"ranks": [{"rank": 0, "node": "a b", "steps": []}]}, "ranks.node"),
    ],
)
def test_a_malformed_batch_is_refused_by_field(api, job, body, field):
    assert refused(api.post(TELEMETRY, {"attempt": job.attempt, **body})) == [field]
    assert not TelemetryBatch.objects.exists()


@pytest.mark.parametrize("ranks", [2, 8, 32])
def test_99_in_100_ranks_slowed_by_a_fifth_are_found_with_no_false_alarm(ranks):
    trials = [trial([2, ranks, seed], ranks, 0.2) for seed in range(100)]
    assert sum(found is not None for found, _ in trials) >= 99
    assert not any(false_alarm for _, false_alarm in trials)


def test_very_uneven_steps_accuse_no_one():
    rng = np.random.default_rng(3)
    assert accusations(step_times(rng, 64, 2_000, jitter=0.3)) == {}
