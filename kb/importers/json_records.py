"""The records of a JSON file, one at a time and each with its line."""

import json
import re
from collections.abc import Iterator
from typing import Any

from kb.importers.base import MAX_ROWS, refuse

_GAP = re.compile(r"\s*")
_DECODER = json.JSONDecoder()


class JsonRecords:
    """The items of a JSON array, of JSON Lines, or of the array under an object's `key`."""

    def __init__(self, text: str, key: str) -> None:
        self._text, self._key = text, key
        # The other members of the object around the array, once the records have been read.
        self.envelope: dict[str, Any] = {}

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        line, counted = 1, 0
        for number, (offset, value) in enumerate(self._items(_Cursor(self._text)), 1):
            if number > MAX_ROWS:
                raise refuse(f"The file has more than {MAX_ROWS:,} records. Split it.")
            line, counted = line + self._text.count("\n", counted, offset), offset
            yield line, value

    def _items(self, cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
        if cursor.takes("["):
            yield from cursor.items()
        elif not (yield from self._enveloped(cursor)):
            cursor = _Cursor(self._text)
            while not cursor.is_at_end():
                yield cursor.offset, cursor.value()
        if not cursor.is_at_end():
            raise cursor.invalid("Extra data")

    def _enveloped(self, cursor: "_Cursor") -> Any:
        """Yields the items under the key, and returns whether there is such an array."""
        found, members = False, {}
        for _ in cursor.until("}") if cursor.takes("{") else ():
            name = cursor.value()
            if not isinstance(name, str) or not cursor.takes(":"):
                raise cursor.invalid("Expecting a name and ':'")
            if name == self._key and cursor.takes("["):
                found = True
                yield from cursor.items()
            else:
                members[name] = cursor.value()
        self.envelope = members if found else {}
        return found


class _Cursor:
    """Steps through the outer brackets, and leaves each value to the `json` module."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._move_to(0)

    def is_at_end(self) -> bool:
        return self.offset >= len(self._text)

    def takes(self, mark: str) -> bool:
        if found := self._text.startswith(mark, self.offset):
            self._move_to(self.offset + 1)
        return found

    def value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._text, self.offset)
        except json.JSONDecodeError as error:
            raise refuse(f"Line {error.lineno}: not valid JSON: {error.msg}.") from error
        except (ValueError, RecursionError) as error:
            raise refuse("The JSON is nested too deeply, or has a number too long.") from error
        self._move_to(end)
        return value

    def items(self) -> Iterator[tuple[int, Any]]:
        return ((self.offset, self.value()) for _ in self.until("]"))

    def until(self, closing: str) -> Iterator[None]:
        """Stop before each member of the array or object that was just opened."""
        while not self.takes(closing):
            yield
            if not self.takes(",") and not self._text.startswith(closing, self.offset):
                raise self.invalid("Expecting ',' delimiter")

    def invalid(self, reason: str) -> Exception:
        line = self._text.count("\n", 0, self.offset) + 1
        return refuse(f"Line {line}: not valid JSON: {reason}.")

    def _move_to(self, offset: int) -> None:
        gap = _GAP.match(self._text, offset)
        self.offset: int = gap.end() if gap else offset
