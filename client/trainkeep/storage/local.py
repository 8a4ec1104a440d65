"""Local and shared file systems."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from trainkeep.storage.base import FileInfo, Location, Reader
from trainkeep.storage.errors import Changed, NotFound, OutsideRoots, Unreachable
from trainkeep.storage.limiter import RateLimiter
from trainkeep.storage.uris import is_s3, is_within, normalize_uri, root_of

_FSTAB = Path("/etc/fstab")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _info(path: str, status: os.stat_result) -> FileInfo:
    return FileInfo(path, status.st_size, str(status.st_mtime_ns), status.st_mtime)


class LocalReader(Reader):
    chunk_size = 2 << 20  # Stays in the CPU's cache; smaller, and threads fight for the GIL.

    def __init__(self, descriptor: int, path: str, limiter: RateLimiter | None) -> None:
        self._descriptor = descriptor
        super().__init__(_info(path, os.fstat(descriptor)), limiter)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        filled = 0
        while filled < len(buffer):
            try:
                count = os.preadv(self._descriptor, [buffer[filled:]], offset + filled)
            except OSError as error:
                raise Unreachable(f"{self.info.path} cannot be read: {error.strerror}") from error
            if not count:
                raise Changed(f"{self.info.path} shrank while it was read")
            filled += count

    def check_unchanged(self) -> None:
        try:
            status = os.fstat(self._descriptor)
        except OSError as error:
            raise Unreachable(f"{self.info.path} cannot be read: {error.strerror}") from error
        if _info(self.info.path, status) != self.info:
            raise Changed(f"{self.info.path} changed while it was read")

    def drop_cache(self) -> None:
        with suppress(OSError, AttributeError):
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        os.close(self._descriptor)


class LocalLocation(Location):
    default_threads = min(8, _usable_cores())

    def stat(self, path: str) -> FileInfo:
        return _info(path, self._find_file(self.uri_of(path))[1])

    def _find_file(self, place: str) -> tuple[str, os.stat_result]:
        with self._translated(place):
            # With no roots to stay inside, only a link in the last place needs resolving.
            if self._roots is not None or stat.S_ISLNK((status := os.lstat(place)).st_mode):
                real = str(self._resolve(place))
                status = Path(real).stat()
            else:
                real = place
        if not stat.S_ISREG(status.st_mode):
            raise NotFound(f"{place} is not a regular file")
        return real, status

    def open(self, path: str) -> Reader:
        place = self.uri_of(path)
        real, _ = self._find_file(place)
        with self._translated(place):
            descriptor = os.open(real, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                # A directory on the way may have been swapped for a link since it was resolved.
                if self._roots is not None:
                    opened = Path(f"/proc/self/fd/{descriptor}")
                    if opened.is_symlink():
                        self._confine(place, str(opened.readlink()).removesuffix(" (deleted)"))
                return LocalReader(descriptor, path, self._limiter)
            except BaseException:
                os.close(descriptor)
                raise

    def delete(self, paths: Iterable[str]) -> list[str]:
        try:
            places = [Path(self.uri_of(path)) for path in paths]
        except NotFound:
            return []
        # Resolve only the directory, so that a link is deleted and not its target.
        targets = [self._resolve(str(place.parent)) / place.name for place in places]
        top = self._resolve(self.uri)
        for target in targets:
            with suppress(NotFound), self._translated(str(target)):
                target.unlink()
        for directory in sorted({up for t in targets for up in t.parents}, reverse=True):
            if directory.is_relative_to(top) and str(directory) not in (self._real_roots or ()):
                with suppress(OSError):
                    directory.rmdir()
        return []

    def _is_file(self) -> bool:
        with self._translated(self.uri):
            return not stat.S_ISDIR(self._resolve(self.uri).stat().st_mode)

    def _walk(self) -> Iterator[FileInfo]:
        top = self._resolve(self.uri)
        pending, seen = [("", top)], {top}
        while pending:
            prefix, directory = pending.pop()
            with self._translated(str(directory)):
                entries = list(os.scandir(directory))
            for entry in entries:
                if entry.name == "lost+found":  # At the top of a volume, and only root may list it.
                    continue
                path = prefix + entry.name
                try:
                    with self._translated(entry.path):
                        target = self._resolve(entry.path) if entry.is_symlink() else None
                        status = (target or entry).stat()
                except NotFound:  # A dangling link, or removed a moment ago.
                    continue
                except OutsideRoots:  # Listed, so that reading it fails with the reason.
                    yield FileInfo(path, 0, "", 0.0)
                    continue
                if stat.S_ISREG(status.st_mode):
                    yield _info(path, status)
                elif stat.S_ISDIR(status.st_mode) and (place := target or Path(entry)) not in seen:
                    # A link upwards would pull in the whole run, and a link to a directory
                    # inside would list its files twice.
                    inside = entry.is_symlink() and place.is_relative_to(top)
                    if not inside and not top.is_relative_to(place):
                        seen.add(place)
                        pending.append((path + "/", place))

    @cached_property
    def _real_roots(self) -> list[str] | None:
        if self._roots is None:
            return None
        roots = map(normalize_uri, self._roots)
        return [os.path.realpath(root) for root in roots if not is_s3(root)]

    def _resolve(self, place: str) -> Path:
        real = os.path.realpath(place)
        self._confine(place, real)
        return Path(real)

    def _confine(self, place: str, real: str) -> None:
        roots = self._real_roots
        if roots is not None and not any(is_within(real, root) for root in roots):
            raise OutsideRoots(f"{place} leads outside the storage roots")

    @contextmanager
    def _translated(self, place: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError) as error:
            self._require_mounted()
            raise NotFound(f"{place} does not exist") from error
        except OSError as error:
            raise Unreachable(f"{place} cannot be reached: {error.strerror}") from error

    def _require_mounted(self) -> None:
        """Raise if the file system is not mounted, since a missing file then proves nothing."""
        if self._roots is not None:
            root = root_of(self.uri, self._roots)
            if not os.access(root, os.F_OK):
                raise Unreachable(f"the storage root {root} is absent: is it mounted?")
        for mount_point in _declared_mount_points():
            if is_within(self.uri, mount_point) and _is_bare(mount_point):
                raise Unreachable(f"{mount_point} is in {_FSTAB} but is not mounted")


def _declared_mount_points() -> list[str]:
    try:
        lines = _FSTAB.read_text(errors="replace").splitlines()
    except OSError:
        return []
    rows = [line.split() for line in lines if not line.lstrip().startswith("#")]
    return [row[1].replace("\\040", " ") for row in rows if len(row) > 2 and row[1][0] == "/"]


def _is_bare(mount_point: str) -> bool:
    try:
        return not os.path.ismount(mount_point) and not any(Path(mount_point).iterdir())
    except OSError:
        return True
