"""Masking an attached file: text in any encoding, compressed files, archives and binary data.

A file that holds no secret is kept byte for byte.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError

from trainkeep.diagnose.secrets import MASK, mask_secrets, replace_secrets
from trainkeep_site.core.masking.notice import note_masked

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_UNPACKED_BYTES = 256 * 2**20
_MAX_DEPTH = 5
_COMPRESSIONS: dict[bytes, tuple[Callable[..., Any], Callable[[bytes], bytes]]] = {
    b"\x1f\x8b\x08": (gzip.open, partial(gzip.compress, compresslevel=6, mtime=0)),
    b"BZh": (bz2.open, bz2.compress),
    b"\xfd7zXZ\x00": (lzma.open, partial(lzma.compress, preset=1)),
    b"\x28\xb5\x2f\xfd": (zstd.open, zstd.compress),
}
_DAMAGED = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile)
_WIDE_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTROL = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_PRINTABLE_RUN = re.compile(rb"[\t\r\n -~]{12,}")


def masked_file(content: bytes) -> bytes:
    """The file without its secrets, in the same format. Refuses one that it cannot search."""
    result = _Masker().mask(content, depth=0)
    if result != content:
        note_masked("file")
    return result


class _Masker:
    """Goes down through a file's layers, with one budget for all that it unpacks."""

    def __init__(self) -> None:
        self._bytes_left = MAX_UNPACKED_BYTES

    def mask(self, content: bytes, depth: int) -> bytes:
        if depth > _MAX_DEPTH:
            raise _unsearchable(f"It has archives more than {_MAX_DEPTH} deep")
        for magic, (unpack, pack) in _COMPRESSIONS.items():
            if content.startswith(magic) and (inner := self._read(unpack(io.BytesIO(content)))):
                result = self.mask(inner, depth + 1)
                return content if result == inner else pack(result)
        if content.startswith(b"PK\x03\x04"):
            return self._mask_zip(content, depth)
        if content[257:262] == b"ustar":
            # One that is cut short is searched as it lies.
            with suppress(tarfile.TarError):
                return self._mask_tar(content, depth)
        return _mask_plain(content)

    def _read(self, stream: Any) -> bytes:
        """A job that dies leaves its compressed log unfinished. What can be read is searched."""
        chunks = []
        with stream, suppress(*_DAMAGED):
            while self._bytes_left >= 0 and (chunk := stream.read1(2**16)):
                chunks.append(chunk)
                self._bytes_left -= len(chunk)
        if self._bytes_left < 0:
            raise _unsearchable(f"It unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB")
        return b"".join(chunks)

    def _mask_zip(self, content: bytes, depth: int) -> bytes:
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                members = [(info, self._read(archive.open(info))) for info in archive.infolist()]
        except (*_DAMAGED, RuntimeError, ValueError):
            raise _unsearchable("It is a zip archive that is damaged or encrypted") from None
        results = [(info, self.mask(data, depth + 1)) for info, data in members]
        if results == members:
            return content
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as archive:
            for info, data in results:
                archive.writestr(info, data)
        return output.getvalue()

    def _mask_tar(self, content: bytes, depth: int) -> bytes:
        output, changed = io.BytesIO(), False
        with (
            tarfile.open(fileobj=io.BytesIO(content), mode="r:") as source,
            tarfile.open(fileobj=output, mode="w") as target,
        ):
            for info in source:
                if not info.isfile():
                    target.addfile(info)
                    continue
                data = self._read(source.extractfile(info))
                result = self.mask(data, depth + 1)
                changed |= result != data
                info.size, info.type, info.pax_headers = len(result), tarfile.REGTYPE, {}
                target.addfile(info, io.BytesIO(result))
        return output.getvalue() if changed else content


def _mask_plain(content: bytes) -> bytes:
    for mark, encoding in _WIDE_ENCODINGS.items():
        if content.startswith(mark):
            with suppress(UnicodeError):
                return mask_secrets(content.decode(encoding)).encode(encoding)
    sample = content[: 2**16].replace(b"\0", b"")
    if len(_CONTROL.findall(sample)) > len(sample) / 50:
        return _PRINTABLE_RUN.sub(_mask_in_place, content)
    text = mask_secrets(content.decode(errors="surrogateescape"))
    if "\0" in text:
        # NULs may lie inside a secret, as they do in UTF-16 that has no byte order mark.
        joined = text.replace("\0", "")
        if (result := mask_secrets(joined)) != joined:
            text = result
    return text.encode(errors="surrogateescape")


def _mask_in_place(run: re.Match[bytes]) -> bytes:
    """Binary formats hold offsets, so the length has to stay."""

    def cover(secret: str) -> str:
        return (MASK if len(secret) >= len(MASK) else "").ljust(len(secret), "*")

    return replace_secrets(run[0].decode(), cover).encode()


def _unsearchable(reason: str) -> ValidationError:
    advice = "so it cannot be searched for secrets. Attach the part that matters, or a link."
    return ValidationError({"file": f"{reason}, {advice}"})
