"""Recording that a run's files were moved: all of them once their digests match, or none.

Only the copies' locations change, so taint, lineage, pins, aliases and drills stay.
"""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils import timezone

from kb.models.run import Run
from registry.checkpoints import locations, removals
from registry.checkpoints.ownership import require_own_place
from registry.checkpoints.status import lock_checkpoint, set_copy_status
from registry.models.checkpoint import GONE, Checkpoint, Copy, Manifest, Status, Tier
from registry.models.policy import RunEvent
from registry.models.storage import Relocation
from registry.verification.criteria import had_mismatch
from registry.verification.limits import limiter_for, reading_threads
from registry.verification.queue import queue_verification, shared_copies
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import FileRecord, Mismatch, checkpoint_files, read_checked
from trainkeep.storage import (
    FileInfo,
    NotFound,
    StorageError,
    is_s3,
    normalize_uri,
    open_location,
)
from trainkeep.storage.uris import is_within
from trainkeep_site.core import jobs
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.models.job import Job
from trainkeep_site.core.text import counted

JOB = "relocate"
# A watcher that sees files vanish reports them as rotated, so the latest such copies are tried too.
_DELETED_TRIED = 1000


class Refused(TrainkeepError):
    """The files at the new place are not those that were registered."""


@dataclass
class Move:
    copy: Copy
    uri: str
    # {path: version} of the files at `uri`, if they matched their digests.
    versions: dict[str, str] = field(default_factory=dict)


def request_relocation(
    run: Run, old_prefix: str, new_prefix: str, *, actor: str, id: uuid.UUID | None = None
) -> tuple[Relocation, bool]:
    """Queue the check. Returns the relocation, and whether it is new."""
    old, new = _prefix(old_prefix, "old_prefix"), _prefix(new_prefix, "new_prefix")
    if old == new:
        raise ValidationError({"new_prefix": "It is the same as the old prefix."})
    digest = request_digest({"run": run.name, "old": old, "new": new})

    def create() -> Relocation:
        relocation = Relocation(
            id=id or uuid.uuid4(),
            request_digest=digest,
            run=run,
            old_prefix=old,
            new_prefix=new,
            created_by=actor,
        )
        if not (moves := list(_candidates(relocation))):
            message = f"No copy of {run.name} on shared storage lies under {old}."
            raise ValidationError({"old_prefix": message})
        for move in moves:
            _prefix(move.uri, "new_prefix", confined=True)
            require_own_place(move.uri)
        relocation.save(force_insert=True)
        jobs.enqueue(JOB, key=str(relocation.id))
        return relocation

    return create_once(Relocation, id, digest, create)


def progress_of(relocation: Relocation) -> float | None:
    """The share of the copies that has been checked, or None unless a worker is at it."""
    running = Job.objects.filter(kind=JOB, key=str(relocation.id), state=Job.State.RUNNING)
    return next((share or 0.0 for share in running.values_list("progress", flat=True)), None)


def _prefix(text: str, field: str, *, confined: bool = False) -> str:
    try:
        return locations.check_uri(text, node_local=not confined)
    except ValidationError as error:
        raise ValidationError({field: error.messages}) from error


def _candidates(relocation: Relocation) -> Iterator[Move]:
    old, new = relocation.old_prefix, relocation.new_prefix
    copies = shared_copies().filter(checkpoint__run=relocation.run_id).order_by("-created_at")
    copies = copies.select_related("checkpoint").defer("versions", "findings")
    deleted = copies.filter(status=Status.DELETED)[:_DELETED_TRIED]
    for copy in (*copies.exclude(status=Status.DELETED), *deleted):
        uri = normalize_uri(copy.uri)
        # In a move to a subdirectory, what already lies there stays.
        if is_within(uri, old) and not (is_within(new, old) and is_within(uri, new)):
            yield Move(copy, normalize_uri(f"{new}/{uri[len(old) :].lstrip('/')}"))


def check_files(relocation: Relocation, progress: Callable[[float], None]) -> list[Move]:
    """Read every copy at its new place, outside any transaction. Raises Refused.

    A copy that was already gone need not be there, and one that had changed need not match.
    """
    candidates, moves = list(_candidates(relocation)), []
    for index, move in enumerate(candidates):
        status, share = move.copy.status, index / len(candidates)
        which = f"Step {move.copy.checkpoint.step}"
        try:
            move.versions = _read(move, lambda _, share=share: progress(share))  # type: ignore[misc]
        except NotFound as error:
            if status in GONE:
                continue
            raise Refused(f"{which} is not at {move.uri}.") from error
        except Mismatch as error:
            if status == Status.DELETED:
                continue
            if not (status == Status.CORRUPT and had_mismatch(move.copy.findings)):
                raise Refused(f"{which} differs at {move.uri}: {error}.") from error
        except StorageError as error:
            raise Refused(f"{which} could not be read at {move.uri}: {error}") from error
        if move.versions or status != Status.DELETED:
            moves.append(move)
    if not moves:
        raise Refused(f"None of its checkpoints is under {relocation.new_prefix}.")
    return moves


def _read(move: Move, on_piece: Callable[[memoryview], None]) -> dict[str, str]:
    location = open_location(move.uri, settings.STORAGE_ROOTS, limiter_for(move.uri))
    if not (found := location.files()):
        raise NotFound(move.uri)
    listed = Manifest.objects.values_list("files", flat=True).get(pk=move.copy.checkpoint_id)
    if not listed:
        _compare_sizes(move.copy, found)

    def check(file: dict[str, object]) -> FileInfo:
        record = FileRecord.from_dict(file)
        return read_checked(location, record, on_piece, alone=len(listed) == 1)

    with ThreadPoolExecutor(reading_threads() or location.default_threads) as pool:
        return {info.path: info.version for info in pool.map(check, listed)}


def _compare_sizes(copy: Copy, found: list[FileInfo]) -> None:
    """With no digests, only the old files can show that the new ones are incomplete."""
    try:
        old = open_location(copy.uri, settings.STORAGE_ROOTS)
        expected = checkpoint_files(old)
    except StorageError:  # They were moved, or their storage has been retired.
        return
    # A checkpoint that is one file may have been given another name.
    sizes = {old.name if old.is_file else each.path: each.size for each in found}
    for each in expected:
        if sizes.get(each.path) != each.size:
            raise Mismatch(f"{each.path} is missing, or has another size than at the old place")


def record_moves(relocation: Relocation, moves: list[Move]) -> None:
    """Store the new locations, in the caller's transaction."""
    lock_history()
    # Success tells the user that the old files can go, so no live copy may be left behind.
    checked = {move.copy.id for move in moves}
    for late in _candidates(relocation):
        if late.copy.id not in checked and late.copy.status not in GONE:
            reason = (
                f"Step {late.copy.checkpoint.step} appeared at {late.copy.uri} during the check. "
                "Move it too, and try again."
            )
            record_refusal(relocation, reason)
            return
    moved = [move for move in moves if _record(move)]
    unchecked = sum(not move.versions for move in moved)
    relocation.moved = len(moved)
    summary = (
        f"Recorded the move of {counted(len(moved), 'checkpoint')} from {relocation.old_prefix} "
        f"to {relocation.new_prefix}."
    )
    if unchecked:
        summary += f" {unchecked:,} had no digests yet or were corrupt, and will be verified there."
    if lost := sum(each.copy.status == Status.MISSING for each in _candidates(relocation)):
        summary += f" {lost:,} that were missing are not there either."
    _finish(relocation, Relocation.State.DONE, summary)


def record_refusal(relocation: Relocation, reason: str) -> None:
    _finish(relocation, Relocation.State.FAILED, f"{reason} Nothing was changed.")


def _finish(relocation: Relocation, status: str, summary: str) -> None:
    relocation.status, relocation.summary, relocation.finished_at = status, summary, timezone.now()
    relocation.save()
    kind = "relocated" if status == Relocation.State.DONE else "not_relocated"
    RunEvent.objects.create(
        run=relocation.run, actor=relocation.created_by, kind=kind, text=summary
    )


def _record(move: Move) -> bool:
    checkpoint = lock_checkpoint(move.copy.checkpoint)
    copy = checkpoint.copies.get(id=move.copy.id)
    if copy.uri != move.copy.uri or removals.is_waiting(copy):
        return False
    # A verification that is reading the old place would report the copy as missing.
    jobs.cancel("verify", str(copy.id))
    copy.parts.all().delete()
    if normalize_uri(checkpoint.uri) == normalize_uri(copy.uri):
        tier = Tier.REMOTE if is_s3(move.uri) else checkpoint.tier
        Checkpoint.objects.filter(id=checkpoint.id).update(uri=move.uri, tier=tier)

    place = locations.place_of(move.uri)
    if known := checkpoint.copies.filter(place=place).exclude(status=Status.DELETED).first():
        _settle(known, move)
        set_copy_status(copy, Status.DELETED, f"Moved to {move.uri}.")
        return True
    copy.uri, copy.place = move.uri, place
    copy.tier = Tier.REMOTE if is_s3(move.uri) else copy.tier
    copy.save(update_fields=["uri", "place", "tier"])
    _settle(copy, move)
    return True


def _settle(copy: Copy, move: Move) -> None:
    """The same bytes keep their verdict. Where there was none, a worker reaches one."""
    checkpoint, was_verified = copy.checkpoint, copy.status == Status.VERIFIED
    Copy.objects.filter(id=copy.id).update(versions=move.versions, is_traced=False)
    # `format` is set by the first reading that finds the registered bytes.
    if move.versions and checkpoint.format and not checkpoint.bad_contents:
        findings = copy.findings if was_verified else []
        set_copy_status(copy, Status.VERIFIED, "", findings, revive=True)
        if was_verified:
            return
    elif copy.status != Status.CORRUPT:
        set_copy_status(copy, Status.PENDING, "", [], revive=True)
    queue_verification(copy)
