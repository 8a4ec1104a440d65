"""Read only the entries of a dump that matter, since a large job's dumps hold millions.

Those are the last entry of each process group, and its oldest unfinished ones. They are found by
searching the bytes, which relies on the layout that torch writes. Any other raises ValueError.
"""

import json
import re
import struct
from collections.abc import Iterator
from typing import Any

from trainkeep.hangs.recorder import is_unfinished

_JSON_ENTRY = b'{"collective_seq_id":'
_JSON_KIND = re.compile(rb'"is_p2p":(\w+),.*?"pg_id":(\d+),.*?"state":"(\w+)"')
_LONGEST_JSON_ENTRY = 1 << 20
_PICKLE_END = re.compile(rb"u(q.|r....)?\.\Z", re.DOTALL)
_LONGEST_NAME = 1024
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}


def skim(data: bytes) -> dict[str, Any]:
    """Return the dump with fewer entries. Only the one that `shown_entry` picks has its frames."""
    layout = _JsonLayout(data) if data.startswith(b"{") else _PickleLayout(data)
    dump = layout.header()
    starts = {layout.last_of_group(int(group)) for group in dump["pg_status"]} - {-1}
    oldest: dict[Any, int] = {}
    for start, kind in layout.unretired():
        oldest.setdefault(kind, start)
    entries = {start: layout.entry(start) for start in sorted({*starts, *oldest.values()})}
    if not entries:
        raise ValueError("no entry was found")
    shown = shown_entry(list(entries.values()))
    if "frames" not in shown:
        shown["frames"] = layout.frames(next(at for at, one in entries.items() if one is shown))
    return {**dump, "entries": list(entries.values())}


def shown_entry(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """The entry that says most about where a rank is: its oldest unfinished one, or its last."""
    return next(filter(is_unfinished, entries), entries[-1])


def _occurrences(data: bytes, pattern: bytes, start: int = 0) -> Iterator[int]:
    while (start := data.find(pattern, start) + 1) > 0:
        yield start - 1


class _JsonLayout:
    """One line, with the keys of each object in alphabetical order."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def header(self) -> dict[str, Any]:
        return json.loads(b"{" + self._data[self._data.rindex(b'"pg_config":{') :])

    def last_of_group(self, group: int) -> int:
        at = self._data.rfind(b'"pg_id":%d,' % group)
        return self._data.rindex(_JSON_ENTRY, 0, at) if at >= 0 else -1

    def unretired(self) -> Iterator[tuple[int, Any]]:
        for at in _occurrences(self._data, b'"retired":false'):
            start = self._data.rindex(_JSON_ENTRY, 0, at)
            kind = _JSON_KIND.search(self._data, start, at + 100)
            yield start, (kind[1], kind[2], kind[3] == b"completed") if kind else start

    def entry(self, start: int) -> dict[str, Any]:
        end = self._data.find(_JSON_ENTRY, start + 1)
        text = self._data[start : end if end > 0 else start + _LONGEST_JSON_ENTRY]
        return json.JSONDecoder().raw_decode(text.decode(errors="replace"))[0]

    def frames(self, start: int) -> list[Any]:
        return []


class _PickleLayout:
    """What torch's own pickler writes: plain data, in which a repeated string is a reference.

    An entry is located by its key `pg_id`, which comes after its frames and before all the rest.
    Only operations that build plain data are known here, so nothing can be imported or called.
    """

    def __init__(self, data: bytes) -> None:
        if not data.startswith(b"\x80\x02}(") or not _PICKLE_END.search(data[-8:]):
            raise ValueError("not a whole pickle of torch's")
        self._data = data
        self._memo: dict[int, Any] = {}
        self._first = data.index(_string("pg_id"))
        self._first_end = data.index(_string("is_p2p"), self._first)
        self._pg_id = self._reference("pg_id")
        self._group = self._reference("process_group")
        self._start = re.compile(
            re.escape(self._pg_id) + rb"(K.|M..)" + re.escape(self._group), re.DOTALL
        )

    def header(self) -> dict[str, Any]:
        return self._dictionary(4, self._data.index(_string("entries")))

    def last_of_group(self, group: int) -> int:
        number = b"K%c" % group if group < 256 else b"M" + struct.pack("<H", group)
        at = self._data.rfind(self._pg_id + number + self._group, self._first_end)
        return self._first if at < 0 and self.entry(self._first)["pg_id"] == group else at

    def unretired(self) -> Iterator[tuple[int, Any]]:
        data = self._data
        if not self.entry(self._first)["retired"]:
            yield self._first, None
        unretired = self._reference("retired") + b"\x89" + self._reference("timeout_ms")
        transfer = self._reference("is_p2p") + b"\x88"
        # A finished entry has a time at which that was discovered.
        not_completed = self._reference("time_discovered_completed_ns") + b"N"
        for at in _occurrences(data, unretired, self._first_end):
            start = at
            while not (found := self._start.match(data, start)):
                start = data.rindex(self._pg_id, 0, start)
            is_transfer = transfer in data[at : at + 32]
            yield start, (found[1], is_transfer, data.endswith(not_completed, 0, at))

    def entry(self, start: int) -> dict[str, Any]:
        return self._dictionary(start)

    def frames(self, start: int) -> list[Any]:
        if self._data.find(_string("frames"), 0, self._first) < 0:
            return []
        key = _string("frames") if start == self._first else self._reference("frames") + b"]"
        return self._dictionary(self._data.rindex(b"}(" + key, 0, start) + 2, start)["frames"]

    def _reference(self, text: str) -> bytes:
        """The bytes that stand for `text` after its first use."""
        at = self._data.index(_string(text)) + len(_string(text))
        if self._data[at : at + 1] == b"q":
            return b"h" + self._data[at + 1 : at + 2]
        return b"j" + self._data[at + 1 : at + 5]

    def _dictionary(self, at: int, end: int = -1) -> dict[str, Any]:
        """Decode keys and values from `at`, up to `end` or to the end of their dictionary."""
        data, memo = self._data, self._memo
        stack: list[Any] = []
        marks: list[int] = []
        while at != end:
            code = data[at]
            at += 1
            if code == 0x68:  # BINGET
                stack.append(memo[data[at]] if data[at] in memo else self._look_up(data[at]))
                at += 1
            elif code == 0x4B:  # BININT1
                stack.append(data[at])
                at += 1
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x58:  # BINUNICODE
                start = at + 4
                at = start + int.from_bytes(data[at:start], "little")
                stack.append(data[start:at].decode(errors="replace"))
            elif code in (0x71, 0x72, 0x6A):  # BINPUT, LONG_BINPUT, LONG_BINGET
                start, at = at, at + (1 if code == 0x71 else 4)
                index = int.from_bytes(data[start:at], "little")
                if code == 0x6A:
                    stack.append(memo[index] if index in memo else self._look_up(index))
                else:
                    memo[index] = stack[-1]
            elif code in (0x5D, 0x7D):  # EMPTY_LIST, EMPTY_DICT
                stack.append([] if code == 0x5D else {})
            elif code == 0x75 and not marks:
                break
            elif code in (0x65, 0x75):  # APPENDS, SETITEMS
                mark = marks.pop()
                items = stack[mark:]
                stack[mark - 1 :] = [items if code == 0x65 else _paired(items)]
            elif code in _CONSTANTS:
                stack.append(_CONSTANTS[code])
            elif code in (0x4D, 0x4A):  # BININT2, BININT
                start, at = at, at + (2 if code == 0x4D else 4)
                stack.append(int.from_bytes(data[start:at], "little", signed=code == 0x4A))
            elif code == 0x8A:  # LONG1
                start, at = at + 1, at + 1 + data[at]
                stack.append(int.from_bytes(data[start:at], "little", signed=True))
            elif code == 0x47:  # BINFLOAT
                stack.append(struct.unpack_from(">d", data, at)[0])
                at += 8
            elif code == 0x86:  # TUPLE2
                stack[-2:] = [stack[-2:]]
            else:
                raise ValueError(f"operation {code} is not one of torch's")
        return _paired(stack)

    def _look_up(self, index: int) -> Any:
        """Find the string or the frame that was given this number in a part not yet read."""
        data = self._data
        put = b"q%c" % index if index < 256 else b"r" + struct.pack("<I", index)
        for end in _occurrences(data, put):
            length = data.rfind(b"\0\0", max(0, end - _LONGEST_NAME), end) + 2
            if length > 4 and data[length - 5 : length] == b"X" + struct.pack("<I", end - length):
                self._memo[index] = data[length:end].decode(errors="replace")
                return self._memo[index]
            if re.search(rb"(K.|M..)u\Z", data[end - 4 : end], re.DOTALL):  # A frame's last field.
                self._memo[index] = None  # So that a frame that refers to itself is no loop.
                start = data.rindex(b"}(" + self._reference("name"), 0, end)
                self._memo[index] = self._dictionary(start + 2)
                return self._memo[index]
        raise ValueError("a reference leads nowhere")


def _string(text: str) -> bytes:
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def _paired(items: list[Any]) -> dict[str, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))
