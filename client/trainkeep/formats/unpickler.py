"""A pickle interpreter that imports nothing, calls nothing and trusts no size in the file.

The standard unpickler with `find_class` replaced would run no code either, but one wrong byte
makes it allocate gigabytes for its memo, and deeply nested keys crash the interpreter.
"""

import pickle as op
import struct
from collections.abc import Callable
from typing import Any

from trainkeep.formats.layout import Malformed
from trainkeep.formats.pickle_calls import Calls
from trainkeep.formats.pickle_memo import Memo
from trainkeep.formats.sources import Source
from trainkeep.formats.stand_ins import Blob, Instance

_MAX_OPERATIONS = 20_000_000
_LOOK_AHEAD = 128 << 20  # Tensors may follow the pickle, and are not worth searching.
_LONGEST_KEPT = 2048  # Longer strings become blobs.
_MARGIN = _LONGEST_KEPT + 16  # This much is in the window before each operation.
_SIMPLE_KEYS = (str, int, float, bool, bytes, type(None))

_NUMBERS = {
    op.BININT[0]: struct.Struct("<i"),
    op.BININT2[0]: struct.Struct("<H"),
    op.BINFLOAT[0]: struct.Struct(">d"),
}
_STRINGS = {  # The width of the length, and whether it is text.
    op.SHORT_BINUNICODE[0]: (1, True),
    op.BINUNICODE[0]: (4, True),
    op.BINUNICODE8[0]: (8, True),
    op.SHORT_BINBYTES[0]: (1, False),
    op.BINBYTES[0]: (4, False),
    op.BINBYTES8[0]: (8, False),
    op.BYTEARRAY8[0]: (8, False),
}
_FRESH: dict[int, Callable[[], Any]] = {
    op.NONE[0]: lambda: None,
    op.NEWTRUE[0]: lambda: True,
    op.NEWFALSE[0]: bool,
    op.EMPTY_TUPLE[0]: tuple,
    op.EMPTY_LIST[0]: list,
    op.EMPTY_SET[0]: list,
    op.EMPTY_DICT[0]: dict,
}
_TEXT_VALUES: dict[bytes, Callable[[bytes], Any]] = {
    op.INT: int,
    op.LONG: lambda line: int(line.rstrip(b"L")),
    op.FLOAT: float,
    op.STRING: lambda line: line[1:-1].decode("latin-1"),
    op.UNICODE: lambda line: line.decode("raw-unicode-escape"),
}


class Unpickler:
    """Reads one pickle after another from `source`, between `position` and `end`."""

    def __init__(self, source: Source, position: int, end: int, calls: Calls) -> None:
        self.position = position
        self._source = source
        self._end = end
        self._calls = calls
        self._stack: list[Any] = []
        self._marks: list[int] = []

    def load(self, max_operations: int = _MAX_OPERATIONS, look_ahead: int = _LOOK_AHEAD) -> Any:
        memo = Memo(self._source, self.position, min(self._end, self.position + look_ahead))
        try:
            return self._run(memo, max_operations)
        except (struct.error, TypeError, ValueError, LookupError, AttributeError) as error:
            raise Malformed("bad_pickle", f"Its pickle is damaged ({error!r:.120}).") from error
        finally:
            self._stack, self._marks = [], []

    def _run(self, memo: Memo, max_operations: int) -> Any:
        stack = self._stack
        push = stack.append
        window, base, at, refill_at, window_size = b"", self.position, 0, 0, 4096
        # The frequent operations are written out here, by number, for speed.
        for _ in range(max_operations):
            if at >= refill_at:
                base, at, window_size = base + at, 0, min(window_size * 2, 1 << 20)
                window = self._source.read(base, max(0, min(window_size, self._end - base)))
                if not window:
                    raise Malformed("truncated", "It ends in the middle of its pickle.")
                refill_at = len(window) - (_MARGIN if len(window) == window_size else 0)
            code = window[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                memo.put(memo.count, stack[-1])
            elif code == 0x72:  # LONG_BINPUT
                memo.put(int.from_bytes(window[at : at + 4], "little"), stack[-1])
                at += 4
            elif code == 0x68:  # BINGET
                push(memo.get(window[at]))
                at += 1
            elif code == 0x4B:  # BININT1
                push(window[at])
                at += 1
            elif code == 0x28:  # MARK
                self._marks.append(len(stack))
            elif code == 0x74:  # TUPLE
                push(tuple(self._since_mark()))
            elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
                stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
            elif code == 0x52:  # REDUCE
                push(self._calls.call(stack.pop(-2), stack.pop()))
            elif code == 0x75:  # SETITEMS
                self._set_items(self._since_mark())
            elif code == 0x62:  # BUILD
                state = stack.pop()
                if type(stack[-1]) is Instance:
                    self._calls.set_state(stack[-1], state)
            elif code == 0x81:  # NEWOBJ
                push(Instance(stack.pop(-2), tuple(stack.pop())))
            elif code in _FRESH:
                push(_FRESH[code]())
            elif code in _STRINGS:
                width, is_text = _STRINGS[code]
                length = int.from_bytes(window[at : at + width], "little")
                at += width
                if length > _LONGEST_KEPT:
                    push(Blob(self._source, base + at, length, is_text))
                else:
                    raw = window[at : at + length]
                    push(raw.decode("utf-8", "replace") if is_text else raw)
                at += length
            elif code in _NUMBERS:
                push(_NUMBERS[code].unpack_from(window, at)[0])
                at += _NUMBERS[code].size
            elif code == 0x6A:  # LONG_BINGET
                push(memo.get(int.from_bytes(window[at : at + 4], "little")))
                at += 4
            elif code == 0x71:  # BINPUT
                memo.put(window[at], stack[-1])
                at += 1
            elif code == 0x2E:  # STOP
                self.position = base + at
                return stack.pop()
            elif not self._build(window[at - 1 : at]):
                at = self._with_argument(window, at, memo)
        raise Malformed("not_inspected", f"Its pickle has over {max_operations:,} operations.")

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items

    def _set_items(self, items: list[Any]) -> None:
        keys, values = items[::2], items[1::2]
        if keys and type(keys[0]) is Instance and keys[0].kind in self._calls.collectors:
            collect = self._calls.collectors[keys[0].kind]
            for key, value in zip(keys, values, strict=True):
                collect(key, value)
        else:
            _container(self._stack[-1], dict).update(zip(map(_hashable, keys), values, strict=True))

    def _build(self, code: bytes) -> bool:
        """Carry out an operation that has no argument; False if `code` is not one."""
        stack = self._stack
        if code == op.BINPERSID:
            stack[-1] = self._calls.storage(stack[-1])
        elif code == op.SETITEM:
            self._set_items([stack.pop(-2), stack.pop()])
        elif code == op.DICT:
            items = self._since_mark()
            stack.append({})
            self._set_items(items)
        elif code in (op.APPENDS, op.APPEND, op.ADDITEMS):
            items = [stack.pop()] if code == op.APPEND else self._since_mark()
            _container(stack[-1], list).extend(items)
        elif code == op.NEWOBJ_EX:
            stack.pop()
            args = stack.pop()
            stack[-1] = Instance(stack[-1], tuple(args))
        elif code == op.STACK_GLOBAL:
            stack.append(self._calls.name(stack.pop(-2), stack.pop()))
        elif code in (op.LIST, op.FROZENSET):
            stack.append(self._since_mark())
        elif code == op.OBJ:
            maker, *rest = self._since_mark()
            stack.append(self._calls.call(maker, tuple(rest)))
        elif code == op.POP_MARK or (code == op.POP and self._marks[-1:] == [len(stack)]):
            self._since_mark()
        elif code == op.POP:
            stack.pop()
        elif code == op.DUP:
            stack.append(stack[-1])
        else:
            return False
        return True

    def _with_argument(self, window: bytes, at: int, memo: Memo) -> int:
        """Carry out one of the rarer operations, and return where the next begins."""
        code, push = window[at - 1 : at], self._stack.append
        if code == op.PROTO:
            if window[at] > op.HIGHEST_PROTOCOL:
                raise ValueError(f"unknown protocol {window[at]}")
            return at + 1
        if code == op.FRAME:
            return at + 8
        if code in (op.LONG1, op.LONG4, op.SHORT_BINSTRING, op.BINSTRING):
            start = at + (1 if code in (op.LONG1, op.SHORT_BINSTRING) else 4)
            length = int.from_bytes(window[at:start], "little")
            raw = window[start : start + min(length, 256)]
            is_number = code in (op.LONG1, op.LONG4)
            push(int.from_bytes(raw, "little", signed=True) if is_number else raw.decode("latin-1"))
            return start + length
        if code not in (op.GLOBAL, op.INST, op.GET, op.PUT, *_TEXT_VALUES):
            raise ValueError(f"unknown operation {code!r}")
        stop = window.index(b"\n", at)
        line = window[at:stop]
        if code in (op.GLOBAL, op.INST):
            at, stop = stop + 1, window.index(b"\n", stop + 1)
            target = self._calls.name(line.decode(), window[at:stop].decode())
            is_call = code == op.INST
            push(self._calls.call(target, tuple(self._since_mark())) if is_call else target)
        elif code == op.GET:
            push(memo.get(int(line)))
        elif code == op.PUT:
            memo.put(int(line), self._stack[-1])
        else:
            push(_TEXT_VALUES[code](line))
        return stop + 1


def _container(target: Any, kind: type) -> Any:
    if isinstance(target, Instance):
        if target.items is None:
            target.items = kind()
        return target.items
    return target


def _hashable(key: Any) -> Any:
    """Hashing a nested tuple can overflow the C stack, so such keys count by identity."""
    if type(key) in _SIMPLE_KEYS or type(key) is Instance:
        return key
    return Instance(None, (key,))
