"""How the ranks of one job agree, over the job's own process group and its store."""

import base64
import json
import pickle
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from trainkeep import hostlist
from trainkeep.distributed.channel import Channel, Pending
from trainkeep.distributed.launch import node_name
from trainkeep.errors import TrainkeepError

T = TypeVar("T")

# Rank 0 may be verifying or fetching a large checkpoint while the others wait.
_PATIENCE = timedelta(hours=2)
# The store refuses a request of more than 8 MB.
_STORE_BYTES = 4 << 20
_KEYS_AT_ONCE = 1024
_NOTHING = np.zeros(0)


class Ranks:
    """All processes of the job. Methods are collectives, unless they say otherwise.

    What a rank sends and receives grows at most with the logarithm of the job, except in `gather`,
    in an `on_each` with results, and on rank 0 in `gather_first` and `collect`.
    """

    def __init__(self) -> None:
        together = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if together else 0
        self.size: int = dist.get_world_size() if together else 1
        self._posted: dict[str, Any] = {}
        self._gatherings = 0
        self.nodes = [node_name()]
        if self.size > 1:
            self._channel = Channel()
            # Unlike a group, the store serves any thread, and outlives destroy_process_group().
            self._store = dist.distributed_c10d._get_default_store()
        self._prefix = self.on_first(lambda: f"trainkeep/{uuid.uuid4().hex}")
        if self.size > 1:
            names = self.gather_first(node_name())
            self.nodes = _unpack_nodes(*self.on_first(lambda: _pack_nodes(names)))

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def node(self) -> str:
        return self.nodes[self.rank]

    @cached_property
    def neighbours(self) -> list[int]:
        """The ranks on this node, this one included."""
        own = self.node
        return [rank for rank, node in enumerate(self.nodes) if node == own]

    @property
    def leads_node(self) -> bool:
        return self.neighbours[0] == self.rank

    @property
    def is_behind_device(self) -> bool:
        """Whether the result of `start_combining` takes until the device has caught up."""
        return self.size > 1 and self._channel.is_behind_device

    def start_combining(self, sums: np.ndarray, maxima: np.ndarray) -> Pending:
        """Add up one flat array of floats over the ranks, and take the maxima of another."""
        return self._channel.start(sums, maxima) if self.size > 1 else lambda: (sums, maxima)

    def total(self, *numbers: float) -> list[float]:
        return self._combine(np.array(numbers, np.float64), _NOTHING)[0].tolist()

    def highest(self, *numbers: float) -> list[float]:
        return self._combine(_NOTHING, np.array(numbers, np.float64))[1].tolist()

    def barrier(self) -> None:
        self.total(0)

    def gather(self, value: T) -> list[T]:
        """Every rank gets every rank's value, so this is not for what is done often."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with self._channel.waiting_up_to(_PATIENCE), self._channel.on_own_device():
            dist.all_gather_object(values, value)
        return values

    def gather_first(self, value: Any) -> list[Any]:
        """Rank 0 gets every rank's JSON, which may hold bytes. The others get an empty list."""
        if self.size == 1 or self._channel.backend == "fake":  # For dry runs: it has no store.
            return [value] * self.size if self.is_first else []
        self._gatherings += 1
        topic = f"{self._prefix}/gathering-{self._gatherings}"
        own, content = f"{topic}/{self.rank}", json.dumps(value, default=_to_json)
        for start in range(0, len(content), _STORE_BYTES):
            write = self._store.append if start else self._store.set
            write(own, content[start : start + _STORE_BYTES])
        self._store.check([own])  # Writes are not acknowledged, but they come before this.
        self.barrier()
        values: list[Any] = []
        for start in range(0, self.size if self.is_first else 0, _KEYS_AT_ONCE):
            some = range(start, min(start + _KEYS_AT_ONCE, self.size))
            texts = self._store.multi_get([f"{topic}/{rank}" for rank in some])
            values += (json.loads(text, object_hook=_from_json) for text in texts)
        self.barrier()
        with suppress(RuntimeError):  # A store in a file cannot delete, and rank 0's may be gone.
            self._store.delete_key(own)
        return values

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` everywhere. If it fails on any rank, it fails on all."""
        results = self._run(action)
        return [results.get(rank) for rank in range(self.size)]  # type: ignore[misc]

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give all ranks its result or its failure."""
        return self.on_one(0, action)

    def on_one(self, rank: int, action: Callable[[], T]) -> T:
        return self._run(action if self.rank == rank else lambda: None).get(rank)  # type: ignore[return-value]

    def send(self, tensor: torch.Tensor, receiver: int) -> None:
        """Not a collective: only `receiver` takes part, with `receive`."""
        with self._channel.waiting_up_to(_PATIENCE):
            self._channel.send(tensor, receiver)

    def receive(self, tensor: torch.Tensor, sender: int) -> None:
        with self._channel.waiting_up_to(_PATIENCE):
            self._channel.receive(tensor, sender)

    def _combine(self, sums: np.ndarray, maxima: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.size == 1:
            return sums, maxima
        with self._channel.waiting_up_to(_PATIENCE):
            return self._channel.start(sums, maxima)()

    def _run(self, action: Callable[[], Any]) -> dict[int, Any]:
        """Return the results by rank. Those that are None may be left out."""
        if self.size == 1:
            return {0: action()}
        try:
            result = action()
            content = b"" if result is None else pickle.dumps(result)
        except Exception as error:
            told = TrainkeepError(f"Rank {self.rank} on {node_name()}: {error!r}")
            self._share(pickle.dumps(error if isinstance(error, TrainkeepError) else told), True)
            raise
        return self._share(content, False)

    def _share(self, content: bytes, has_failed: bool) -> dict[int, Any]:
        """Pass on each rank's result, or the failure of the first rank that has one."""
        mine = [has_failed * (self.size - self.rank), bool(content) * self.rank, len(content)]
        (count,), highest = self._combine(np.array([float(bool(content))]), np.array(mine, float))
        failed, last, length = map(int, highest)
        if count > 1 and not failed:
            gathered = enumerate(self.gather(content))
            return {rank: pickle.loads(each) for rank, each in gathered if each}
        if not count:
            return {}
        sender, message = self.size - failed if failed else last, np.zeros(length, np.uint8)
        if self.rank == sender:
            message[: len(content)] = np.frombuffer(content, np.uint8)
        value = pickle.loads(self._combine(message[:0], message)[1].tobytes())
        if failed and not has_failed:
            raise value
        return {sender: value}

    def post(self, topic: str, value: Any) -> None:
        """Leave JSON, which may hold bytes, for rank 0: from any thread, and without waiting."""
        if self.is_first:
            self._posted[topic] = value
        else:
            content = json.dumps(value, default=_to_json)
            self._store.set(f"{self._prefix}/{topic}/{self.rank}", content)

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
        value = json.loads(self._store.get(key), object_hook=_from_json)
        self._store.delete_key(key)
        return value


def _to_json(value: Any) -> Any:
    return {"$bytes": base64.b64encode(value).decode()} if isinstance(value, bytes) else list(value)


def _from_json(value: dict[str, Any]) -> Any:
    return base64.b64decode(value["$bytes"]) if "$bytes" in value else value


def _pack_nodes(nodes: list[str]) -> tuple[str | list[str], int | list[int]]:
    """Each rank's node, in a few bytes if the names are numbered and the nodes alike."""
    runs = [(name, len(list(same))) for name, same in groupby(nodes)]
    names, counts = [name for name, _ in runs], [count for _, count in runs]
    hosts: str | list[str] = names
    with suppress(hostlist.HostlistError):
        short = hostlist.compress(names)
        hosts = short if hostlist.expand(short) == names else names
    return hosts, counts[0] if len(set(counts)) == 1 else counts


def _unpack_nodes(hosts: str | list[str], counts: int | list[int]) -> list[str]:
    names = hostlist.expand(hosts) if isinstance(hosts, str) else hosts
    counts = [counts] * len(names) if isinstance(counts, int) else counts
    return [name for name, count in zip(names, counts, strict=True) for _ in range(count)]
