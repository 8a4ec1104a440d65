"""Turn a log, compressed or not, into blocks of plain UTF-8, as a stream."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import webencodings

from trainkeep.errors import TrainkeepError

Source = str | bytes | IO[Any]

BLOCK_BYTES = 32 * 1024
# A line longer than a block is cut at a space if there is one this near its end.
_CUT_WINDOW = 1024
# Not xopen: its gzip reader drops the last lines of a log that was cut short, where the crash is.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_UNSUPPORTED = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}
_ANSI = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,300}\x07|\(B)?")


class LogError(TrainkeepError):
    """A log that cannot be read."""


def read_text(
    log: Source, limit: int | None = None, *, whole: bool = False, encoding: str | None = None
) -> str:
    """Return a log as text: unpacked, decoded, and without colour codes or NULs.

    Bytes are decoded as their byte-order mark says, else as `encoding` (UTF-8 by default); those
    that do not fit become U+FFFD. A compressed log that is cut short gives what it holds, unless
    it must be `whole`.
    """
    return b"".join(read_blocks(log, limit, whole=whole, encoding=encoding)).decode()


def read_blocks(
    log: Source, limit: int | None = None, *, whole: bool = False, encoding: str | None = None
) -> Iterator[bytes]:
    """Yield valid UTF-8 in blocks that end where lines do, unless a line is longer than one."""
    codec = find_encoding(encoding)
    if isinstance(log, str | io.TextIOBase):
        codec = webencodings.UTF8  # It is text already, and `unpack` hands it on as UTF-8.
    pending = b""
    for text in webencodings.iter_decode(unpack(log, limit, whole=whole), codec)[0]:
        pending += text.encode()
        # A pipe gives a little at a time, and the blocks should not depend on that.
        if len(pending) >= BLOCK_BYTES:
            end = pending.rfind(b"\n") + 1 or pending.rfind(b"\r") + 1 or _cut(pending)
            yield _cleaned(pending[:end])
            pending = pending[end:]
    if pending:
        yield _cleaned(pending)


def find_encoding(name: str | None) -> webencodings.Encoding:
    """Return the encoding with this name, or UTF-8 for no name."""
    codec = webencodings.lookup(name or "utf-8")
    # `replacement` stands for encodings that browsers dropped, and decodes nothing.
    if codec is None or codec.name == "replacement":
        raise LogError(
            f"{str(name)[:40]!r} is not an encoding such as utf-8, gbk, shift_jis or cp1251"
        )
    return codec


def unpack(log: Source, limit: int | None, *, whole: bool) -> Iterator[bytes]:
    """Yield the bytes of a file that may be compressed with gzip, bzip2 or xz."""
    if isinstance(log, str):
        log = log.encode(errors="replace")
    stream = io.BytesIO(log) if isinstance(log, bytes) else log
    total = 0
    try:
        head = _read(stream, BLOCK_BYTES)
        read = _Rewound(head, stream).read
        for magic, kind in _UNSUPPORTED.items():
            if head.startswith(magic):
                raise LogError(f"the log is {kind}: unpack it, or use gzip, bzip2 or xz")
        for magic, opener in _UNPACKERS.items():
            if head.startswith(magic):
                read = opener(_Rewound(head, stream)).read1
        while chunk := read(BLOCK_BYTES):
            total += len(chunk)
            if limit is not None and total > limit:
                raise LogError(f"the log is over the limit of {limit / 2**20:,.0f} MiB, unpacked")
            yield chunk
    except EOFError:
        # A job that dies leaves its compressed log unfinished; what it did write still counts.
        if whole or not total:
            raise LogError("the log is compressed and cut short") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise LogError(f"the log cannot be read: {error}") from None


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, as a pipe cannot seek."""

    def __init__(self, head: bytes, rest: IO[Any]) -> None:
        self._head, self._rest = head, rest

    def read(self, size: int = -1) -> bytes:
        if not self._head:
            return _read(self._rest, size)
        size = len(self._head) if size < 0 else size
        data, self._head = self._head[:size], self._head[size:]
        return data


def _read(stream: IO[Any], size: int) -> bytes:
    data = stream.read(size)
    return data.encode(errors="replace") if isinstance(data, str) else data


def _cut(line: bytes) -> int:
    if space := line.rfind(b" ", -_CUT_WINDOW) + 1:
        return space
    end = len(line) - 1
    while end > len(line) - 4 and line[end] & 0xC0 == 0x80:
        end -= 1
    return end


def _cleaned(block: bytes) -> bytes:
    if b"\x1b" in block:
        block = _ANSI.sub(b"", block)
    if b"\0" in block:
        block = block.replace(b"\0", b"")
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    # A log that went through a web page or a chat has no-break spaces.
    return block if block.isascii() else block.replace("\N{NO-BREAK SPACE}".encode(), b" ")
