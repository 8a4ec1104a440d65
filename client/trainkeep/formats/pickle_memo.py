"""The objects that a pickle may refer back to."""

import math
from array import array
from bisect import bisect_left
from typing import Any

from trainkeep.formats.layout import Malformed
from trainkeep.formats.sources import PIECE, Source

_KEEP_ALL_UP_TO = 50_000
_LONG_BINGET = ord("j")
_ABSENT = object()


class Memo:
    """A pickle memo that keeps only the objects that are referred to later.

    Pickle memoizes nearly every object but reuses few, so a large pickle is first searched for its
    memo lookups, from `start` to `end`. Keeping everything would treble the memory that a tensor
    costs.
    """

    def __init__(self, source: Source, start: int, end: int) -> None:
        self.count = 0
        self._extent = source, start, end
        self._first: dict[int, Any] = {}
        self._wanted = array("I")  # In order.
        self._later: list[Any] = []  # One for each that is wanted.
        self._gap: tuple[float, float] = (0, 0)  # No index strictly between these is wanted.

    def put(self, index: int, value: Any) -> None:
        self.count += 1
        if self._gap[0] < index < self._gap[1]:
            return
        if self.count <= _KEEP_ALL_UP_TO or index in self._first:
            self._first[index] = value
            if self.count == _KEEP_ALL_UP_TO:
                self._wanted = _find_requests(*self._extent)
                self._later = [_ABSENT] * len(self._wanted)
            return
        at = bisect_left(self._wanted, index)
        if at < len(self._wanted) and self._wanted[at] == index:
            self._later[at] = value
            at += 1
        self._gap = index, self._wanted[at] if at < len(self._wanted) else math.inf

    def get(self, index: int) -> Any:
        if index in self._first or self.count < _KEEP_ALL_UP_TO or index > self.count:
            return self._first[index]
        at = bisect_left(self._wanted, index)
        if at == len(self._wanted) or self._wanted[at] != index or self._later[at] is _ABSENT:
            raise Malformed("not_inspected", "Its pickle is too large to inspect.")
        return self._later[at]


def _find_requests(source: Source, start: int, end: int) -> "array[int]":
    """Find the memo lookups in a pickle. Data that happens to look like one does no harm."""
    import numpy as np

    found = [np.empty(0, np.uint32)]
    for offset in range(start, end, PIECE):
        data = np.frombuffer(source.read(offset, PIECE + 4), np.uint8)
        places = np.flatnonzero(data[:-4] == _LONG_BINGET)
        indexes = data[places[:, None] + np.arange(1, 5)].view("<u4").ravel()
        # Memoizing an object takes at least two bytes, and comes before the lookup.
        found.append(np.unique(indexes[indexes < (offset + PIECE - start) // 2]))
    return array("I", np.unique(np.concatenate(found)).astype(np.uint32).tobytes())
