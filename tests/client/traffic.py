"""Counts what a rank sends and receives, in a real job or as rank 0 of a fake one."""

import json
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - it registers the backend

import trainkeep
from trainkeep.distributed import channel

_LINEAR = ("all_gather", "all_gather_object", "gather_object", "new_group")


@dataclass
class Traffic:
    messages: int = 0
    bytes: int = 0
    peers: set = field(default_factory=set)
    # Calls that cost every rank, or one rank's connections, in proportion to the job.
    linear: list = field(default_factory=list)


@contextmanager
def counted(is_real=True):
    """If it is not real, the other ranks add nothing to any sum."""
    traffic = Traffic()

    def counting(name):
        real = getattr(dist, name)

        def call(*arguments, **options):
            if name in _LINEAR:
                traffic.linear.append(name)
            else:
                traffic.messages += 1
                traffic.bytes += arguments[0].nbytes
                traffic.peers |= set() if name == "all_reduce" else {arguments[1]}
            if is_real:
                return real(*arguments, **options)
            return arguments[0].zero_() if name == "recv" else None

        return mock.patch.object(dist, name, call)

    with ExitStack() as stack:
        for name in ("send", "recv", "all_reduce", *_LINEAR):
            stack.enter_context(counting(name))
        yield traffic


class _OthersStore(dist.HashStore):
    """Answers for the ranks that do not exist, eight to a node."""

    def multi_get(self, keys):
        own = json.loads(self.get(keys[0].rpartition("/")[0] + "/0"))
        ranks = (int(key.rpartition("/")[2]) for key in keys)
        return [json.dumps(f"gpu{r // 8:05d}" if isinstance(own, str) else own) for r in ranks]


def traffic_in_a_fake_job(size, makes_tree, steps=100):
    """Rank 0's traffic at the start, and over some steps. No rank in a tree has more."""
    real_init = channel.Channel.__init__

    def init(self):
        real_init(self)
        self.backend, self.makes_tree = "counted", makes_tree

    dist.init_process_group("fake", rank=0, world_size=size, store=dist.HashStore())
    model = torch.nn.Linear(2, 2)
    try:
        with (
            tempfile.TemporaryDirectory() as directory,
            mock.patch.object(channel.Channel, "__init__", init),
            mock.patch.object(dist.distributed_c10d, "_get_default_store", _OthersStore),
        ):
            with counted(is_real=False) as start:
                session = trainkeep.start(directory, model)
            with counted(is_real=False) as training, session:
                for _ in range(steps):
                    session.end_step(2.0, grad_norm=1.0)
    finally:
        dist.destroy_process_group()
    return start, training
