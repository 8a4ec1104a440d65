"""A sampler whose global batches, and whose position, do not depend on the number of ranks."""

import operator
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler

from trainkeep.api.errors import StateMismatch
from trainkeep.checkpointing.loaders.permutation import LONGEST, Permutation
from trainkeep.errors import TrainkeepError


class Place(NamedTuple):
    """Before micro-batch `part` of the global batch that follows `samples` of the epoch."""

    epoch: int
    samples: int = 0
    part: int = 0


class GlobalBatchSampler(Sampler[list[int]]):
    """Gives this rank its share of each global batch. Pass it to a loader as `batch_sampler`.

    A share that is larger than `micro_batch_size` comes in several micro-batches, as many on each
    rank. `num_replicas` and `rank` are those of the data-parallel group, by default the world's.
    """

    def __init__(
        self,
        dataset: Sized | int,
        global_batch_size: int,
        *,
        micro_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise TrainkeepError("GlobalBatchSampler needs a dataset that is read by index.")
        if (num_replicas is None) != (rank is None):
            raise TrainkeepError("Pass both num_replicas and rank, or neither.")
        self.spans_world = num_replicas is None
        if self.spans_world:
            together = dist.is_available() and dist.is_initialized()
            num_replicas, rank = (dist.get_world_size(), dist.get_rank()) if together else (1, 0)
        length = len(dataset) if isinstance(dataset, Sized) else dataset
        self.length = _whole("The dataset's length", length, 1)
        self.global_batch_size = _whole("global_batch_size", global_batch_size, 1)
        self.num_replicas = _whole("num_replicas", num_replicas, 1)
        self.rank = _whole("rank", rank, 0, self.num_replicas - 1)
        if micro_batch_size is None:
            micro_batch_size = _ceil(self.global_batch_size, self.num_replicas)
        self.micro_batch_size = _whole("micro_batch_size", micro_batch_size, 1)
        self.seed = _whole("seed", seed, -(2**64), 2**64)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        if self.drop_last and self.length < self.global_batch_size:
            raise TrainkeepError(
                f"With drop_last, {self.length} samples make no batch of {self.global_batch_size}."
            )
        self.epoch = 0
        # Where the latest pass began, how far it has got, and where the next one is to begin.
        self.began_at = self._place = Place(0)
        self._resumes_at: Place | None = None
        # Set by a session: where the present pass began, and how many of its batches the script
        # has been handed. A loader's workers are ahead of that.
        self.whereabouts: Callable[[], tuple[Place, int]] | None = None

    @property
    def ends_step(self) -> bool:
        """Whether the micro-batch in hand is the last of its global batch."""
        place = self._in_hand()
        return place.part == self._parts(self._size_at(place.samples)) - 1

    @property
    def loss_weight(self) -> float:
        """What to multiply the mean loss of the micro-batch in hand by.

        Summed over a step and averaged over the replicas, that gives the global batch's mean.
        """
        place = self._in_hand()
        return len(self._span(place)) * self.num_replicas / self._size_at(place.samples)

    @property
    def steps_per_epoch(self) -> int:
        return self.steps_after(0)

    @property
    def sampler(self) -> "GlobalBatchSampler":
        """Where frameworks look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._resumes_at = None
        self.epoch = epoch

    def __len__(self) -> int:
        """The micro-batches of a whole epoch."""
        whole, tail = divmod(self.length, self.global_batch_size)
        return whole * self._parts(self.global_batch_size) + self._parts(
            tail * (not self.drop_last)
        )

    def __iter__(self) -> Iterator[list[int]]:
        # A loader may ask for several iterators, and use only the last.
        self.began_at = self._place = self._resumes_at or Place(self.epoch)
        return self._micro_batches(self._place)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that it gave. It is the same on every rank."""
        return self.state_at(self._place)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if change := self.other_order_in(state):
            raise StateMismatch(change, "data")
        fits = state["shares"] == self._shares()
        place = Place(state["epoch"], state["samples"], state["part"] * fits)
        self.epoch = place.epoch
        self.began_at = self._place = self._resumes_at = place

    def state_at(self, place: Place) -> dict[str, Any]:
        return {**place._asdict(), "order": self.order(), "shares": self._shares()}

    def order(self) -> dict[str, Any]:
        """What decides the order of the samples."""
        return {"length": self.length, "shuffle": self.shuffle, "seed": self.seed * self.shuffle}

    def other_order_in(self, state: dict[str, Any]) -> str | None:
        for name, now in self.order().items():
            if (was := state["order"][name]) != now:
                return f"The data position was saved with {name}={was}, and this job has {now}."
        return None

    def steps_after(self, samples: int) -> int:
        """The global batches that are left of an epoch after so many samples."""
        left = self.length - samples
        if self.drop_last:
            return left // self.global_batch_size
        return _ceil(left, self.global_batch_size)

    def advance(self, place: Place, micro_batches: int) -> Place:
        parts, part = self._parts(self.global_batch_size), place.part + micro_batches
        whole = min(part // parts, (self.length - place.samples) // self.global_batch_size)
        samples, part = place.samples + whole * self.global_batch_size, part - whole * parts
        if part and part >= self._parts(self._size_at(samples)):  # Past the short last batch.
            return Place(place.epoch, self.length)
        return Place(place.epoch, samples, part)

    def _micro_batches(self, place: Place) -> Iterator[list[int]]:
        self._resumes_at = None
        shuffled = Permutation(self.length, f"{self.seed} {place.epoch}") if self.shuffle else None
        while self.steps_after(place.samples):
            # Every rank must take part in every backward pass, if need be with a weight of 0.
            span = self._span(place) or range(place.samples, place.samples + 1)
            self._place = place = self.advance(place, 1)
            yield shuffled.between(span.start, span.stop) if shuffled else list(span)

    def _in_hand(self) -> Place:
        began_at, count = self.whereabouts() if self.whereabouts else (self.began_at, 0)
        if count < 1:
            raise TrainkeepError(
                "There is no batch in hand. Pass the sampler's loader to trainkeep.start(), and "
                "take a batch first."
            )
        return self.advance(began_at, count - 1)

    def _shares(self) -> list[int]:
        return [self.global_batch_size, self.num_replicas, self.micro_batch_size]

    def _size_at(self, samples: int) -> int:
        return min(self.global_batch_size, self.length - samples)

    def _parts(self, size: int) -> int:
        return _ceil(size, self.num_replicas * self.micro_batch_size)

    def _span(self, place: Place) -> range:
        """The positions in the epoch's order that this rank takes there."""
        size = self._size_at(place.samples)
        share = _piece(range(place.samples, place.samples + size), self.rank, self.num_replicas)
        return _piece(share, place.part, self._parts(size))


def _piece(whole: range, number: int, pieces: int) -> range:
    return whole[_ceil(len(whole) * number, pieces) : _ceil(len(whole) * (number + 1), pieces)]


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _whole(name: str, value: Any, least: int, most: int = LONGEST) -> int:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or not least <= operator.index(value) <= most:
        raise TrainkeepError(
            f"{name} must be a whole number from {least} to {most}, not {value!r}."
        )
    return operator.index(value)
