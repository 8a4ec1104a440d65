"""How a drill ends, and what follows for its checkpoint and for the hardware."""

from collections.abc import Sequence

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb.models.incident import Incident
from registry.checkpoints import pins
from registry.drills import bisecting, reporting, routing, schedules
from registry.drills.starting import hold_key
from registry.models.checkpoint import Checkpoint, Copy, DrillState, Status
from registry.models.drill import UNFINISHED, Bisection, Drill, DrillStatus, RankRecord
from trainkeep.drill.verdict import Verdict
from trainkeep_site.core import jobs
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR

Kind = Drill.Kind


def finish_drill(drill: Drill, verdict: Verdict) -> None:
    """Store a verdict and act on it. The caller holds `lock_history` in a transaction."""
    drill.refresh_from_db()
    if drill.finished:
        return
    drill.status, drill.code, drill.summary = verdict.status, verdict.code, verdict.summary
    drill.result, drill.finished_at = verdict.to_dict(), timezone.now()
    about_checkpoint = drill.kind != Kind.DOUBLE_RUN and "accused" not in drill.result
    if drill.status == DrillStatus.FAILED:
        drill.standing = about_checkpoint and not _only_one_copy_is_bad(drill)
        drill.incident = reporting.report_failure(drill)
    drill.save()
    reporting.record_node_checks(drill)
    if about_checkpoint and drill.status in (DrillStatus.PASSED, DrillStatus.FAILED):
        _settle_checkpoint(drill)
        schedules.note_drilled(drill.run)
    RankRecord.objects.filter(run__drill=drill).delete()
    pins.release(hold_key(drill))
    if drill.bisection:
        bisecting.advance(drill.bisection)


@transaction.atomic
def cancel_drill(drill: Drill, *, actor: str) -> None:
    """Stop a drill, and the bisection that it is part of. Cancelling twice changes nothing."""
    lock_history()
    drill.refresh_from_db()
    if drill.finished and drill.status != DrillStatus.CANCELLED:
        raise Conflict(f"The drill has already ended: it is {drill.status}.")
    jobs.cancel(routing.JOB, str(drill.id))
    finish_drill(drill, Verdict(DrillStatus.CANCELLED, "cancelled", f"Cancelled by {actor}."))


@transaction.atomic
def cancel_bisection(bisection: Bisection, *, actor: str) -> None:
    lock_history()
    bisection.refresh_from_db()
    if bisection.status not in (DrillStatus.RUNNING, DrillStatus.CANCELLED):
        raise Conflict("The bisection has already ended.")
    for drill in bisection.drills.filter(status__in=UNFINISHED):
        cancel_drill(drill, actor=actor)
    bisection.refresh_from_db()


@transaction.atomic
def clear_failure(checkpoint: Checkpoint, *, reason: str, actor: str) -> None:
    """Put a checkpoint back into resume although a drill failed, on the record."""
    if not reason.strip():
        raise ValidationError({"reason": "Say why, for the record."})
    lock_history()
    if _lift(checkpoint, Kind.values, f"Cleared by {actor}: {reason}", actor):
        pins.record(checkpoint, "drill_cleared", f"Cleared a failed drill: {reason}", actor=actor)
        pins.set_drill_state(checkpoint, DrillState.NONE)
    checkpoint.refresh_from_db()


def _settle_checkpoint(drill: Drill) -> None:
    checkpoint = drill.checkpoint
    if drill.status == DrillStatus.PASSED:
        # Loading proves less than resuming, so it lifts only a failure of its own kind.
        kinds = [Kind.LOAD] if drill.kind == Kind.LOAD else Kind.values
        _lift(checkpoint, kinds, f"A later drill passed: {drill.summary}", SYSTEM_ACTOR)
    if Drill.objects.filter(checkpoint=checkpoint, standing=True).exists():
        pins.set_drill_state(checkpoint, DrillState.FAILED)
    elif drill.status == DrillStatus.PASSED:
        pins.set_drill_state(checkpoint, DrillState.PASSED)


def _lift(checkpoint: Checkpoint, kinds: Sequence[str], why: str, actor: str) -> bool:
    failures = Drill.objects.filter(checkpoint=checkpoint, standing=True, kind__in=kinds)
    filed = list(Incident.objects.filter(drills__in=failures).distinct())
    lifted = failures.update(standing=False, cleared=why)
    reporting.note_lifted(filed, why, actor)
    return bool(lifted)


def _only_one_copy_is_bad(drill: Drill) -> bool:
    """Verification takes a damaged copy out; the checkpoint lives on in the others."""
    sound = Copy.objects.filter(checkpoint=drill.checkpoint, status=Status.VERIFIED)
    return drill.code == "bytes" and any(copy != drill.copy for copy in sound)
