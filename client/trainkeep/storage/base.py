"""What every kind of storage offers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trainkeep.storage.limiter import RateLimiter
from trainkeep.storage.uris import check_relative


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    version: str  # The mtime in nanoseconds, or the ETag. Compare it; do not parse it.
    modified_at: float  # Seconds since the epoch.


class Reader(ABC):
    """One version of one file, readable at any offset from several threads."""

    chunk_size: int  # What this storage likes to be asked for at a time.
    parallel_reads = 1  # How many small reads are worth having under way at once.

    def __init__(self, info: FileInfo, limiter: RateLimiter | None) -> None:
        self.info = info
        self.size = info.size
        self._limiter = limiter

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer` from a range that lies inside the file."""
        if self._limiter:
            self._limiter.acquire(len(buffer))
        if len(buffer):
            self._fill(offset, buffer)

    def read(self, offset: int, length: int) -> bytes:
        """Up to `length` bytes; fewer only at the end of the file."""
        buffer = bytearray(max(0, min(length, self.size - offset)))
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def views(self) -> Iterator[memoryview]:
        """The whole file without a copy: each piece is overwritten by the next."""
        buffer = memoryview(bytearray(min(self.size, self.chunk_size)))
        for offset in range(0, self.size, self.chunk_size):
            piece = buffer[: self.size - offset]
            self.read_into(offset, piece)
            yield piece

    @abstractmethod
    def _fill(self, offset: int, buffer: memoryview) -> None: ...

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `Changed` unless all that was read belongs to the version in `info`."""

    def drop_cache(self) -> None:  # noqa: B027
        """Ask that the next read come from the storage itself."""

    def close(self) -> None:  # noqa: B027
        """Release the file."""

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Location(ABC):
    """A checkpoint's location: a directory, or one file.

    Paths are relative to the directory, with `/`; for one file, its path is its name. Every
    method raises `NotFound` only when the storage says so, and `Unreachable` when it cannot say.
    """

    default_threads: int

    def __init__(self, uri: str, roots: Sequence[str] | None, limiter: RateLimiter | None) -> None:
        self.uri = uri
        self.name = uri.rpartition("/")[2]
        self._roots = roots
        self._limiter = limiter

    @cached_property
    def is_file(self) -> bool:
        return self._is_file()

    def uri_of(self, path: str) -> str:
        directory = self.uri.rpartition("/")[0] if self.is_file else self.uri.rstrip("/")
        return f"{directory}/{check_relative(path)}"

    def files(self) -> list[FileInfo]:
        """Every file, at any depth, in order of path."""
        if self.is_file:
            return [self.stat(self.name)]
        return sorted(self._walk(), key=lambda info: info.path)

    def beside(self, path: str) -> "Location":
        """The directory that holds this file."""
        return type(self)(self.uri_of(path).rpartition("/")[0], self._roots, self._limiter)

    def require_confined(self) -> None:
        """Raise `OutsideRoots` if a link leads out, before another library reads the files."""
        for info in self.files() if self._roots is not None else ():
            if not info.version:
                self.stat(info.path)

    def pace(self, size: int) -> None:
        """Count bytes that another library has read towards the rate limit."""
        if self._limiter:
            self._limiter.acquire(size)

    def copy_to(
        self, directory: str | os.PathLike[str], paths: Iterable[str] | None = None
    ) -> Path:
        """Copy files into a local directory, and return the local path of this location."""
        for path in [info.path for info in self.files()] if paths is None else paths:
            target = Path(directory, check_relative(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            with self.open(path) as reader, target.open("wb") as copy:
                for piece in reader.views():
                    copy.write(piece)
                reader.check_unchanged()
        return Path(directory, self.name) if self.is_file else Path(directory)

    @abstractmethod
    def _is_file(self) -> bool: ...

    @abstractmethod
    def _walk(self) -> Iterator[FileInfo]: ...

    @abstractmethod
    def stat(self, path: str) -> FileInfo: ...

    @abstractmethod
    def open(self, path: str) -> Reader: ...

    @abstractmethod
    def delete(self, paths: Iterable[str]) -> list[str]:
        """Remove these files, and directories that this empties. Safe to repeat.

        Returns those that are gone but still take space, as versions that a bucket holds on to.
        """
