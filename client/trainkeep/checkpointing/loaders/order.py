"""Stands between a loader and its sampler, so that an epoch's order can be drawn a second time.

Most samplers keep no state: they draw their order from a generator when the epoch begins. So what
is saved is the generators as they were then, and the batches that workers have been asked for.
"""

from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch

from trainkeep.api.errors import StateMismatch
from trainkeep.checkpointing.loaders.generators import Draws, Generators, plain


class Order:
    """One pass over the sampler. An item is the indices of a batch; items are numbered from 0."""

    def __init__(
        self, source: Iterator[Any], at_iter: Draws, generators: Generators, remembered: int
    ) -> None:
        self.source, self._generators = source, generators
        # The items that the sampler has given.
        self.count = 0
        self.is_over = False
        # The items before the first that the loader's iterator counts.
        self.uncounted = 0
        # None once the source has been moved by other means.
        self.at_iter: Draws | None = at_iter
        self._at_first: Draws | None = None
        self._first: Any = None
        self._recent: deque[Any] = deque(maxlen=remembered)
        self._owed: Iterator[Any] = iter(())

    def __iter__(self) -> "Order":
        return self

    def __next__(self) -> Any:
        for item in self._owed:
            return item
        if not self.count:
            self._at_first = self._generators.everything()
        try:
            item = next(self.source)
        except StopIteration:
            self.is_over = True
            raise
        if not self.count:
            self._first = _plain_indices(item)
        self.count += 1
        self._recent.append(item)
        return item

    def recipe(self, start: int, count: int, *, is_over: bool) -> dict[str, Any]:
        """How to go on at item `start`, from the moment when the sampler had given `count`."""
        numbered = enumerate(self._recent, self.count - len(self._recent))
        asked = [item for number, item in numbered if start <= number < count]
        return {
            "at_iter": plain(self.at_iter),
            "at_first": plain(self._at_first),
            "first": self._first,
            "count": count,
            "is_over": is_over,
            "asked": asked if all(map(_is_safe, asked)) else [],
        }

    def follow(self, recipe: dict[str, Any], start: int, *, will_skip: bool) -> None:
        """Go on at `start`. With `will_skip`, the loader discards that many items by itself."""
        count, asked = recipe["count"], recipe["asked"]
        self._at_first, self._first = recipe["at_first"], recipe["first"]
        self.count, self.is_over = count, recipe["is_over"]
        owed: list[Any] = []
        if count and not (self.is_over and start == count):
            self._generators.restore(self._at_first)
            head = list(islice(self.source, 1))
            if not head or _plain_indices(head[0]) != self._first:
                raise _other_order("does not begin the epoch with the same samples")
            # From one item earlier, which shows whether there are enough.
            last = list(islice(chain(head, self.source), max(start - 1, 0), count))
            if len(last) < count - max(start - 1, 0):
                raise _other_order("ends the epoch before the saved position")
            owed = last[bool(start) :]
        # A sampler that draws as it goes shared its generator with the steps between.
        owed[len(owed) - len(asked) :] = asked
        if self.is_over:
            self.source = iter(())
        self._recent.extend(owed)
        self._owed = chain(repeat(None, start if will_skip else 0), owed)
        self.uncounted = 0 if will_skip else start


class _StatefulOrder(Order):
    """torchdata looks for these two methods, so they exist only where the source has them."""

    def state_dict(self) -> Any:
        return self.source.state_dict()  # type: ignore[attr-defined]

    def load_state_dict(self, state: Any) -> None:
        self.source.load_state_dict(state)  # type: ignore[attr-defined]
        self.at_iter = None


class Tap:
    """Takes the sampler's place in a loader's iterator, and changes nothing that it gives."""

    def __init__(
        self, sampler: Any, generators: Generators, remembered: int, *, is_state_saved: bool
    ) -> None:
        """`is_state_saved` says that the loader is a stateful one."""
        self._sampler, self._generators, self._remembered = sampler, generators, remembered
        self._is_state_saved = is_state_saved
        # None where the sampler restores its place itself.
        self.order: Order | None = None
        # What to give an iterator that is being restored, however often it asks.
        self.ready: Order | None = None

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.order = self.ready
        if self.order:
            return self.order
        at_iter, source = self._generators.everything(), iter(self._sampler)
        if self._is_state_saved and keeps_its_place(source):
            self._generators.leave_samplers_alone()
            return source
        kind = _StatefulOrder if has_state(source) else Order
        self.order = kind(source, at_iter, self._generators, self._remembered)
        return self.order

    def prepare(self, recipe: dict[str, Any], start: int) -> None:
        with self._generators.as_they_were(recipe["at_iter"]):
            source = iter(self._sampler)
            order = Order(source, recipe["at_iter"], self._generators, self._remembered)
            order.follow(recipe, start, will_skip=self._is_state_saved)
        self.ready = order


def has_state(holder: Any) -> bool:
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict")


def _plain_indices(item: Any) -> Any:
    """The indices as numbers, text and lists, or None if they are objects of another kind."""
    if isinstance(item, np.ndarray | np.generic | torch.Tensor):
        item = item.tolist()
    if isinstance(item, list | tuple | range):
        inner = [_plain_indices(each) for each in item]
        return None if None in inner else inner
    return item if isinstance(item, int | float | str | bytes) else None


def keeps_its_place(source: Any) -> bool:
    if hasattr(source, "sampler_iter"):  # torchdata's batches, which otherwise only count.
        return has_state(source.sampler) or has_state(source.sampler_iter)
    return has_state(source)


def _is_safe(item: Any) -> bool:
    if type(item) in (list, tuple):
        return all(map(_is_safe, item))
    return type(item) in (int, float, str, torch.Tensor) or isinstance(item, np.integer)


def _other_order(how: str) -> StateMismatch:
    return StateMismatch(
        f"The sampler {how}: its seed, its weights or the dataset's length has changed, or it "
        "draws from a generator that is not saved.",
        "data",
    )
