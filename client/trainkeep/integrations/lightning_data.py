"""Puts Lightning's training loaders back where they were at a save."""

import inspect
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainkeep.api.errors import StateMismatch
from trainkeep.checkpointing.data_position import announce_epoch
from trainkeep.checkpointing.global_sampler import GlobalBatchSampler
from trainkeep.checkpointing.rng import capture_rng, restore_rng, rng_untouched


class ReplayedBatches:
    """Stands in for the batch sampler of a loader that has no state.

    In mid-epoch Lightning would start such a loader from the top, with a new shuffle. This draws
    the epoch's shuffle again, and passes over the batches that were used without loading them.
    """

    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._batches = loader, loader.batch_sampler
        holders = (loader, self._batches, getattr(self._batches, "sampler", None))
        found = (getattr(each, "generator", None) for each in holders)
        self._generators = [each for each in found if isinstance(each, torch.Generator)]
        self._at_shuffle: dict[str, Any] | None = None
        self._to_replay: dict[str, Any] | None = None
        vars(loader)["batch_sampler"] = self  # A DataLoader refuses an assignment.

    @classmethod
    def of(cls, loaders: list[Any]) -> "ReplayedBatches | None":
        """Lightning counts the batches of several loaders only together."""
        loader = loaders[0] if len(loaders) == 1 else None
        if not isinstance(loader, DataLoader) or hasattr(loader, "load_state_dict"):
            return None
        is_indexed = not isinstance(loader.dataset, IterableDataset)
        return cls(loader) if is_indexed and hasattr(loader.batch_sampler, "__len__") else None

    def close(self) -> None:
        vars(self._loader)["batch_sampler"] = self._batches

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        if inspect.isgeneratorfunction(type(self._batches).__iter__):
            return self._lazily()  # It shuffles only when the first batch is asked for.
        return self._shuffled()

    def position(self, used: int) -> dict[str, Any]:
        return {"shuffle": self._at_shuffle, "used": used, "generators": self._own_states()}

    def go_to(self, position: dict[str, Any]) -> None:
        """For the iterators that are made before `go_on`."""
        self._to_replay = position if position["shuffle"] else None

    def go_on(self) -> None:
        self._to_replay = None

    def go_past(self, position: dict[str, Any]) -> None:
        """The saved epoch is over, and the next one shuffles anew."""
        self._set_own_states(position["generators"])

    def _lazily(self) -> Iterator[Any]:
        yield from self._shuffled()

    def _shuffled(self) -> Iterator[Any]:
        if (position := self._to_replay) is None:
            self._at_shuffle = {"global": capture_rng(), "own": self._own_states()}
            return iter(self._batches)
        self._at_shuffle = position["shuffle"]
        with rng_untouched():
            restore_rng(position["shuffle"]["global"])
            self._set_own_states(position["shuffle"]["own"])
            batches = iter(self._batches)
            next(islice(batches, position["used"], position["used"]), None)
        return batches

    def _own_states(self) -> list[torch.Tensor]:
        return [each.get_state() for each in self._generators]

    def _set_own_states(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=False):
            generator.set_state(state.cpu())


class ReadAhead:
    """Lightning reads one batch ahead of a loader without a length, so its state is one too far."""

    def __init__(self) -> None:
        self.states_before: list[dict[str, Any]] = []

    def before_reading(self, start_profiler: Callable[[], None], trainer: Any) -> None:
        if trainer.fit_loop._data_fetcher.length is None:
            self.states_before = deepcopy(trainer.fit_loop._combined_loader._state_dicts())
        start_profiler()

    def loader_states(self, trainer: Any) -> list[dict[str, Any]]:
        """Those from which the loaders give the next batch that training will take."""
        loop = trainer.fit_loop
        if getattr(loop._data_fetcher, "batches", None) and not trainer.is_last_batch:
            return self.states_before
        return [] if loop._combined_loader is None else loop._combined_loader._state_dicts()


def loaders_of(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def refuse_to_reshard(trainer: Any, saved_ranks: int) -> None:
    """In mid-epoch, only a position that is the whole job's fits another number of ranks."""
    samplers = [getattr(each, "batch_sampler", None) for each in loaders_of(trainer)]
    has_states = all(hasattr(each, "load_state_dict") for each in loaders_of(trainer))
    if not (has_states and all(isinstance(each, GlobalBatchSampler) for each in samplers)):
        raise StateMismatch(
            f"The checkpoint was saved in mid-epoch on {saved_ranks} ranks, and this job has "
            f"{trainer.world_size}: it would drop or repeat data. Start it on {saved_ranks}, or "
            "train with trainkeep.GlobalBatchSampler in a StatefulDataLoader."
        )


def leave_saved_epoch(trainer: Any, states: list[dict[str, Any]]) -> None:
    """Run stateful loaders out of the epoch that was saved.

    Lightning either drops their state, which repeats the first shuffle, or takes the exhausted
    epoch for the next one.
    """
    stateful = [each for each in loaders_of(trainer) if hasattr(each, "load_state_dict")]
    if states and len(states) == len(stateful):
        for loader, state in zip(stateful, states, strict=True):
            # A finished StatefulDataLoader would shuffle once more before `begin_epoch` does.
            unfinished = {"_iterator_finished": False} if "_iterator_finished" in state else {}
            loader.load_state_dict({**state, **unfinished})
        next(iter(trainer.fit_loop._data_fetcher), None)


def announce_current_epoch(trainer: Any) -> None:
    for loader in loaders_of(trainer):
        announce_epoch(loader, trainer.current_epoch)


def begin_epoch(trainer: Any) -> None:
    """Make the loader's iterator again.

    Lightning made it too early: a shuffle needs the epoch and the restored seeds.
    """
    announce_current_epoch(trainer)
    iter(trainer.fit_loop._data_fetcher)
