"""The one pass over a file, which any number of threads can share.

Each thread takes the next chunk, reads it, and works out CRCs and statistics while the chunk is in
its cache. Only hashing must go in order: a chunk that is early is parked for the thread that
hashes the one before it.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from trainkeep.formats.layout import Checksum, FileLayout, TensorEntry
from trainkeep.formats.sources import PIECE, Decoded, pieces
from trainkeep.storage import Reader
from trainkeep.verify.numbers import BLOCK, Tally, measure

# Views may overlap, but a file must not make us examine its bytes thousands of times.
_MAX_OVERLAP = 16
_MAX_EXPANSION = 1100  # The most that deflate can achieve.
_MAX_TENSORS_IN_CHUNK = 2000
_MAX_PARKED = 3


class Abandoned(Exception):
    """The pass was stopped from outside."""


class _Chunk(NamedTuple):
    number: int
    start: int
    stop: int
    # BLAKE3 is quickest on pieces that end at a power of two, so a little past `stop` is read too.
    hashed: range
    tensors: list[int]  # Positions in the layout's lists.
    checksums: list[int]


class _Examined(NamedTuple):
    buffer: Any
    data: memoryview
    tallies: list[tuple[int, Tally]]
    crcs: list[tuple[int, int, int]]  # The position, the CRC and the length of each piece.


class FilePass:
    def __init__(
        self,
        file: Reader,
        layout: FileLayout,
        hashers: Sequence[Any],
        advance: Callable[[int], None],
    ) -> None:
        """`advance` is told of each chunk's size, and may raise `Abandoned`."""
        self._file = file
        self._layout = layout
        self._hashers = hashers
        self._advance = advance
        self._chunk_size = file.chunk_size
        self.tallies: list[Tally] = []  # One for each tensor; tied tensors share theirs.
        self.crcs = [0] * len(layout.checksums)
        self.unmeasured = 0
        self._distinct = self._choose_tensors()
        self._chunks = self._plan()
        self._changed = threading.Condition()
        self._workers = self._merged = 0
        self._parked: dict[int, _Examined] = {}
        self._buffers: list[Any] = []
        self._failure: BaseException | None = None

    def work(self) -> None:
        """Process chunks until none is left. Failures are raised by `finish`."""
        with self._changed:
            self._workers += 1
        try:
            while chunk := self._take():
                self._hand_in(chunk.number, self._examine(chunk))
        except BaseException as failure:
            self._failure = self._failure or failure
        finally:
            with self._changed:
                self._workers -= 1
                self._changed.notify_all()

    def finish(self) -> None:
        """Work, wait for the other threads, then examine what is not stored plainly."""
        self.work()
        with self._changed:
            self._changed.wait_for(lambda: not self._workers)
        self._buffers.clear()
        if self._failure:
            raise self._failure
        for position, checksum in enumerate(self._layout.checksums):
            for piece in self._decoded(checksum):
                self.crcs[position] = zlib_ng.crc32(piece, self.crcs[position])
        for position in self._distinct:
            tensor = self._layout.tensors[position]
            for number, piece in enumerate(self._decoded(tensor)):
                data = np.frombuffer(piece, np.uint8)
                self.tallies[position].extend(measure(tensor, data, number * PIECE))

    def _decoded(self, span: TensorEntry | Checksum) -> Iterator[bytes]:
        if span.source:
            for piece in pieces(span.source, span.offset, span.length):
                self._advance(0)
                yield piece
            if isinstance(span.source, Decoded):
                span.source.release()

    def _choose_tensors(self) -> list[int]:
        known: dict[tuple[Any, ...], Tally] = {}
        distinct: list[int] = []
        budget = float(self._file.size * _MAX_OVERLAP + (64 << 20))
        if self._layout.format == "orbax":  # Its data lies in other files.
            budget = math.inf
        for position, tensor in enumerate(self._layout.tensors):
            key = (tensor.offset, tensor.length, tensor.dtype, tensor.strides, tensor.source)
            if key not in known:
                known[key] = Tally()
                budget -= tensor.length / (_MAX_EXPANSION if tensor.source else 1)
                if budget < 0:
                    self.unmeasured += 1
                elif tensor.length > 0:
                    distinct.append(position)
            self.tallies.append(known[key])
        return distinct

    def _plan(self) -> Iterator[_Chunk]:
        tensors = _Spans(self._layout.tensors, self._distinct)
        checksums = _Spans(self._layout.checksums, range(len(self._layout.checksums)))
        number = start = 0
        hashed = range(0)
        while start < self._file.size:
            round_end = ((start + BLOCK) // self._chunk_size + 1) * self._chunk_size
            stop = min(self._file.size, round_end, tensors.crowded_from(start))
            hashed = range(hashed.stop, stop)
            inside = tensors.overlapping(start, stop)
            # Cut a whole number of blocks into a tensor, so that no element or block is split.
            for position in inside:
                tensor = self._layout.tensors[position]
                if tensor.offset + tensor.length > stop:
                    stop = max(stop - (stop - tensor.offset) % BLOCK, start + 1)
                    break
            yield _Chunk(number, start, stop, hashed, inside, checksums.overlapping(start, stop))
            number, start = number + 1, stop

    def _take(self) -> _Chunk | None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or len(self._parked) < _MAX_PARKED)
            return None if self._failure else next(self._chunks, None)

    def _examine(self, chunk: _Chunk) -> _Examined:
        with self._changed:
            size = min(self._chunk_size + BLOCK, self._file.size)
            buffer = self._buffers.pop() if self._buffers else _new_buffer(size)
        data = buffer[: chunk.hashed.stop - chunk.start]
        view = memoryview(data)
        self._file.read_into(chunk.start, view)
        tallies, crcs = [], []
        for position in chunk.tensors:
            tensor = self._layout.tensors[position]
            first, last = _overlap(tensor, chunk)
            if first < last:
                into = chunk.start + first - tensor.offset
                tallies.append((position, measure(tensor, data[first:last], into)))
        for position in chunk.checksums:
            first, last = _overlap(self._layout.checksums[position], chunk)
            crcs.append((position, zlib_ng.crc32(view[first:last]), last - first))
        return _Examined(buffer, view[chunk.hashed.start - chunk.start :], tallies, crcs)

    def _hand_in(self, number: int, examined: _Examined) -> None:
        """Queue a finished chunk, then merge all chunks that are now in order.

        Only one chunk can be next at any time.
        """
        with self._changed:
            self._parked[number] = examined
            following = self._parked.pop(self._merged, None)
        while following:
            self._merge(following)
            with self._changed:
                self._buffers.append(following.buffer)
                self._merged += 1
                following = self._parked.pop(self._merged, None)
                self._changed.notify_all()

    def _merge(self, chunk: _Examined) -> None:
        for hasher in self._hashers:
            hasher.update(chunk.data)
        for position, tally in chunk.tallies:
            self.tallies[position].extend(tally)
        for position, crc, length in chunk.crcs:
            self.crcs[position] = zlib_ng.crc32_combine(self.crcs[position], crc, length)
        self._advance(len(chunk.data))


class _Spans:
    """Byte ranges of the file, handed out as a window moves over them."""

    def __init__(self, spans: Sequence[TensorEntry | Checksum], positions: Sequence[int]) -> None:
        self._spans = spans
        plain = (at for at in positions if spans[at].source is None and spans[at].length)
        self._waiting = sorted(plain, key=lambda at: spans[at].offset, reverse=True)
        self._open: list[int] = []

    def crowded_from(self, start: int) -> int:
        """Where a chunk must end so that its results stay small."""
        if len(self._waiting) <= _MAX_TENSORS_IN_CHUNK:
            return 1 << 63
        return max(start + 2 * BLOCK, self._spans[self._waiting[-_MAX_TENSORS_IN_CHUNK]].offset)

    def overlapping(self, start: int, stop: int) -> list[int]:
        spans = self._spans
        self._open = [at for at in self._open if spans[at].offset + spans[at].length > start]
        while self._waiting and spans[self._waiting[-1]].offset < stop:
            self._open.append(self._waiting.pop())
        return self._open


def _overlap(span: TensorEntry | Checksum, chunk: _Chunk) -> tuple[int, int]:
    first, last = max(span.offset, chunk.start), min(span.offset + span.length, chunk.stop)
    return first - chunk.start, last - chunk.start


def _new_buffer(size: int) -> Any:
    """On a cache-line boundary."""
    spacious = np.empty(size + 64, np.uint8)
    return spacious[-spacious.ctypes.data % 64 :]
