"""The sample indices of the batch that a torch DataLoader has just handed over.

No loader tells them, and a framework hides its iterators. So while a job is open, the one method
through which torch's and torchdata's iterators draw indices is wrapped. It changes nothing.
"""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch.utils.data import IterableDataset, dataloader

_ITERATOR: Any = getattr(dataloader, "_BaseDataLoaderIter", None)
_draw: Any = getattr(_ITERATOR, "_next_index", None)
_draws: "WeakKeyDictionary[Any, deque[Any]]" = WeakKeyDictionary()
# The iterator that drew last, by thread and dataset. One that another thread runs ahead of the
# training is never found: how far ahead it is depends on timing.
_latest: "WeakValueDictionary[tuple[int, int], Any]" = WeakValueDictionary()
_watchers = 0


@contextmanager
def watching_indices() -> Iterator[None]:
    global _watchers
    _watchers += 1
    if _draw:
        _ITERATOR._next_index = _draw_and_note
    try:
        yield
    finally:
        _watchers -= 1
        if _draw and not _watchers:
            _ITERATOR._next_index = _draw


def last_indices(loaders: Sequence[Any]) -> list[Any] | None:
    """None for a stream, or where they are not known.

    Under Accelerate, which reads one batch ahead, they are those of the next batch. That is so in
    a resumed run as in a straight one, so they still compare.
    """
    found = []
    for loader in loaders:
        dataset = getattr(loader, "dataset", None)
        iterator = _latest.get((threading.get_ident(), id(dataset)))
        if iterator is None or isinstance(dataset, IterableDataset):
            return None
        if not getattr(iterator, "_in_order", True):
            return None
        draws = _draws.get(iterator, ())
        prefetched = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        if not 0 <= prefetched < len(draws):
            return None
        drawn = _plain(draws[-1 - prefetched])
        if drawn is None:
            return None
        found += drawn if isinstance(drawn, list) else [drawn]
    return found or None


def _draw_and_note(iterator: Any) -> Any:
    _latest[threading.get_ident(), id(getattr(iterator, "_dataset", None))] = iterator
    index = _draw(iterator)
    if iterator not in _draws:
        ahead = getattr(iterator, "_prefetch_factor", 0) * getattr(iterator, "_num_workers", 0)
        _draws[iterator] = deque(maxlen=ahead + 2)
    _draws[iterator].append(index)
    return index


def _plain(index: Any) -> Any:
    """As numbers, strings and lists. None for another object, whose text may hold an address."""
    if isinstance(index, int | str):
        return index
    if hasattr(index, "tolist"):
        return _plain(index.tolist())
    if not isinstance(index, list | tuple | range):
        return None
    items = [each if type(each) is int else _plain(each) for each in index]
    return None if None in items else items
