"""Puts a checkpoint where a recipe can read it, and makes sure that it is the registered one."""

import errno
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from django.conf import settings

from registry.drills.starting import soundest_copy
from registry.models.checkpoint import Checkpoint, Copy
from registry.verification.criteria import expected_files
from registry.verification.limits import limiter_for
from trainkeep.drill.files import WrongBytes, check_file
from trainkeep.manifest import FileRecord
from trainkeep.storage import FileInfo, Location, NotFound, StorageError, open_location
from workers.drills.errors import Obstacle

Progress = Callable[[float], None]


def fetch_bases(
    checkpoint: Checkpoint, fetch: Callable[[Copy, list[FileRecord], str], str]
) -> list[str]:
    """The paths of what it builds on, oldest first. A bad base is not this checkpoint's fault."""
    paths: list[str] = []
    base = checkpoint.base
    while base:
        problem = f"It builds on {base}, which could not be fetched"
        if (copy := soundest_copy(base)) is None:
            raise Obstacle("storage", f"{problem}: no copy is left that a worker can read.")
        try:
            paths.append(fetch(copy, expected_files(base) or [], f"base-{len(paths)}"))
        except (WrongBytes, StorageError) as error:
            raise Obstacle("storage", f"{problem}: {error}") from error
        base = base.base
    return paths[::-1]


def stage(copy: Copy, expected: list[FileRecord], directory: Path, progress: Progress) -> str:
    """Copy every file, hashing on the way. Returns the path to resume from."""
    location = open_location(copy.uri, settings.STORAGE_ROOTS, limiter_for(copy.uri))
    files = _listing(location, expected)
    total = sum(info.size for info in files)
    directory.mkdir()
    if total > (free := shutil.disk_usage(directory).free):
        raise Obstacle(
            "disk_full",
            f"The checkpoint needs {total:,} bytes of scratch space and {free:,} are free. "
            "Set TRAINKEEP_SCRATCH_DIR, or `in_place` in the recipe.",
        )
    # Frameworks read the step from the directory's name, so it is kept.
    staged = directory / location.name
    records = {record.path: record for record in expected}
    copied, lock, stop = 0, threading.Lock(), threading.Event()

    def fetch(info: FileInfo) -> None:
        target = staged if location.is_file else staged / info.path
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:

            def write(chunk: memoryview) -> None:
                nonlocal copied
                if stop.is_set():
                    raise InterruptedError
                file.write(chunk)
                with lock:
                    copied += len(chunk)
                progress(copied / total)

            check_file(location, info.path, records.get(info.path), write)
        # Each run of a double-run must start from the same bytes.
        target.chmod(0o444)

    with ThreadPoolExecutor(location.default_threads) as pool:
        try:
            list(pool.map(fetch, files))
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            summary = f"The checkpoint could not be staged: {error}"
            raise Obstacle("disk_full" if full else "worker", summary) from error
        finally:
            stop.set()
    return str(staged)


def use_in_place(copy: Copy, expected: list[FileRecord]) -> str:
    """Use the checkpoint without copying it.

    One that is too large to copy is too large to hash, so rely on what the last verification saw.
    """
    location = open_location(copy.uri, roots=settings.STORAGE_ROOTS)
    found = {info.path: info for info in _listing(location, expected)}
    for record in expected:
        info = found[record.path]
        if info.size != record.size:
            raise WrongBytes(f"{record.path} has {info.size:,} bytes, not {record.size:,}.")
        if copy.versions.get(record.path, info.version) != info.version:
            raise NotFound(f"{record.path} was written to since it was last verified")
    return location.uri


def _listing(location: Location, expected: list[FileRecord]) -> list[FileInfo]:
    files = location.files()
    if absent := {record.path for record in expected} - {info.path for info in files}:
        raise NotFound(f"{min(absent)} is not there")
    return files
