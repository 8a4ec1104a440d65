"""The first batches of the present epoch, by which a loader that starts over is known.

This needs nothing from after the save, so it also serves when the job was killed right there.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

from trainkeep.drill.digests import Digest, as_integers, batch_digests, settle
from trainkeep.drill.record import Record, text_digest

FIRST_BATCHES = 3
_GLANCED_ITEMS, _GLANCED_ELEMENTS = 4, 64


class EpochStart:
    """One rank's notes. It never waits for a device, except in `notes`."""

    def __init__(self, loaders: Sequence[Any]) -> None:
        self._loaders = loaders
        self._begin(None)

    def _begin(self, epoch: int | None) -> None:
        self._epoch, self._batches, self._has_stepped = epoch, 0, False
        self._first: list[list[Digest]] = []
        self._first_glance: list[Any] = []
        self._inherited: list[str] | None = None
        # Data that comes round within an epoch may rightly give its first batches again.
        self._has_cycled: Any = False

    def continue_from(self, saved: Record) -> None:
        """The job goes on in the epoch that these notes, joined over the ranks, describe."""
        self._epoch, self._batches = saved["epoch"], saved["batches"]
        self._inherited, self._has_cycled = saved["first"], saved["has_cycled"]
        self._has_stepped = True

    def batch(self, batch: Any, epoch: int | None, indices: list[Any] | None) -> None:
        if epoch != self._epoch:
            self._begin(epoch)
        if epoch is None:
            return
        self._batches += 1
        try:
            self._look_at(batch, indices)
        except Exception:  # A kind of tensor that cannot be read must not end the training.
            self._has_cycled = True

    def _look_at(self, batch: Any, indices: list[Any] | None) -> None:
        glance = [indices] if indices else list(islice(_glance(batch), _GLANCED_ITEMS))
        if self._first:
            self._has_cycled = self._has_cycled | _are_equal(glance, self._first_glance)
        else:
            self._first_glance = [_kept(each) for each in glance]
        if len(self._first) < FIRST_BATCHES:
            self._first.append(list(batch_digests(repr(indices) if indices else batch)))

    def step(self) -> None:
        self._has_stepped = True

    def notes(self) -> Record | None:
        """`first` is of the batches that this process drew, and `inherited` of earlier ones."""
        # The batches of a step that has only been begun may rightly be taken again.
        if self._epoch is None or not self._has_stepped:
            return None
        settle(digest for digests in self._first for digest in digests)
        is_over = False
        with suppress(TypeError, ValueError, NotImplementedError):
            is_over = self._batches >= min(map(len, self._loaders))
        return {
            "epoch": int(self._epoch),
            "batches": self._batches,
            "is_over": is_over,
            "has_cycled": bool(self._has_cycled),
            "first": [text_digest(d.spec + d.hex for d in digests) for digests in self._first],
            "inherited": self._inherited,
        }


def join_epoch_starts(ranks: Sequence[Record | None]) -> Record | None:
    known = [each for each in ranks if each]
    if len(known) < len(ranks):
        return None
    batches = zip(*(each["first"] for each in known), strict=False)
    return known[0] | {
        "first": [text_digest(marks) for marks in batches],
        "is_over": any(each["is_over"] for each in known),
        "has_cycled": any(each["has_cycled"] for each in known),
    }


def _glance(batch: Any) -> Iterator[Any]:
    """A few elements of each part of a batch, so that its size costs nothing."""
    if isinstance(batch, torch.Tensor):
        if batch.layout == torch.strided and not batch.is_nested:
            yield _thinned(as_integers(batch).reshape(-1))
    elif isinstance(batch, np.ndarray):
        yield _thinned(batch.reshape(-1)).tobytes()
    elif isinstance(batch, str | bytes | int | float):
        yield batch
    elif isinstance(batch, Mapping | list | tuple) or hasattr(batch, "__dataclass_fields__"):
        items = batch if isinstance(batch, Mapping | list | tuple) else vars(batch)
        for item in items.values() if isinstance(items, Mapping) else items:
            yield from _glance(item)


def _thinned(flat: Any) -> Any:
    return flat[:: len(flat) // _GLANCED_ELEMENTS | 1]


def _kept(item: Any) -> Any:
    return item.clone() if isinstance(item, torch.Tensor) else item


def _are_equal(these: list[Any], those: list[Any]) -> Any:
    """A bool, or a tensor of one where the batch is on a device."""
    equal: Any = len(these) == len(those)
    for this, that in zip(these, those, strict=False):
        if type(this) is not type(that):
            return False
        if not isinstance(this, torch.Tensor):
            if this != that:
                return False
        elif (this.shape, this.dtype, this.device) != (that.shape, that.dtype, that.device):
            return False
        elif this.device.type != "cpu":
            equal = (this == that).all() & equal
        elif not torch.equal(this, that):
            return False
    return equal
