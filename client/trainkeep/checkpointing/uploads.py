"""A job's uploads to S3: how long they are tried, and what becomes of those that were cut off."""

import logging
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainkeep.api.disk import read_record, write_record
from trainkeep.api.run_context import RunContext
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import MANIFEST_NAME
from trainkeep.storage import NotFound, Unreachable, normalize_uri, open_location
from trainkeep.times import parse_duration

logger = logging.getLogger("trainkeep")

# A file in a folder that a session names.
OWN_FILE = re.compile(r"step-\d{8,}(-[0-9a-f]{8})?/[^/]+")


def patience() -> float:
    """For how many seconds a job tries each request to a store that is throttled or away."""
    return parse_duration(os.environ.get("TRAINKEEP_S3_PATIENCE") or "10m")


def upload(file: Path, uri: str, path: str) -> None:
    from trainkeep.storage.s3 import S3Location

    again_if_aborted(lambda: S3Location(uri, patience=patience()).upload(file, path))


def again_if_aborted(send: Callable[[], None]) -> None:
    """A start in the same directory may have taken this upload for one that was cut off."""
    try:
        send()
    except Unreachable as error:
        if "NoSuchUpload" not in str(error):
            raise
        send()


class KeptFiles:
    """The staged files of the last save that could not be uploaded. More would fill the disk."""

    def __init__(self) -> None:
        self._folder: Path | None = None

    def keep(self, folder: Path) -> None:
        if folder.exists():
            self.release()
            self._folder = folder
            logger.error("This rank's files stay in %s, until the next save has ended.", folder)

    def release(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None


def note_upload(context: RunContext, checkpoint: str, uri: str, step: int) -> None:
    with suppress(OSError):
        write_record(_folder(context) / f"{checkpoint}.json", {"uri": uri, "step": step})


def drop_note(context: RunContext, checkpoint: str) -> None:
    with suppress(OSError):
        (_folder(context) / f"{checkpoint}.json").unlink()


def unfinished(context: RunContext) -> dict[Path, tuple[str, int]]:
    """The URI and the step of each upload that was begun and not seen to end, by its note."""
    found = {}
    for path in _folder(context).glob("[!.]*.json"):
        with suppress(OSError, TrainkeepError):
            if note := read_record(path):
                found[path] = note["uri"], note["step"]
    return found


def clean_up(context: RunContext, directory: str, notes: dict[Path, tuple[str, int]]) -> None:
    """Abort the multipart uploads of earlier attempts, and remove their half checkpoints."""
    from trainkeep.storage.s3 import S3Location

    try:
        S3Location(directory).abort_uploads(lambda path, _: bool(OWN_FILE.fullmatch(path)))
        for note, (uri, step) in notes.items():
            if uri.rpartition("/")[0] == directory:
                if not (_is_whole(uri) or _is_registered(context, uri, step)):
                    S3Location(uri).discard()
                note.unlink(missing_ok=True)
    except (TrainkeepError, OSError) as error:
        logger.warning("Could not clean up uploads that were cut off: %s", error)


def _is_whole(uri: str) -> bool:
    with suppress(NotFound):
        return bool(open_location(uri).stat(MANIFEST_NAME))
    return False


def _is_registered(context: RunContext, uri: str, step: int) -> bool:
    """Only the manifest may have been lacking, and somebody may have scanned the rest."""
    if context.client is None:
        return False
    known = context.client.results("checkpoints/", run=context.run, step=step)
    return any(normalize_uri(each["uri"]) == uri for each in known)


def _folder(context: RunContext) -> Path:
    return context.home / "uploads"
