"""Closes the gap between a checkpoint's becoming whole and its registration's being spooled."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

from trainkeep.api.disk import read_record, write_record
from trainkeep.api.run_context import Link
from trainkeep.checkpointing.loading import report_copy
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import FileRecord, read_manifest
from trainkeep.storage import is_s3

logger = logging.getLogger("trainkeep")


def note_intent(link: Link, registration: dict[str, Any], saved_at: float) -> dict[str, Any]:
    intent = {"body": registration, "saved_at": saved_at, "clock": link.reporter.clock_note()}
    try:
        write_record(_path(link, registration["id"]), intent)
    except OSError as error:
        logger.warning("Cannot write in %s: %s", link.home, error)
    return intent


def drop_intent(link: Link, checkpoint: str) -> None:
    _path(link, checkpoint).unlink(missing_ok=True)


def register(link: Link, intent: dict[str, Any]) -> None:
    registration = intent["body"]
    link.reporter.send("POST", "checkpoints/", clock=intent.get("clock") or {}, **registration)
    # A checkpoint's first copy has its id.
    report_shards(link, registration["id"], registration["id"], registration.get("files", []))
    link.journal.saved(registration, intent["saved_at"])
    drop_intent(link, registration["id"])


def report_shards(link: Link, checkpoint: str, copy: str, files: list[dict[str, Any]]) -> None:
    """No worker can read a node's own disk, so what each host found there is the verification."""
    by_host = defaultdict(list)
    for each in files:
        if "host" in each:
            by_host[each["host"]].append(FileRecord.from_dict(each))
    for host, found in by_host.items():
        report_copy(link.reporter, checkpoint, copy, host, found)


def recover(link: Link, *, is_new_start: bool = False) -> None:
    """Register what a killed trainer completed and had no time to report.

    Only a new start forgets the rest: to a bystander, a save under way looks the same.
    """
    for path in sorted((link.home / "intents").glob("[!.]*.json")):
        try:
            intent = read_record(path)
            if intent and _exists(intent["body"]["uri"]):
                register(link, intent)
            elif is_new_start:
                path.unlink(missing_ok=True)
        except TrainkeepError as error:
            logger.warning("Cannot recover the registration in %s: %s", path, error)


def _exists(uri: str) -> bool:
    return read_manifest(uri) is not None if is_s3(uri) else Path(uri).exists()


def _path(link: Link, checkpoint: str) -> Path:
    return link.home / "intents" / f"{checkpoint}.json"
