"""Copies one checkpoint on, in turns that a kill may end at any moment.

The folder is no copy until every file is in it. It is then recorded as pending, and counts only
when a verification has read it back from the store.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from registry.checkpoints import copies, pins
from registry.models.checkpoint import Checkpoint, Copy, Tier
from registry.models.policy import RunEvent, RunPolicy
from registry.replication.choosing import folder_for, next_due, source_of
from registry.verification.criteria import expected_files
from registry.verification.limits import limiter_for
from registry.verification.queue import URGENT_PRIORITY, queue_verification
from trainkeep.checkpointing.copying import WrongDigest, copy_file
from trainkeep.manifest import MANIFEST_NAME, FileRecord, hash_files
from trainkeep.storage import Changed, Location, NotFound, RateLimiter, open_location, root_of
from trainkeep_site.core import jobs
from trainkeep_site.core.locks import lock_history

KIND = "copy_on"
# After every verification of a new checkpoint, and before scrubs.
_PRIORITY = -(2**55)
# A turn ends with the first file that ends after this long, so that verifications get the slot.
_TURN_SECONDS = 60.0
_PATIENCE_SECONDS = 30.0
_REMINDER = timedelta(hours=1)


@dataclass(frozen=True)
class Turn:
    """Without a checkpoint, the folder holds a copy that is no longer wanted, and is emptied."""

    policy: RunPolicy
    folder: str
    checkpoint: Checkpoint | None = None
    source: Copy | None = None


def queue_copying(run_id: int) -> None:
    jobs.enqueue(KIND, key=str(run_id), priority=_PRIORITY)


@transaction.atomic
def begin_turn(run_id: int) -> Turn | None:
    """Go on with the unfinished copy, else begin the next. Retention spares it meanwhile."""
    lock_history()
    policy = RunPolicy.objects.select_related("run").filter(run=run_id).first()
    if policy is None:
        return None
    if folder := policy.unfinished_copy:
        held = Checkpoint.objects.filter(Checkpoint.SAFE, holds__key=_hold_key(policy)).first()
        source = held and source_of(held)
        if held and source and folder == folder_for(policy, held):
            return Turn(policy, folder, held, source)
        pins.release(_hold_key(policy))
        return Turn(policy, folder)
    if (checkpoint := next_due(policy)) is None:
        return None
    folder = folder_for(policy, checkpoint)
    RunPolicy.objects.filter(run=run_id).update(unfinished_copy=folder)
    pins.hold(checkpoint, key=_hold_key(policy), reason="it is being copied to S3")
    return Turn(policy, folder, checkpoint, source_of(checkpoint))


def take_turn(turn: Turn, progress: Callable[[float], None]) -> str | None:
    """Returns the URI of the copy once it is whole. Raises the errors of `trainkeep.storage`."""
    from trainkeep.storage.s3 import S3Location

    root_of(turn.folder, settings.STORAGE_ROOTS)
    target = S3Location(turn.folder, patience=_PATIENCE_SECONDS)
    if turn.checkpoint is None or turn.source is None:
        # Somebody may have registered what lies there, by a scan.
        if not Copy.objects.filter(uri__startswith=f"{turn.folder}/").exists():
            target.discard()
        return None
    target.abort_uploads()  # Those of a turn that was killed.
    source = open_location(turn.source.uri, settings.STORAGE_ROOTS, limiter_for(turn.source.uri))
    try:
        return _copy_files(turn, source, target, progress)
    except (WrongDigest, NotFound, Changed):
        queue_verification(turn.source, priority=URGENT_PRIORITY)
        raise


def end_turn(turn: Turn, uri: str | None) -> None:
    """Record a whole copy, and queue the next turn. Call it in the lease's transaction."""
    lock_history()
    if turn.checkpoint and uri:
        copies.add_copy(turn.checkpoint, uri=uri, tier=Tier.REMOTE)
        text = f"Copied {turn.checkpoint} to {uri}. It counts once it is verified there."
        pins.record(turn.checkpoint, "copied", text, actor="worker")
    if uri or turn.checkpoint is None:
        RunPolicy.objects.filter(run=turn.policy.run_id).update(unfinished_copy="")
        pins.release(_hold_key(turn.policy))
    queue_copying(turn.policy.run_id)


def record_failure(run_id: int, error: str) -> None:
    """It is tried again and again, so the run's record says so only once an hour."""
    recent = RunEvent.objects.filter(run=run_id, at__gte=timezone.now() - _REMINDER)
    if not recent.filter(kind="copy_failed").exists():
        text = f"Could not copy a checkpoint on, and will try again: {error}"
        RunEvent.objects.create(run_id=run_id, kind="copy_failed", text=text, actor="worker")


def _copy_files(
    turn: Turn, source: Location, target: Location, progress: Callable[[float], None]
) -> str | None:
    assert turn.checkpoint
    records = _files_of(turn.checkpoint, source)
    # Frameworks read the step from the name of the directory or the file, so it is kept.
    uri = f"{turn.folder}/{source.name}"
    directory, prefix = (turn.folder, "") if source.is_file else (uri, f"{source.name}/")
    present: dict[str, int] = {}
    with suppress(NotFound):
        present = {info.path: info.size for info in target.files()}
    # An object appears whole or not at all, and only if its digest was right.
    left = [each for each in records if present.get(prefix + each.path) != each.size]
    total = max(sum(each.size for each in records), 1)
    done = total - sum(each.size for each in left)
    rate, began = turn.policy.copy_bytes_per_second, time.monotonic()
    limiter = RateLimiter(rate) if rate else None

    def pace(size: int) -> None:
        nonlocal done
        done += size
        progress(min(done / total, 1))
        if limiter:
            limiter.acquire(size)

    for record in left:
        copy_file(source, record, directory, patience=_PATIENCE_SECONDS, progress=pace)
        if record != left[-1] and time.monotonic() - began > _TURN_SECONDS:
            return None
    return uri


def _files_of(checkpoint: Checkpoint, source: Location) -> list[FileRecord]:
    """Its registered files, and last the writer's manifest, which marks a directory as whole."""
    records = expected_files(checkpoint) or []
    if source.is_file:
        return [FileRecord(source.name, each.size, each.digest) for each in records]
    if all(each.path != MANIFEST_NAME for each in records):
        with suppress(NotFound):
            source.stat(MANIFEST_NAME)  # Which also confines it to the roots.
            records += hash_files(source.uri, [MANIFEST_NAME])
    return records


def _hold_key(policy: RunPolicy) -> str:
    return f"{KIND}:{policy.run_id}"
