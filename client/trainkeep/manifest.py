"""A checkpoint's files with their sizes and digests, and the file that records them."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainkeep.errors import TrainkeepError
from trainkeep.storage import FileInfo, Location, NotFound, OutsideRoots, RateLimiter, open_location
from trainkeep.storage.uris import check_relative

__all__ = [
    "MANIFEST_NAME",
    "FileRecord",
    "Manifest",
    "ManifestError",
    "hash_files",
    "read_manifest",
    "write_manifest",
]

MANIFEST_NAME = "trainkeep-manifest.json"
ALGORITHMS = ("blake3", "sha256")
POINTER_FILES = ("latest", "latest_universal", "latest_checkpointed_iteration.txt")

_VERSION = 1
_MAX_BYTES = 64 << 20
_DIGEST = re.compile(rf"({'|'.join(ALGORITHMS)}):[0-9a-f]{{64}}")
_INCIDENTAL = re.compile(
    r"(^|/)(\.git|\.cache|__pycache__|\.ipynb_checkpoints|wandb)/"
    r"|(^|/)(events\.out\.tfevents[^/]*|\.nfs\w+|\._[^/]*|\.DS_Store|\.?trainkeep-manifest[^/]*)$"
    r"|\.(log|out|err|lock|swp|tmp|part|partial|incomplete)$"
)


class ManifestError(TrainkeepError):
    """A manifest, or one record of it, is not valid."""


class Mismatch(TrainkeepError):
    """A file is absent, or is not the one that its record describes."""


@dataclass(frozen=True)
class FileRecord:
    path: str
    size: int
    digest: str  # "blake3:HEX" or "sha256:HEX"

    @property
    def algorithm(self) -> str:
        return self.digest.partition(":")[0]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "FileRecord":
        """Build a record from untrusted data; other keys are ignored."""
        path, size, digest = data.get("path"), data.get("size"), data.get("digest")
        if not isinstance(path, str):
            raise ManifestError("a file needs a path")
        try:
            path = check_relative(path.removeprefix("./"))
        except OutsideRoots as error:
            raise ManifestError(str(error)) from error
        if type(size) is not int or size < 0:
            raise ManifestError(f"the size of {path} must be a whole number of bytes")
        if not isinstance(digest, str) or not _DIGEST.fullmatch(digest.lower()):
            raise ManifestError(f"the digest of {path} must be blake3:HEX or sha256:HEX")
        return cls(path, size, digest.lower())


@dataclass(frozen=True)
class Manifest:
    files: list[FileRecord]
    metadata: dict[str, Any]  # The writer's own notes.

    @property
    def step(self) -> int | None:
        step = self.metadata.get("step")
        return step if type(step) is int else None


def is_checkpoint_file(path: str) -> bool:
    """False for what may change beside a finished checkpoint: logs, locks, pointer files."""
    return path.rpartition("/")[2] not in POINTER_FILES and not _INCIDENTAL.search(path)


def checkpoint_files(location: Location) -> list[FileInfo]:
    """One file, whatever its name, or those of a directory that belong to the checkpoint."""
    return [info for info in location.files() if location.is_file or is_checkpoint_file(info.path)]


def new_hasher(algorithm: str = "blake3", threads: int = 1) -> Any:
    """An object with `update` and `hexdigest`. Only BLAKE3 can use several threads."""
    if algorithm == "sha256":
        return hashlib.sha256()
    if algorithm == "blake3":
        from blake3 import blake3

        return blake3(max_threads=threads)
    raise ManifestError(f"{algorithm} is not one of {', '.join(ALGORITHMS)}")


def hash_files(
    uri: str | os.PathLike[str],
    paths: Iterable[str] | None = None,
    *,
    algorithm: str = "blake3",
    threads: int | None = None,
    limiter: RateLimiter | None = None,
) -> list[FileRecord]:
    """Records for one file, for a directory's checkpoint files, or for `paths` within it."""
    location = open_location(uri, limiter=limiter)
    if paths is None:
        paths = [info.path for info in checkpoint_files(location)]

    def record(path: str) -> FileRecord:
        hasher = new_hasher(algorithm)
        with location.open(path) as reader:
            for piece in reader.views():
                hasher.update(piece)
            reader.check_unchanged()
        return FileRecord(path, reader.size, f"{algorithm}:{hasher.hexdigest()}")

    with ThreadPoolExecutor(threads or location.default_threads) as pool:
        return list(pool.map(record, paths))


def read_checked(
    location: Location,
    record: FileRecord,
    sink: Callable[[memoryview], object] | None = None,
    *,
    alone: bool = False,
) -> FileInfo:
    """Read one file, hand each piece to `sink`, and raise Mismatch unless it matches its record.

    A checkpoint's only file, `alone`, may lie at `location` under another name.
    """
    hasher = new_hasher(record.algorithm)
    try:
        with location.open(location.name if alone and location.is_file else record.path) as reader:
            if reader.size != record.size:
                raise Mismatch(f"{record.path} has {reader.size:,} bytes, not {record.size:,}")
            for piece in reader.views():
                hasher.update(piece)
                if sink:
                    sink(piece)
            reader.check_unchanged()
    except NotFound:
        raise Mismatch(f"{record.path} is missing") from None
    if f"{record.algorithm}:{hasher.hexdigest()}" != record.digest:
        raise Mismatch(f"{record.path} does not match its digest")
    return reader.info


def write_manifest(
    directory: str | os.PathLike[str],
    files: Iterable[FileRecord],
    metadata: Mapping[str, Any] | None = None,
) -> Path:
    """Write the manifest into a local directory, whole or not at all, and flush it to disk."""
    records = [record.to_dict() for record in sorted(files, key=lambda record: record.path)]
    content = {"version": _VERSION, "files": records, "metadata": dict(metadata or {})}
    target = Path(directory, MANIFEST_NAME)
    draft = target.with_name(f".{MANIFEST_NAME}.{os.getpid()}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        json.dump(content, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    return draft.replace(target)


def read_manifest(place: str | os.PathLike[str] | Location) -> Manifest | None:
    """The manifest of a checkpoint directory, or None if it has none."""
    location = place if isinstance(place, Location) else open_location(place)
    if location.is_file:
        return None
    try:
        with location.open(MANIFEST_NAME) as reader:
            raw = reader.read(0, _MAX_BYTES)
    except NotFound:
        return None
    try:
        content = json.loads(raw)
        if content["version"] != _VERSION:
            raise ManifestError(f"{MANIFEST_NAME} has a version that this trainkeep cannot read")
        files = [FileRecord.from_dict(record) for record in content["files"]]
        return Manifest(files, dict(content.get("metadata", {})))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ManifestError(f"{MANIFEST_NAME} is damaged: {error!r}") from error
