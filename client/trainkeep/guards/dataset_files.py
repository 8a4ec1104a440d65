"""A manifest for a dataset's files, in the same format as a checkpoint's."""

import os

from trainkeep.manifest import (
    MANIFEST_NAME,
    FileRecord,
    ManifestError,
    hash_files,
    read_manifest,
    write_manifest,
)
from trainkeep.storage import open_location


def record_dataset(directory: str | os.PathLike[str]) -> None:
    """Write the size and digest of each file into the directory's manifest."""
    write_manifest(directory, hash_files(directory, _sizes(directory)))


def check_dataset(directory: str | os.PathLike[str], *, digests: bool = True) -> list[str]:
    """How the files differ from their manifest. Without `digests`, only sizes are read."""
    manifest = read_manifest(directory)
    if manifest is None:
        raise ManifestError(f"{directory} has no {MANIFEST_NAME}: see trainkeep.record_dataset().")
    sizes = _sizes(directory)
    problems = []
    for record in manifest.files:
        size = sizes.pop(record.path, None)
        if size is None:
            problems.append(f"{record.path} is missing")
        elif size != record.size:
            problems.append(f"{record.path} has {size} bytes, not {record.size}")
        elif digests and not _matches(directory, record):
            problems.append(f"{record.path} does not match its digest")
    return problems + [f"{path} is not in the manifest" for path in sizes]


def _matches(directory: str | os.PathLike[str], record: FileRecord) -> bool:
    return hash_files(directory, [record.path], algorithm=record.algorithm) == [record]


def _sizes(directory: str | os.PathLike[str]) -> dict[str, int]:
    files = open_location(directory).files()
    return {info.path: info.size for info in files if info.path != MANIFEST_NAME}
