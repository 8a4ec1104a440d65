"""The objects that a pickle may refer back to."""

import re
from typing import Any

from trainkeep.formats.layout import Malformed
from trainkeep.formats.sources import PIECE, Source

_KEEP_ALL_UP_TO = 50_000
_LOOK_AHEAD = 128 << 20
_LONG_BINGET = re.compile(rb"j(?=(...)\0)", re.DOTALL)


class Memo:
    """A pickle memo that keeps only the objects that are referred to later.

    Pickle memoizes nearly every object but reuses few, so a large pickle is first searched for its
    memo lookups. Keeping everything would treble the memory that a tensor costs.
    """

    def __init__(self, source: Source, start: int, end: int) -> None:
        self.count = 0
        self._kept: dict[int, Any] = {}
        self._wanted: set[int] | None = None
        self._extent = source, start, min(end, start + _LOOK_AHEAD)

    def put(self, index: int, value: Any) -> None:
        self.count += 1
        if self._wanted is None:
            self._kept[index] = value
            if self.count == _KEEP_ALL_UP_TO:
                self._wanted = self._find_requests()
        elif index in self._wanted:
            self._kept[index] = value

    def get(self, index: int) -> Any:
        if index not in self._kept and self._wanted is not None and index < self.count:
            raise Malformed("not_inspected", "Its pickle is too large to inspect.")
        return self._kept[index]

    def _find_requests(self) -> set[int]:
        """Find the memo lookups in a pickle. Data that happens to look like one does no harm."""
        source, start, end = self._extent
        found: set[bytes] = set()
        for offset in range(start, end, PIECE):
            found.update(_LONG_BINGET.findall(source.read(offset, PIECE + 4)))
        return {int.from_bytes(index, "little") for index in found}
