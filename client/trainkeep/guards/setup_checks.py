"""Mistakes in a training script that show only after a resume, or never."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from trainkeep.distributed import zero
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.record import bytes_digest

logger = logging.getLogger("trainkeep")

_GENERATOR_NAMES = ("torch's", "NumPy's", "Python's", "the dataset's own")


def unsaved_parameters(model: torch.nn.Module, optimizers: list[Any]) -> list[str]:
    """Where trainable parameters hide that `model.state_dict()` does not hold."""
    seen = {id(weight) for weight in (*model.parameters(), *zero.master_weights(model))}
    places = []
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if name == "_layer_specs":  # DeepSpeed's pipeline lists other ranks' layers there.
                continue
            hidden = {id(each) for each in _trainable_in(value)} - seen
            if hidden:
                places.append(f"{prefix}.{name}".lstrip("."))
                seen |= hidden
    strays = sum(
        id(weight) not in seen and weight.requires_grad
        for optimizer in optimizers
        for group in optimizer.param_groups
        for weight in group["params"]
    )
    return places + ([f"{strays} of the optimizer's parameters"] if strays else [])


def _trainable_in(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.nn.Module):
        yield from (weight for weight in value.parameters() if weight.requires_grad)
    elif isinstance(value, torch.nn.Parameter):
        if value.requires_grad:
            yield value
    elif depth and isinstance(value, list | tuple | set | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _trainable_in(item, depth - 1)


class SeedCheck:
    """Warns once if loader workers share a seed. Every rank makes one and calls it."""

    def __init__(self, ranks: Ranks, loader: Any) -> None:
        self._ranks = ranks
        workers = getattr(loader, "num_workers", 0)
        self._probe = _SeedProbe(workers, loader.worker_init_fn) if workers else None
        if self._probe:
            loader.worker_init_fn = self._probe
        # Each worker has started by the time it has delivered a batch, if it ever does.
        self._looks_left = int(ranks.highest(workers)[0])

    def after_step(self) -> None:
        if not self._looks_left:
            return
        self._looks_left -= 1
        own = self._probe.marks() if self._probe else []
        if not self._looks_left or not self._ranks.total(sum(not each[0] for each in own))[0]:
            self._looks_left = 0
            if warning := _shared_seeds(self._ranks.gather_first(own)):
                logger.warning("%s", warning)


class _SeedProbe:
    """A `worker_init_fn` that runs the user's own, then notes the state of each generator."""

    def __init__(self, workers: int, user_init: Callable[[int], None] | None) -> None:
        self._user_init = user_init
        shape = (workers, len(_GENERATOR_NAMES))
        self._marks = torch.zeros(shape, dtype=torch.int64, device="cpu").share_memory_()

    def __call__(self, worker: int) -> None:
        if self._user_init:
            self._user_init(worker)
        dataset = torch.utils.data.get_worker_info().dataset
        states = (
            [torch.get_rng_state().tolist()],
            [np.random.get_state()[1].tolist()],  # type: ignore[index]
            [random.getstate()],
            list(_own_generator_states(dataset)),
        )
        for column, state in enumerate(states):
            if state and worker < len(self._marks):
                self._marks[worker, column] = _mark(state)

    def marks(self) -> list[list[int]]:
        return self._marks.tolist()


def _shared_seeds(marks_by_rank: list[list[list[int]]]) -> str | None:
    """A warning, if two workers of one rank or of two ranks began with the same generator."""
    across_ranks = None
    for column, name in enumerate(_GENERATOR_NAMES):
        holders = defaultdict(list)
        for rank, workers in enumerate(marks_by_rank):
            for marks in workers:
                if marks[column]:
                    holders[marks[column]].append(rank)
        for ranks in holders.values():
            if len(set(ranks)) < len(ranks):
                return (
                    f"Loader workers share a seed: {name} generator starts the same in each, so "
                    "they repeat each other's augmentations. Seed it in worker_init_fn from "
                    "torch.utils.data.get_worker_info().seed."
                )
            if len(ranks) > 1:
                across_ranks = (
                    f"Loader workers of ranks {ranks[0]} and {ranks[1]} share a seed. Unless "
                    "they are meant to see the same data, give each rank's loader its own."
                )
    return across_ranks


def _own_generator_states(dataset: Any) -> Iterator[Any]:
    attributes: Mapping[str, Any] = getattr(dataset, "__dict__", {})
    for value in attributes.values():
        if isinstance(value, np.random.Generator):
            yield value.bit_generator.state
        elif isinstance(value, np.random.RandomState):
            yield value.get_state()[1].tolist()  # type: ignore[index]
        elif isinstance(value, torch.Generator):
            yield value.get_state().tolist()
        elif type(value) is random.Random:
            yield value.getstate()
        elif isinstance(value, torch.utils.data.Dataset) and value is attributes.get("dataset"):
            yield from _own_generator_states(value)


def _mark(state: Any) -> int:
    # Python's own hash of a string differs between spawned processes.
    return int(bytes_digest(repr(state).encode()), 16) >> 1
