"""Where a session's own checkpoints lie in their directory."""

import os
from pathlib import Path, PurePosixPath

from trainkeep.api.run_context import PRIVATE_DIRECTORY, RunContext
from trainkeep.manifest import MANIFEST_NAME
from trainkeep.storage import NotFound, is_s3, open_location

_WHOLE = f"step-*/{MANIFEST_NAME}"


def staging(directory: str, context: RunContext) -> Path:
    """On the checkpoints' own file system, or the final rename would not be atomic."""
    return Path(directory, PRIVATE_DIRECTORY, context.home.name, "staging")


def free_uri(directory: str, step: int, checkpoint: str) -> str:
    """After a rollback a step is saved twice, and the first is evidence: never overwrite it."""
    uri = f"{directory.rstrip('/')}/step-{step:08d}"
    taken = _files_at(uri) if is_s3(uri) else os.path.lexists(uri)
    return f"{uri}-{checkpoint[:8]}" if taken else uri


def any_checkpoint(directory: str) -> str | None:
    if is_s3(directory):
        found = [PurePosixPath(path) for path in _files_at(directory)]
    else:
        found = [
            PurePosixPath(each.relative_to(directory)) for each in Path(directory).glob(_WHOLE)
        ]
    names = (each.parent.name for each in found if len(each.parts) == 2 and each.match(_WHOLE))
    newest = max(names, default=None)
    return newest and f"{directory}/{newest}"


def _files_at(uri: str) -> list[str]:
    try:
        return [info.path for info in open_location(uri).files()]
    except NotFound:
        return []
