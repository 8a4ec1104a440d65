"""How an attempt ends, and what it says of itself on the way."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.client.loop import loss_of, make_parts, take_steps
from trainkeep.api.client import Client


def hang_in_a_collective(directory):
    with make_parts().start(directory):
        print("up", flush=True)
        # Python's signal handlers cannot run here.
        dist.recv(torch.zeros(1), src=1 - dist.get_rank())


def idle(directory):
    with make_parts().start(directory):
        print("up", flush=True)
        time.sleep(600)


def stop_in_good_order(directory):
    stopping = []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    parts = make_parts()
    with parts.start(directory) as session:
        take_steps(session, parts, 3)
        print("up", flush=True)
        while not stopping:
            time.sleep(0.01)
        session.save()


def crash_without_a_with_block(directory):
    make_parts().start(directory)
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def load_slowly(directory):
    time.sleep(1)
    make_parts().start(directory).close()


def test_the_time_before_start_is_called_counts_as_start_up(run, launch):
    launch(load_slowly, run.directory).wait()

    assert run.server.get(f"runs/{run.name}/ettr/").json()["lost_seconds"]["restart"] > 0.9


def test_sigterm_ends_a_job_that_is_stuck_in_a_collective(run, launch):
    job = launch(hang_in_a_collective, run.directory, ranks=2)
    job.wait_for("up")

    for process in job.processes:
        process.terminate()

    job.wait(None)
    assert [each["reason"] for each in run.attempts()] == ["cancelled"]
    assert run.incidents() == []


def test_sigterm_for_the_survivors_of_a_crash_is_a_failure(run, launch):
    job = launch(idle, run.directory, ranks=2)
    job.wait_for("up")

    job.processes[1].kill()
    job.processes[0].terminate()

    job.wait(None)
    assert job.processes[0].exitcode == 128 + signal.SIGTERM
    assert [each["reason"] for each in run.attempts()] == ["failed"]


def test_the_scripts_own_handler_still_gets_to_save(run, launch):
    job = launch(stop_in_good_order, run.directory, env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    job.wait_for("up")

    job.processes[0].terminate()

    job.wait()
    assert [each["reason"] for each in run.attempts()] == ["preempted"]
    assert [each["step"] for each in run.checkpoints()] == [3]


def test_an_uncaught_exception_is_a_failure_with_its_traceback(run, launch):
    launch(crash_without_a_with_block, run.directory).wait(1)

    assert [each["reason"] for each in run.attempts()] == ["failed"]
    assert [each["cause"] for each in run.incidents()] == ["gpu_memory"]


@pytest.mark.parametrize(
    ("error", "reason"),
    [(KeyboardInterrupt(), "cancelled"), (SystemExit(0), "completed"), (SystemExit(3), "failed")],
)
def test_other_endings(run, error, reason):
    with pytest.raises(type(error)), make_parts().start(run.directory):
        raise error

    assert [each["reason"] for each in run.attempts()] == [reason]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_forked_child_dies_of_sigterm_without_ending_the_attempt(run):
    with make_parts().start(run.directory):
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM

    assert [each["reason"] for each in run.attempts()] == ["completed"]


@pytest.fixture
def heartbeats(monkeypatch):
    """The telemetry that reaches the server from this process."""
    sent, request = [], Client.request

    def spy(self, method, path, body=None):
        answer = request(self, method, path, body)
        sent.extend([body] if path.endswith("telemetry/") else [])
        return answer

    monkeypatch.setattr(Client, "request", spy)
    return sent


def test_heartbeats_follow_progress_and_stop_with_it(run, heartbeats):
    parts = make_parts()
    with parts.start(run.directory, heartbeat_seconds=0.02) as session:
        take_steps(session, parts, 12)
        with session.evaluating():
            run.server.wait_until(lambda: heartbeats and heartbeats[-1]["phase"] == "evaluating")
            count = len(heartbeats)
            time.sleep(0.3)
            assert len(heartbeats) == count

    rows = [row for beat in heartbeats for rank in beat["ranks"] for row in rank["steps"]]
    assert [row[0] for row in rows] == list(range(1, 13))
    assert heartbeats[-1]["step"] == 12


def one_slow_rank_and_one_slow_loader(directory):
    slow_loader = dist.get_rank() == 2
    parts = make_parts(
        collate_fn=lambda rows: (time.sleep(0.1 * slow_loader), torch.stack(rows))[1]
    )
    # Without buffers, DDP meets only in the backward pass.
    parts.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    parts.optimizer, parts.scheduler = torch.optim.SGD(parts.model.parameters(), lr=0.01), None
    with parts.start(directory) as session:
        for batch in session.batches(steps=20):
            time.sleep(0.1 * (dist.get_rank() == 1))
            loss_of(parts.model, batch).backward()
            parts.optimizer.step()
            session.end_step()


def test_waiting_for_a_slow_rank_is_not_counted_as_work(run, launch):
    launch(one_slow_rank_and_one_slow_loader, run.directory, ranks=3).wait()

    path = f"runs/{run.name}/telemetry/"
    run.server.wait_until(lambda: run.server.get(path).json().get("ranks"))
    ranks = {each["rank"]: each for each in run.server.get(path).json()["ranks"]}
    assert max(ranks, key=lambda rank: ranks[rank]["compute_seconds"]) == 1
    assert ranks[0]["compute_seconds"] < ranks[1]["compute_seconds"] - 0.05
    assert ranks[2]["data_wait_seconds"] >= 0.1 > ranks[0]["data_wait_seconds"]


def test_the_advised_interval_is_followed(run, monkeypatch):
    get = Client.get

    def advise(self, path, **query):
        answer = get(self, path, **query)
        # The real route answers, but a run this young has no history to advise from.
        return (
            {**answer, "advised_seconds": answer["advised_seconds"] or 1e-6}
            if "interval" in path
            else answer
        )

    monkeypatch.setattr(Client, "get", advise)
    parts = make_parts()
    with parts.start(run.directory, save_every="advised") as session:
        run.server.wait_until(lambda: session._job.post_save.advised_seconds)
        take_steps(session, parts, 12)

    assert [each["step"] for each in run.checkpoints()] == [11]
