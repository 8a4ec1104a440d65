"""Copies a checkpoint's files from one tier to another, checking each digest on the way."""

import os
from collections.abc import Callable
from pathlib import Path

from trainkeep.api.disk import sync
from trainkeep.manifest import FileRecord, new_hasher
from trainkeep.storage import Location, Reader, StorageError, is_s3


class WrongDigest(StorageError):
    """A file is not what was registered, so no copy of it was completed."""


def copy_file(
    source: Location,
    record: FileRecord,
    directory: str | os.PathLike[str],
    *,
    patience: float = 0,
    progress: Callable[[int], object] = lambda _: None,
    flush: bool = True,
) -> None:
    """Copy one file into a directory, or under an s3:// prefix.

    `progress` is given the size of each piece, and may raise to stop.
    """
    with source.open(record.path) as reader:
        stream = _CheckedStream(reader, record, progress)
        if is_s3(place := os.fspath(directory)):
            from trainkeep.storage.s3 import S3Location

            S3Location(place, patience=patience).upload_stream(stream, record.size, record.path)
            return
        target = Path(directory, record.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # It may be a link to another tier's file.
        with target.open("wb") as file:
            while piece := stream.read(reader.chunk_size):
                file.write(piece)
        if flush:
            sync(target)


class _CheckedStream:
    """A file read once, in order. Its last bytes are given out only if the whole is right."""

    def __init__(
        self, reader: Reader, record: FileRecord, progress: Callable[[int], object]
    ) -> None:
        self._reader, self._record, self._progress = reader, record, progress
        self._hasher = new_hasher(record.algorithm)
        self._offset = 0

    def read(self, length: int = -1) -> bytes:
        reader, record = self._reader, self._record
        piece = reader.read(self._offset, reader.size if length < 0 else length)
        self._hasher.update(piece)
        self._offset += len(piece)
        if reader.size != record.size or (
            self._offset == reader.size
            and f"{record.algorithm}:{self._hasher.hexdigest()}" != record.digest
        ):
            raise WrongDigest(f"{record.path} does not match its digest")
        self._progress(len(piece))
        return piece
