"""Fetching the checkpoint that an alias names, with every file checked against its digest."""

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from trainkeep.api.aliases import AliasUndecided, AliasUnsafe, Resolved, resolve
from trainkeep.api.client import Client, route
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import (
    MANIFEST_NAME,
    FileRecord,
    ManifestError,
    Mismatch,
    read_checked,
    read_manifest,
    write_manifest,
)
from trainkeep.storage import Location, NotFound, StorageError, open_location

BASES = ".bases"
_PATIENCE_SECONDS = 60
_STAGING = ".trainkeep-pull-"


class PullFailed(TrainkeepError):
    """The directory cannot take the checkpoint."""


def pull(
    reference: str, directory: str | os.PathLike[str], client: Client | None = None
) -> Resolved:
    """Fetch `RUN@ALIAS` into a new or empty directory, and return what it resolved to.

    No file appears there until all have matched their digests. A directory that already holds this
    checkpoint is left as it is. The bases of a differential checkpoint go in `.bases/step-N`.
    """
    client = client or Client()
    found, target = resolve(reference, client), Path(directory).absolute()
    parts = {Path(): found} | {Path(BASES, f"step-{base.step}"): base for base in found.bases}
    try:
        if not _is_free(target):
            if all(_holds(target / place, part) for place, part in parts.items()):
                return found
            raise PullFailed(f"{target} holds other files. Give a new or empty directory.")
        # An existing directory may be a mount point, whose parent is on another file system.
        staging = (target if target.exists() else target.parent) / f"{_STAGING}{uuid.uuid4().hex}"
        try:
            for place, part in parts.items():
                _fetch(part, staging / place, client)
            _publish(staging, target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise PullFailed(f"Cannot write to {target}: {error.strerror or error}.") from error
    return found


def _is_free(target: Path) -> bool:
    return not target.exists() or all(each.name.startswith(_STAGING) for each in target.iterdir())


def _holds(directory: Path, checkpoint: Resolved) -> bool:
    location, wanted = open_location(directory), {file.path for file in checkpoint.files}
    try:
        present = {info.path for info in location.files() if not info.path.startswith(BASES)}
        if present - wanted - {MANIFEST_NAME}:
            return False
        for record in checkpoint.files:
            read_checked(location, record)
    except (Mismatch, StorageError):
        return False
    return True


def _publish(staging: Path, target: Path) -> None:
    if staging.parent == target:
        for entry in list(staging.iterdir()):
            entry.rename(target / entry.name)
    else:
        staging.rename(target)


def _fetch(checkpoint: Resolved, directory: Path, client: Client) -> None:
    """Try each sound copy in turn."""
    if not checkpoint.files:
        raise AliasUndecided(f"The digests of step {checkpoint.step} are not on record.")
    problems: list[str] = []
    is_damaged = is_fetched = False
    for uri in checkpoint.copies:
        try:
            _copy(open_location(uri, patience=_PATIENCE_SECONDS), checkpoint.files, directory)
        except (Mismatch, StorageError) as error:
            is_damaged = is_damaged or isinstance(error, Mismatch)
            problems.append(f"{uri}: {error}")
            shutil.rmtree(directory, ignore_errors=True)
        else:
            is_fetched = True
            break
    if is_damaged:
        # So that the registry learns of it. A viewer's token may not ask.
        with suppress(TrainkeepError):
            client.post(route("checkpoints", checkpoint.id, "verify"))
    if is_fetched:
        return
    if is_damaged:
        raise AliasUnsafe(f"Step {checkpoint.step} is damaged. {'; '.join(problems)}.")
    raise AliasUndecided(f"Step {checkpoint.step} cannot be read here. {'; '.join(problems)}.")


def _copy(source: Location, files: list[FileRecord], directory: Path) -> None:
    # Nothing at all may only mean that this machine does not mount the storage.
    if not source.files():
        raise NotFound("nothing is there")

    def copy(record: FileRecord) -> None:
        path = directory / record.path
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            read_checked(source, record, file.write, alone=len(files) == 1)
            file.flush()
            os.fsync(file.fileno())

    with ThreadPoolExecutor(source.default_threads) as pool:
        list(pool.map(copy, files))
    with suppress(ManifestError):
        if (written := read_manifest(source)) and set(written.files) == set(files):
            write_manifest(directory, files, written.metadata)
