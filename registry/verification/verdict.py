"""What a verification report means for a copy and its checkpoint."""

from django.db import transaction

from kb.locks import lock_history
from registry import copies, lineage
from registry.contents import contents_of
from registry.models.checkpoint import Checkpoint, Copy, DrillState, Manifest, Status
from registry.status import lock_checkpoint, set_copy_status
from registry.verification.criteria import (
    MISMATCH_CODES,
    Criteria,
    accepted_keys,
    comparable,
    expected_files,
)
from registry.verification.queue import queue_verification
from trainkeep.verify import Finding, Report, changed_tensors, compare_profiles

MAX_FINDINGS = 200
_SEVERITY = {"error": 0, "warning": 1, "info": 2}


def record_report(copy: Copy, report: Report, criteria: Criteria, *, scrub: bool = False) -> None:
    """Store the outcome. Needs the shared history lock."""
    checkpoint = copy.checkpoint = lock_checkpoint(copy.checkpoint)
    copy.refresh_from_db(fields=["status"])
    findings = _stored(report.findings)
    if copy.status == Status.DELETED:
        return
    if report.gone:
        set_copy_status(copy, Status.MISSING, "None of its files is there.", findings)
    elif report.status == "unreachable":
        # An outage takes back neither a verdict of damage nor, in a mere scrub, a good one.
        stands = copy.status == Status.CORRUPT or (scrub and copy.status == Status.VERIFIED)
        problem = "Could not check it: " + str(findings[0]["message"])
        if stands:
            set_copy_status(copy, copy.status, problem)
        else:
            set_copy_status(copy, Status.UNREACHABLE, problem, findings)
    elif criteria.expected is None and expected_files(checkpoint):
        # Another copy gave the digests while this one was read, and it has to match them.
        queue_verification(copy)
    elif _overwritten(copy, report, criteria):
        set_copy_status(copy, Status.DELETED, "A later save overwrote it in place.")
    else:
        _record_reading(copy, checkpoint, report, criteria)


@transaction.atomic
def mark_unchecked(copy: Copy, error: str) -> None:
    """The check itself kept crashing, which says nothing about the bytes."""
    lock_history(shared=True)
    # Or the next check would judge these readings, however old, and read nothing.
    copy.parts.all().delete()
    status = Status.UNREACHABLE if copy.status == Status.PENDING else copy.status
    set_copy_status(copy, status, f"The check failed: {error}", copy.findings)


def _record_reading(copy: Copy, checkpoint: Checkpoint, report: Report, criteria: Criteria) -> None:
    sound = report.status == "verified"
    faithful = not any(finding.code in MISMATCH_CODES for finding in report.findings)
    if faithful or copy.checked_at is None:
        copy.versions = {file.path: file.version for file in report.files}
        copy.save(update_fields=["versions"])
    if faithful:
        # Without the writer's digests, the damage may be this copy's alone.
        checkpoint.bad_contents = not sound and criteria.expected is not None
        checkpoint.format = report.format
        checkpoint.size_bytes = sum(file.size for file in report.files)
        checkpoint.file_count = len(report.files)
        checkpoint.save(update_fields=["bad_contents", "format", "size_bytes", "file_count"])

    manifest = Manifest.objects.filter(checkpoint=checkpoint)
    if sound:
        manifest.update(profile=report.profile)
        checkpoint.has_optimizer = report.profile["has_optimizer"] if report.tensor_count else None
        checkpoint.save(update_fields=["has_optimizer"])
    set_copy_status(copy, report.status, "", _stored(report.findings))
    if sound and criteria.expected is None:
        files = [
            {"path": file.path, "size": file.size, "digest": file.digest}
            for file in sorted(report.files, key=lambda file: file.path)
        ]
        manifest.update(files=files)
        checkpoint.contents = contents_of(files)
        checkpoint.save(update_fields=["contents"])
        copies.retire_overwritten(copy, files, copies.at_same_place(copy))
    if sound and report.profile and not checkpoint.base_id:
        _compare_successors(checkpoint, report.profile)


def _overwritten(copy: Copy, report: Report, criteria: Criteria) -> bool:
    """Whether a later save took the files' place, as opposed to something damaging them."""
    expected = {file.path: file.digest for file in criteria.expected or ()}
    differing = [file for file in report.files if expected.get(file.path) != file.digest]
    if not expected or not differing:
        return False
    later_step = report.step is not None and report.step > copy.checkpoint.step
    if copy.versions:
        rewritten = all(file.version != copy.versions.get(file.path) for file in differing)
    else:
        registered = copy.created_at.timestamp()
        rewritten = later_step or all(file.modified_at > registered for file in differing)
    if not rewritten or later_step:
        return rewritten

    against_others = set()
    if report.profile and criteria.baseline:
        against_others = {each.code for each in compare_profiles(report.profile, criteria.baseline)}
    explained = {"size_mismatch", "digest_mismatch", "step_mismatch", *against_others}
    if any(each.severity == "error" and each.code not in explained for each in report.findings):
        return False
    earlier = copy.checkpoint.manifest.profile
    if not (earlier and report.profile):
        return True
    # A save changes many tensors. A stray write, which also moves the mtime, changes one.
    changed, total = changed_tensors(report.profile, earlier)
    return total == 0 or changed > 1 or changed == total


def _compare_successors(checkpoint: Checkpoint, profile: dict[str, object]) -> None:
    """The newest is verified first, so a successor may have had nothing to be compared with."""
    if checkpoint.tainted or checkpoint.drill == DrillState.FAILED:
        return
    later = checkpoint.attempt.checkpoints.filter(saved_at__gt=checkpoint.saved_at)
    branches = [later] + [
        lineage.Segment(child).checkpoints()
        for child in checkpoint.children.filter(weights_only=False)
    ]
    for rows in branches:
        rows = comparable(rows, checkpoint).filter(step__gt=checkpoint.step, bad_contents=False)
        # A condemned successor hands the comparison on to the next one.
        for successor in rows.order_by("saved_at", "step")[:20]:
            if not _condemned_by(profile, checkpoint, successor):
                break


def _condemned_by(profile: dict[str, object], ancestor: Checkpoint, successor: Checkpoint) -> bool:
    manifest = Manifest.objects.get(checkpoint=successor)
    findings = compare_profiles(
        manifest.profile,
        profile,
        same_layout=successor.attempt == ancestor.attempt,
        accepted=accepted_keys(successor.run),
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
