"""What a verification report means for a copy and its checkpoint."""

from django.db import transaction

from registry.checkpoints import copies
from registry.checkpoints.status import lock_checkpoint, set_copy_status
from registry.history import lineage, updates
from registry.models.checkpoint import GONE, Checkpoint, Copy, DrillState, Manifest, Status
from registry.verification import changes
from registry.verification.criteria import (
    Criteria,
    accepted_keys,
    comparable,
    expected_files,
    has_mismatch,
)
from registry.verification.identity import Identity, files_of
from registry.verification.queue import queue_verification
from trainkeep.verify import Finding, Report, compare_profiles
from trainkeep_site.core.locks import lock_history

MAX_FINDINGS = 200
_SEVERITY = {"error": 0, "warning": 1, "info": 2}


def record_report(
    copy: Copy, report: Report, criteria: Criteria, identity: Identity, *, scrub: bool = False
) -> None:
    """Store the outcome, in the caller's transaction."""
    # New contents can show it to be a copy of a tainted checkpoint.
    lock_history(shared=identity.contents in ("", copy.checkpoint.contents))
    was_deleted = copy.status == Status.DELETED
    checkpoint = copy.checkpoint = lock_checkpoint(copy.checkpoint)
    copy.refresh_from_db(fields=["status"])
    findings = _stored(report.findings)
    if copy.status == Status.DELETED:
        if was_deleted and changes.are_restored(copy, report, criteria, identity):
            _record_reading(copy, report, criteria, identity)
    elif report.gone and _was_replaced_by_a_copy(copy):
        set_copy_status(copy, Status.DELETED, "The trainer rotated it away.")
    elif report.gone:
        set_copy_status(copy, Status.MISSING, "None of its files is there.", findings)
    elif report.status == "unreachable":
        # Unreachable storage never clears a verdict of damage. In a scrub it does not clear a good
        # verdict either.
        stands = copy.status == Status.CORRUPT or (scrub and copy.status == Status.VERIFIED)
        problem = "Could not check it: " + str(findings[0]["message"])
        if stands:
            set_copy_status(copy, copy.status, problem)
        else:
            set_copy_status(copy, Status.UNREACHABLE, problem, findings)
    elif criteria.expected is None and expected_files(checkpoint):
        # Another copy gave the digests while this one was read, and it has to match them.
        queue_verification(copy)
    elif report.status == "corrupt" and criteria.accepted != accepted_keys(checkpoint.run_id):
        queue_verification(copy)  # A finding was accepted while the files were read.
    elif changes.are_overwritten(copy, report):
        set_copy_status(copy, Status.DELETED, "A later save overwrote it in place.")
    else:
        report.findings += changes.stray_writes(copy, report, criteria, identity)
        _record_reading(copy, report, criteria, identity)


@transaction.atomic
def mark_unchecked(copy: Copy, error: str) -> None:
    """The check itself kept crashing, which says nothing about the bytes."""
    lock_history(shared=True)
    # Or the next check would judge these readings, however old, and read nothing.
    copy.parts.all().delete()
    status = Status.UNREACHABLE if copy.status == Status.PENDING else copy.status
    set_copy_status(copy, status, f"The check failed: {error}", copy.findings)


def _was_replaced_by_a_copy(copy: Copy) -> bool:
    """A trainer's removal of a pinned checkpoint is a loss, unless another copy is left."""
    others = copy.checkpoint.copies.exclude(id=copy.id).exclude(status__in=GONE)
    return copy.detail == copies.SAID_TO_BE_GONE and others.exists()


def _record_reading(copy: Copy, report: Report, criteria: Criteria, identity: Identity) -> None:
    checkpoint, sound = copy.checkpoint, report.status == "verified"
    faithful = not has_mismatch(report)
    if faithful or copy.checked_at is None:
        copy.versions = {file.path: file.version for file in report.files}
        copy.is_traced = False
        copy.save(update_fields=["versions", "is_traced"])
    if faithful:
        # Without the writer's digests, the damage may be this copy's alone.
        checkpoint.bad_contents = not sound and criteria.expected is not None
        checkpoint.format = report.format
        checkpoint.size_bytes = sum(file.size for file in report.files)
        checkpoint.file_count = len(report.files)
        checkpoint.save(update_fields=["bad_contents", "format", "size_bytes", "file_count"])
    elif copy.checked_at is None:
        copies.recheck_overwritten(copy)

    manifest = Manifest.objects.filter(checkpoint=checkpoint)
    if sound and report.profile:
        manifest.update(profile=report.profile)
        checkpoint.has_optimizer = report.profile["has_optimizer"] if report.tensor_count else None
        checkpoint.save(update_fields=["has_optimizer"])
    if sound and identity.contents != checkpoint.contents:
        checkpoint.contents, checkpoint.contents_algorithm = identity.contents, identity.algorithm
        checkpoint.save(update_fields=["contents", "contents_algorithm"])
        updates.contents_known(checkpoint)
    set_copy_status(copy, report.status, "", _stored(report.findings), revive=True)
    if sound and criteria.expected is None:
        manifest.update(files=files_of(report))
        copies.retire_overwritten(copy, files_of(report), copies.at_same_place(copy))
    if sound and report.profile and not checkpoint.base_id:
        _compare_successors(checkpoint, report.profile)


def _compare_successors(checkpoint: Checkpoint, profile: dict[str, object]) -> None:
    """The newest is verified first, so a successor may have had nothing to be compared with."""
    if checkpoint.tainted or checkpoint.drill == DrillState.FAILED:
        return
    later = checkpoint.attempt.checkpoints.all()
    if checkpoint.attempt.implicit:
        later = later.filter(saved_at__gte=checkpoint.saved_at)
    branches = [later] + [
        lineage.Segment(child).checkpoints()
        for child in checkpoint.children.filter(weights_only=False)
    ]
    for rows in branches:
        rows = comparable(rows, checkpoint).filter(step__gt=checkpoint.step, bad_contents=False)
        # If a successor is corrupt, the comparison moves on to the next one.
        for successor in rows.order_by(*lineage.Segment(checkpoint.attempt).order)[:20]:
            if not _condemned_by(profile, checkpoint, successor):
                break


def _condemned_by(profile: dict[str, object], ancestor: Checkpoint, successor: Checkpoint) -> bool:
    manifest = Manifest.objects.get(checkpoint=successor)
    findings = compare_profiles(
        manifest.profile,
        profile,
        same_layout=successor.attempt == ancestor.attempt,
        accepted=accepted_keys(successor.run_id),
    )
    if not any(finding.severity == "error" for finding in findings):
        return False
    successor = lock_checkpoint(successor)
    successor.bad_contents = True
    successor.save(update_fields=["bad_contents"])
    for copy in successor.copies.filter(status=Status.VERIFIED):
        set_copy_status(
            copy, Status.CORRUPT, "", (_stored(findings) + copy.findings)[:MAX_FINDINGS]
        )
    return True


def _stored(findings: list[Finding]) -> list[dict[str, object]]:
    """The worst first, bounded, and as text that both databases accept."""
    worst = sorted(findings, key=lambda finding: _SEVERITY[finding.severity])
    kept = worst[: MAX_FINDINGS - 4]
    kept += [each for each in worst[len(kept) :] if each.code.startswith("resume_")][:4]
    return [{name: _text(value) for name, value in each.to_dict().items()} for each in kept]


def _text(value: str | None) -> str | None:
    return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()
