"""Where a session's own checkpoints lie in their directory."""

import os
from pathlib import Path, PurePosixPath

from trainkeep.api.run_context import PRIVATE_DIRECTORY, RunContext
from trainkeep.checkpointing import uploads
from trainkeep.manifest import MANIFEST_NAME
from trainkeep.storage import NotFound, Unreachable, is_s3, open_location

_WHOLE = f"step-*/{MANIFEST_NAME}"
# How long S3 may hold up a save, and the start of a new run, where the endpoint may be mistyped.
_LOOK_SECONDS, _START_SECONDS = 0.2, 60.0


def staging(directory: str, context: RunContext) -> Path:
    """On the checkpoints' own file system, or the final rename would not be atomic."""
    return Path(directory, PRIVATE_DIRECTORY, context.home.name, "staging")


def free_uri(context: RunContext, directory: str, step: int, checkpoint: str) -> str:
    """After a rollback a step is saved twice, and the first is evidence: never overwrite it."""
    uri = f"{directory.rstrip('/')}/step-{step:08d}"
    taken = _is_taken_on_s3(context, uri) if is_s3(uri) else os.path.lexists(uri)
    return f"{uri}-{checkpoint[:8]}" if taken else uri


def any_checkpoint(directory: str) -> str | None:
    if is_s3(directory):
        found = [
            PurePosixPath(path)
            for path in _files_at(directory, min(uploads.patience(), _START_SECONDS))
        ]
    else:
        found = [
            PurePosixPath(each.relative_to(directory)) for each in Path(directory).glob(_WHOLE)
        ]
    names = (each.parent.name for each in found if len(each.parts) == 2 and each.match(_WHOLE))
    newest = max(names, default=None)
    return newest and f"{directory}/{newest}"


def _is_taken_on_s3(context: RunContext, uri: str) -> bool:
    # What an unfinished upload left there is about to be removed.
    if any(uri == each for each, _ in uploads.unfinished(context).values()):
        return True
    try:
        # The job waits for this answer, and the longer name is safe without it.
        return bool(_files_at(uri, _LOOK_SECONDS))
    except Unreachable:
        return True


def _files_at(uri: str, patience: float) -> list[str]:
    try:
        return [info.path for info in open_location(uri, patience=patience).files()]
    except NotFound:
        return []
