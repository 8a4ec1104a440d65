"""How the ranks of one job agree, on the CPU, apart from the job's own collectives."""

import json
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from trainkeep.distributed.launch import node_name
from trainkeep.errors import TrainkeepError

T = TypeVar("T")

# Rank 0 may be verifying or fetching a large checkpoint while the others wait.
_PATIENCE = timedelta(hours=2)
# Between steps, a rank that does not arrive in this time is hung. NCCL's default is the same.
_PATIENCE_BETWEEN_STEPS = timedelta(minutes=10)


class Ranks:
    """All processes of the job. Methods are collectives, unless they say otherwise."""

    def __init__(self) -> None:
        together = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if together else 0
        self.size: int = dist.get_world_size() if together else 1
        self._posted: dict[str, Any] = {}
        self.group: Any = None
        if self.size > 1:
            self.group = dist.new_group(backend="gloo", timeout=_PATIENCE)
            # Unlike a group, the store serves any thread, and outlives destroy_process_group().
            self._store = dist.distributed_c10d._get_default_store()
        self.nodes: list[str] = self.gather(node_name())
        self._prefix = self.on_first(lambda: f"trainkeep/{uuid.uuid4().hex}")

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def node(self) -> str:
        return self.nodes[self.rank]

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this node, this one included."""
        return [rank for rank, node in enumerate(self.nodes) if node == self.node]

    @property
    def leads_node(self) -> bool:
        return self.nodes.index(self.node) == self.rank

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_numbers(self, numbers: np.ndarray) -> np.ndarray:
        """Stack one equally shaped array from each rank."""
        if self.size == 1:
            return numbers[None]
        mine = torch.from_numpy(numbers)
        everyone = torch.empty(self.size, *mine.shape, dtype=mine.dtype, device="cpu")
        work = dist.all_gather(list(everyone), mine, group=self.group, async_op=True)
        work.wait(_PATIENCE_BETWEEN_STEPS)
        return everyone.numpy()

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.group)

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` everywhere. If it fails on any rank, it fails on all."""
        if self.size == 1:
            return [action()]
        try:
            outcome: tuple[Any, TrainkeepError | None] = (action(), None)
        except TrainkeepError as error:
            outcome = (None, error)
        except Exception as error:
            self.gather((None, TrainkeepError(f"Rank {self.rank} on {self.node}: {error!r}")))
            raise
        outcomes = self.gather(outcome)
        for _, failure in (outcome, *outcomes):
            if failure:
                raise failure
        return [value for value, _ in outcomes]

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give all ranks its result or its failure."""
        results: list[Any] = self.on_each(action if self.is_first else lambda: None)
        return results[0]

    def post(self, topic: str, value: Any) -> None:
        """Leave JSON for rank 0, from any thread, without waiting for it."""
        if self.is_first:
            self._posted[topic] = value
        else:
            self._store.set(f"{self._prefix}/{topic}/{self.rank}", json.dumps(value))

    def collect(self, topic: str, timeout: float) -> list[Any]:
        """On rank 0, after its own `post`: what each rank posted."""
        values = [self._posted.pop(topic)]
        deadline = time.monotonic() + timeout
        return values + [self._take(topic, rank, deadline) for rank in range(1, self.size)]

    def meet_neighbours(self, topic: str, timeout: float) -> None:
        """From any thread: the node's first rank waits for the others on it, which go on."""
        if not self.leads_node:
            self.post(f"{topic}/node", True)
            return
        deadline = time.monotonic() + timeout
        for rank in self.neighbours[1:]:
            self._take(f"{topic}/node", rank, deadline)

    def _take(self, topic: str, rank: int, deadline: float) -> Any:
        key = f"{self._prefix}/{topic}/{rank}"
        # A blocking read would hold the store's lock against the job's own use of it.
        while not self._store.check([key]):
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out waiting for rank {rank} on {self.nodes[rank]}")
            time.sleep(0.02)
        value = json.loads(self._store.get(key))
        self._store.delete_key(key)
        return value
