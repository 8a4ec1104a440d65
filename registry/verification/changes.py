"""What it means when the files at a known place change: damage, a later save, or a restore."""

from registry.checkpoints import copies, removals
from registry.checkpoints.contents import algorithm_of
from registry.models.checkpoint import Checkpoint, Copy, Manifest, Status
from registry.verification.criteria import MISMATCH_CODES, Criteria, has_mismatch
from registry.verification.identity import Identity, files_of
from trainkeep.verify import Finding, Report, changed_tensors
from trainkeep.verify.basis import BASIS
from trainkeep.verify.profiles import have_same_magnitudes
from trainkeep.verify.report import error

# A save changes many tensors. A stray write changes one, or two if it crosses their border.
_STRAY_TENSORS = 2


def are_overwritten(copy: Copy, report: Report) -> bool:
    """Changed bytes are damage, unless they hold a later step or a later save was registered."""
    if not has_mismatch(report):
        return False
    return _hold_later_step(copy, report) or any(
        _is_later_save(other, copy, report) for other in copies.at_same_place(copy)
    )


def are_restored(copy: Copy, report: Report, criteria: Criteria, identity: Identity) -> bool:
    """Whether the files of a deleted copy are back, byte for byte, and not about to be removed."""
    if removals.is_waiting(copy) or report.status == "unreachable":
        return False
    if criteria.expected:
        return not has_mismatch(report)
    return bool(identity.contents) and identity.contents == copy.checkpoint.contents


def stray_writes(
    copy: Copy, report: Report, criteria: Criteria, identity: Identity
) -> list[Finding]:
    """Detect damage to a step that is already registered at this location.

    A scan sees a damaged file as new because its time changed, and that must not make it a new,
    sound save.
    """
    checkpoint = copy.checkpoint
    if criteria.expected or not report.profile:
        return []
    for other in copies.at_same_place(copy):
        known = other.checkpoint
        if (known.run_id, known.step) != (checkpoint.run_id, checkpoint.step):
            continue
        if earlier := Manifest.objects.get(checkpoint=known).profile:
            changed, total = changed_tensors(report.profile, earlier)
            # Frozen tensors are the same in every save.
            trained = criteria.baseline and changed_tensors(earlier, criteria.baseline)[0]
            is_partial = 2 * changed < (trained or total) or (
                changed <= _STRAY_TENSORS and have_same_magnitudes(report.profile, earlier)
            )
            if is_partial and (changed or _has_other_tensor_bytes(known, report, identity)):
                message = (
                    f"Step {known.step} was already registered here, and part of it has changed "
                    f"since: {changed or 1} of its {total} tensors. That looks like damage, not "
                    "like a new save."
                )
                finding = error("changed_in_place", None, message)
                return [] if finding.key in criteria.accepted else [finding]
    return []


def _hold_later_step(copy: Copy, report: Report) -> bool:
    if report.step is None or report.step <= copy.checkpoint.step:
        return False
    codes = {finding.code for finding in report.findings if finding.severity == "error"}
    if any(BASIS.get(code) == "proof" for code in codes - MISMATCH_CODES):
        return False
    # A flipped bit can raise a step counter, but then the tensors are still the same.
    earlier = copy.checkpoint.manifest.profile
    if not (earlier and report.profile):
        return True
    changed, total = changed_tensors(report.profile, earlier)
    return changed > 0 or total == 0


def _is_later_save(other: Copy, copy: Copy, report: Report) -> bool:
    """Whether another record at the same location accounts for the files that were read."""
    ours, theirs = copy.checkpoint, other.checkpoint
    if other.created_at <= copy.created_at:
        return False
    if other.status == Status.PENDING:
        # The same step may be the damaged files themselves, found by a scan.
        return (theirs.run_id, theirs.step) != (ours.run_id, ours.step)
    shared = [file for file in report.files if file.path in other.versions]
    is_unchanged = all(other.versions[file.path] == file.version for file in shared)
    return other.status == Status.VERIFIED and bool(shared) and is_unchanged


def _has_other_tensor_bytes(known: Checkpoint, report: Report, identity: Identity) -> bool:
    """Large tensors are compared by a sample, and safetensors has no CRC to fill that gap."""
    files = [file for file in report.files if file.path.endswith(".safetensors")]
    if known.contents_algorithm != algorithm_of(files_of(report)):
        return bool(files and known.contents) and identity.contents not in ("", known.contents)
    digests = {file["path"]: file["digest"] for file in known.manifest.files}
    return any(digests.get(file.path, file.digest) != file.digest for file in files)
