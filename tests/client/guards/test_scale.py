import math
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

import trainkeep
from tests.client.loop import make_parts, spike_at, take_steps
from tests.client.traffic import counted, traffic_in_a_fake_job
from trainkeep.distributed.channel import Channel
from trainkeep.distributed.ranks import Ranks, _pack_nodes, _unpack_nodes
from trainkeep.errors import TrainkeepError
from trainkeep.examples.tiny_model import TinyTransformer
from trainkeep.guards import meter


@pytest.mark.slow
@pytest.mark.parametrize("makes_tree", [True, False])
def test_a_ranks_traffic_grows_with_the_logarithm_of_the_job(makes_tree):
    small = traffic_in_a_fake_job(128, makes_tree, steps=20)
    large = traffic_in_a_fake_job(16_384, makes_tree, steps=20)

    for few, many in zip(small, large, strict=True):
        assert many.linear == []
        assert len(many.peers) == (14 if makes_tree else 0)
        assert many.messages == few.messages * (2 if makes_tree else 1)
        assert many.bytes <= 1.05 * few.bytes * (2 if makes_tree else 1)


@pytest.mark.parametrize(
    "nodes",
    [["a"], ["n2", "n2", "n1", "n1"], ["n1", "n2", "n1"], ["x[1", "y,z", "y,z"], ["n08", "n9"]],
)
def test_each_ranks_node_survives_packing(nodes):
    assert _unpack_nodes(*_pack_nodes(nodes)) == nodes


def as_on_nccl():
    """The path of a job on GPUs: all-reduces, whose results are read a step later."""
    real_init = Channel.__init__

    def init(self):
        real_init(self)
        self.makes_tree, self.is_behind_device = False, True

    Channel.__init__ = init


def agree():
    ranks = Ranks()
    rank = ranks.rank
    assert [node[-1] for node in ranks.nodes] == ["0", "1", "2"]
    sums, maxima = ranks.start_combining(np.array([rank, 0.5]), np.array([-rank, rank % 2.0]))()
    assert (sums.tolist(), maxima.tolist()) == ([3, 1.5], [0, 1])
    assert ranks.on_each(lambda: rank or None) == [None, 1, 2]
    assert ranks.on_each(lambda: "x" if rank == 1 else None) == [None, "x", None]
    large = ranks.gather_first("x" * (9_000_000 if rank == 1 else rank))
    assert list(map(len, large)) == ([0, 9_000_000, 2] if rank == 0 else [])
    with pytest.raises(ZeroDivisionError if rank == 2 else TrainkeepError, match="division"):
        ranks.on_each(lambda: "a long result" * 99 if rank != 2 else 1 / 0)

    # Rank 0 may take longer over a checkpoint than the job allows for a step.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
    assert ranks.on_first(lambda: time.sleep(0.6) or "verified") == "verified"
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert backend.options._timeout == timedelta(seconds=0.2)


@pytest.mark.parametrize("before", [None, as_on_nccl])
def test_ranks_agree_over_the_jobs_own_group(launch, before):
    launch(agree, ranks=3, before=before).wait()


def spike_at_step_17(directory):
    parts = make_parts()
    with counted() as traffic, parts.start(directory, armed=True) as session:
        try:
            take_steps(session, parts, 30, spike_at(17))
        finally:
            print(f"stopped at {session.step}; {traffic.linear}")


def test_behind_a_device_a_window_is_judged_one_step_later(tmp_path, launch):
    job = launch(spike_at_step_17, tmp_path / "run", ranks=2, before=as_on_nccl).wait(1)

    assert job.output.count("stopped at 22; []") == job.output.count("at step 17, above") == 2


def train_sharded(directory):
    """Time passes only where the test says: in rank 1's block, and in every rank's collectives."""
    from torch.distributed.fsdp import fully_shard

    rank, passed = dist.get_rank(), [0.0]
    meter.Clock.mark = lambda self: passed[0]

    def taking(seconds, function=lambda *_: None):
        def call(*arguments, **options):
            passed[0] += seconds
            return function(*arguments, **options)

        return call

    for name in dir(dist):
        if name.startswith(("all_gather_", "reduce_scatter_")) and callable(getattr(dist, name)):
            setattr(dist, name, taking(100, getattr(dist, name)))
    model = TinyTransformer(depth=2)
    blocks = [each for each in model.modules() if type(each).__name__.endswith(("Block", "Layer"))]
    for module in (*blocks, model):
        fully_shard(module)
    blocks[0].register_forward_pre_hook(taking(1 + rank))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trainkeep.start(directory, model, optimizer) as session:
        session._job.telemetry.add = lambda steps, ranks: print([each.times[-1] for each in ranks])
        for _ in range(3):
            loss = model(torch.randint(8, (2, 17)))
            loss.backward()
            optimizer.step()
            session.end_step(loss)
    assert passed[0] > 1000 and math.isfinite(loss.item())


def test_under_fsdp_waiting_for_a_slow_rank_is_not_counted_as_work(tmp_path, launch):
    job = launch(train_sharded, tmp_path / "run", ranks=2).wait()

    assert "[[1.0, 0.0], [2.0, 0.0]]" in job.output
