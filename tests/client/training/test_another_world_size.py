"""Real processes are killed, and the run goes on with another number of them."""

import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import trainkeep
from tests.client import loop
from tests.client.resizable import assert_as_uninterrupted, train
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("is_sharded", "sizes"), [(False, [2, 3, 1]), (True, [3, 2, 1, 2])], ids=["DDP", "FSDP"]
)
def test_a_run_shrinks_and_grows_and_trains_as_if_it_had_not(
    run, launch, tmp_path, is_sharded, sizes
):
    """Under FSDP each node has a fast tier too, which is lost with the node."""

    def start(ranks, killed_at=None, workers=0):
        arguments = (run.directory, tmp_path, is_sharded, killed_at, workers, is_sharded)
        return launch(train, *arguments, ranks=ranks)

    for ranks, killed_at, workers in zip(sizes[:-1], [3, 7, 9], [0, 1, 0], strict=False):
        start(ranks, killed_at, workers).wait_for_a_death()
    last = start(sizes[-1]).wait()

    assert f"starts at {killed_at - 1}" in last.output and "not exact" not in last.output
    assert_as_uninterrupted(tmp_path)
    assert [each["world_size"] for each in run.attempts()] == sizes
    saved = run.verified()
    assert [(each["step"], each["status"]) for each in saved] == [
        (step, "verified") for step in range(2, 13, 2)
    ]
    assert [f for each in saved for f in each["findings"] if f["severity"] != "info"] == []


def test_with_no_spare_a_supervisor_goes_on_with_fewer_nodes(run, tmp_path):
    command = [sys.executable, "-m", "trainkeep", "supervise", "--no-selfcheck", "--min-nodes=1"]
    command += [f"--rehearse-on={run.name}-[1-2]", f"--checkpoint-dir={run.directory}", "--hold=0"]
    command += ["--", sys.executable, "-m", "tests.client.resizable", run.directory, tmp_path]
    fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    environment = {**os.environ, "LAST_WORDS": fault, "GLOO_SOCKET_IFNAME": "lo"}

    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=600)

    assert_as_uninterrupted(tmp_path)
    assert [(len(each["nodes"]), each["reason"]) for each in run.attempts()] == [
        (2, "failed"),
        (1, "completed"),
    ]


def test_any_other_loader_is_refused_until_the_user_gives_up_the_epoch(tmp_path, launch):
    launch(loop.train, tmp_path / "run", 5, ranks=2).wait()

    for exact in (True, False):
        with pytest.raises(trainkeep.StateMismatch, match="size of 2.* is 1.* Resume on 2 ranks"):
            loop.train(tmp_path / "run", 10, exact=exact)
    with loop.make_parts().start(tmp_path / "run", data_version="one rank") as session:
        assert (session.step, session.epoch) == (5, 1)


class Tally:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": torch.tensor(self.count)}

    def load_state_dict(self, state):
        self.count = int(state["count"])


def draw_in_pairs(directory):
    """Each two ranks are one replica, as under tensor parallelism, and are seeded alike."""
    replica, replicas = dist.get_rank() // 2, dist.get_world_size() // 2
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    random.seed(0)
    np.random.seed(dist.get_rank())
    torch.manual_seed(replica)
    noise = torch.Generator().manual_seed(dist.get_rank())
    extra = {"noise": noise, "common": Tally(0), "own": Tally(0)}
    sampler = trainkeep.GlobalBatchSampler(
        12, 4, shuffle=False, num_replicas=replicas, rank=replica
    )
    loader = DataLoader(range(12), batch_sampler=sampler)
    with trainkeep.start(directory, model, loader=loader, extra=extra, exact=False) as session:
        batch = next(session.batches()).tolist()
        drawn = random.random(), np.random.rand(), torch.rand(()), torch.rand((), generator=noise)
        print("drew", *map(float, drawn))
        print("took", batch, extra["common"].count, extra["own"].count)
        extra["common"].count, extra["own"].count = 7, 1 + dist.get_rank()
        session.end_step()
        session.save()
    with pytest.raises(trainkeep.TrainkeepError, match="same dataset length, seed and sizes"):
        other = trainkeep.GlobalBatchSampler(12, 4, seed=dist.get_rank())
        trainkeep.start(directory, model, loader=DataLoader(range(12), batch_sampler=other))
    with pytest.raises(trainkeep.TrainkeepError, match="2 shares equally often"):
        other = trainkeep.GlobalBatchSampler(12, 4, num_replicas=2, rank=0)
        trainkeep.start(directory, model, loader=DataLoader(range(12), batch_sampler=other))


def test_ranks_share_a_generator_on_another_world_size_only_if_seeded_alike(tmp_path, launch):
    before = launch(draw_in_pairs, tmp_path / "run", ranks=2).wait().output
    after = launch(draw_in_pairs, tmp_path / "run", ranks=4).wait().output

    python, numpy, pairs, noise = zip(
        *(map(float, line.split()) for line in re.findall("drew (.*)", after)), strict=True
    )
    stream = random.Random(0)
    assert set(python) == {[stream.random(), stream.random()][1]}
    assert len(set(numpy)) == len(set(noise)) == 4
    assert pairs[0] == pairs[1] != pairs[2] == pairs[3]
    assert not any(str(number) in before for number in (*numpy, *pairs, *noise))
    assert re.findall("took (.*)", after) == [*["[4, 5] 7 0"] * 2, *["[6, 7] 7 0"] * 2]
    assert "Each rank saved its own 'own'" in after
