"""Recovers checkpoints that were completed, but whose registration was not yet spooled."""

import logging
from collections import defaultdict
from pathlib import Path
from typing import Any

from trainkeep.api.client import route
from trainkeep.api.disk import read_record, write_record
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing.loading import report_copy
from trainkeep.checkpointing.resume_point import FAST_COPY
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import FileRecord, read_manifest
from trainkeep.storage import NotFound, is_s3

logger = logging.getLogger("trainkeep")


def note_pending_save(
    context: RunContext,
    registration: dict[str, Any],
    saved_at: float,
    *,
    copy: dict[str, Any] | None = None,
    is_registered: bool = False,
) -> dict[str, Any]:
    """With `copy`, it is the durable copy of a checkpoint in the fast tier that is completed."""
    pending = {"body": registration, "saved_at": saved_at, "clock": context.reporter.clock_note()}
    if copy:
        pending |= {"copy": copy, "is_registered": is_registered}
    try:
        write_record(_path(context, (copy or registration)["id"]), pending)
    except OSError as error:
        logger.warning("Cannot write in %s: %s", context.home, error)
    return pending


def drop_pending_save(context: RunContext, checkpoint: str) -> None:
    _path(context, checkpoint).unlink(missing_ok=True)


def register(context: RunContext, pending: dict[str, Any]) -> None:
    registration, copy = pending["body"], pending.get("copy")
    checkpoint, reporter = registration["id"], context.reporter
    if not pending.get("is_registered"):
        reporter.send("POST", "checkpoints/", clock=pending.get("clock") or {}, **registration)
    if copy:
        reporter.send("POST", route("checkpoints", checkpoint, "copies"), **copy)
    if not pending.get("is_registered"):
        # A checkpoint's first copy has its id.
        report_shards(context, checkpoint, checkpoint, registration.get("files", []))
    where = (copy or registration)["uri"]
    context.offline_index.saved({**registration, "uri": where}, pending["saved_at"])
    drop_pending_save(context, (copy or registration)["id"])


def report_shards(
    context: RunContext, checkpoint: str, copy: str, files: list[dict[str, Any]]
) -> None:
    """Report what each host found on its own disk.

    Workers cannot read node-local copies, so these reports serve as the verification.
    """
    by_host = defaultdict(list)
    for each in files:
        if "host" in each:
            by_host[each["host"]].append(FileRecord.from_dict(each))
    for host, found in by_host.items():
        report_copy(context.reporter, checkpoint, copy, host, found)


def recover(context: RunContext, *, is_new_start: bool = False) -> None:
    """Register checkpoints that a killed trainer completed but had no time to report.

    Only a new start discards the notes of incomplete saves: any other process cannot tell them from
    a save that is still in progress.
    """
    for path in sorted((context.home / "intents").glob("[!.]*.json")):
        try:
            pending = read_record(path)
            if pending and _is_complete(pending):
                register(context, pending)
            elif is_new_start:
                path.unlink(missing_ok=True)
        except TrainkeepError as error:
            logger.warning("Cannot recover the registration in %s: %s", path, error)


def _is_complete(pending: dict[str, Any]) -> bool:
    place = pending.get("copy") or pending["body"]
    if place["uri"] == place.get("metadata", {}).get(FAST_COPY):
        return True  # It was whole before it was noted, and this may be another node.
    if not is_s3(place["uri"]):
        return Path(place["uri"]).exists()
    try:
        return read_manifest(place["uri"]) is not None
    except NotFound:
        return False


def _path(context: RunContext, checkpoint: str) -> Path:
    return context.home / "intents" / f"{checkpoint}.json"
