"""Combines numbers over the job's own process group, so that no connection is added to it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

# Keeps these messages apart from those of a pipeline on the same group.
_TAG = 0x746B

# Waits for the sums and the maxima, and returns them.
Pending = Callable[[], tuple[np.ndarray, np.ndarray]]


class Channel:
    """A rank's messages and their time grow with the logarithm of the job.

    NCCL reduces small tensors over a tree. Gloo uses a ring, so there the tree is made here.
    """

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        backends = dict(part.split(":") for part in dist.get_backend_config().split(","))
        kind = "cpu" if "cpu" in backends else next(iter(backends))
        self.backend = backends[kind]
        self.device = torch.device("cpu") if kind == "cpu" else _own_device(kind)
        self.makes_tree = self.backend == "gloo"
        # A result that comes through a device waits behind the work that is queued there.
        self.is_behind_device = kind != "cpu"

    def start(self, sums: np.ndarray, maxima: np.ndarray) -> Pending:
        """Every rank gives two flat arrays, which have one type, and gets the same two back."""
        split = len(sums)
        numbers = torch.from_numpy(np.concatenate([sums, maxima]))
        arrival = None
        if self.makes_tree:
            self._over_tree(numbers, split)
        elif self.device.type == "cuda":
            on_device = numbers.pin_memory().to(self.device, non_blocking=True)
            _all_reduce(on_device, split)
            numbers, arrival = on_device.to("cpu", non_blocking=True), torch.cuda.Event()
            arrival.record(torch.cuda.current_stream(self.device))
        else:
            numbers = _all_reduce(numbers.to(self.device), split).cpu()

        def finish() -> tuple[np.ndarray, np.ndarray]:
            if arrival:
                arrival.synchronize()
            both = numbers.numpy()
            return both[:split], both[split:]

        return finish

    def send(self, tensor: torch.Tensor, receiver: int) -> None:
        dist.send(tensor.to(self.device), receiver, tag=_TAG)

    def receive(self, tensor: torch.Tensor, sender: int) -> None:
        is_there = tensor.device == self.device
        buffer = tensor if is_there else torch.empty_like(tensor, device=self.device)
        dist.recv(buffer, sender, tag=_TAG)
        if not is_there:
            tensor.copy_(buffer)

    def on_own_device(self) -> AbstractContextManager[Any]:
        """For torch's collectives of objects, which use the current device."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    @contextmanager
    def waiting_up_to(self, patience: timedelta) -> Iterator[None]:
        """The job's own timeout is meant for a step, not for a checkpoint's download."""
        if self.backend not in ("gloo", "nccl"):
            yield
            return
        group: Any = dist.group.WORLD
        usual = group._get_backend(self.device).options._timeout
        dist.distributed_c10d._set_pg_timeout(max(usual, patience))
        try:
            yield
        finally:
            dist.distributed_c10d._set_pg_timeout(usual)

    def _over_tree(self, numbers: torch.Tensor, split: int) -> None:
        """Up a binomial tree and down again. Neighbouring ranks, as on one node, meet first."""
        reach = self.rank & -self.rank or self.size
        distances = (1 << power for power in range((reach - 1).bit_length()))
        children = [self.rank + each for each in distances if self.rank + each < self.size]
        theirs = torch.empty_like(numbers)
        for child in children:
            self.receive(theirs, child)
            numbers[:split] += theirs[:split]
            torch.maximum(numbers[split:], theirs[split:], out=numbers[split:])
        if self.rank:
            self.send(numbers, self.rank - reach)
            self.receive(numbers, self.rank - reach)
        for child in reversed(children):
            self.send(numbers, child)


def _all_reduce(numbers: torch.Tensor, split: int) -> torch.Tensor:
    for part, how in ((numbers[:split], dist.ReduceOp.SUM), (numbers[split:], dist.ReduceOp.MAX)):
        if len(part):
            dist.all_reduce(part, how)
    return numbers


def _own_device(kind: str) -> torch.device:
    """A script may move its model to a device without making that the current one."""
    if bound := getattr(dist.group.WORLD, "bound_device_id", None):
        return torch.device(bound)
    devices = getattr(torch, kind)
    current = devices.current_device()
    used = [index for index in range(devices.device_count()) if devices.memory_allocated(index)]
    return torch.device(kind, max(used or [current], key=devices.memory_allocated))
