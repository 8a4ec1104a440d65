"""A divergence pages, taints from its onset and protects the last checkpoint before it.

The trainer that reported one may say that it is over, and a person may accept it.
"""

import uuid
from dataclasses import replace
from datetime import datetime, timedelta

from django.db import transaction
from django.utils import timezone

from kb import incidents
from kb.models.incident import Incident, TimelineEntry
from registry.checkpoints import pins
from registry.history import lineage
from registry.models.attempt import Attempt
from registry.models.checkpoint import UNDECIDED, Checkpoint, Status
from registry.models.loss import LossChange
from registry.models.policy import RunEvent
from registry.models.taint import TaintScope
from trainkeep_site.core import authority
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR

Kind, Outcome = LossChange.Kind, LossChange.Outcome
# Whoever edits one of these has made the taint their own.
_TAINT_FIELDS = [
    "cause",
    "suspect_since",
    "suspect_until",
    "nodes",
    "run",
    "attempt_id",
    "taints_nothing",
]
_ADVICE = (
    "If the change is meant, as with new data, accept it on the run's page. Otherwise roll back, "
    "and look at the learning rate, the precision and the data."
)


def report(
    attempt: Attempt,
    *,
    actor: str,
    kind: str,
    title: str,
    step: int,
    id: uuid.UUID | None = None,
    onset_step: int | None = None,
    has_stopped: bool = False,
    is_repeat: bool = False,
    **times: datetime,
) -> tuple[LossChange, bool]:
    """Record a divergence or an announcement. Returns it, and whether it is new."""
    said = [attempt.id, kind, title, step, onset_step, has_stopped, is_repeat, times]
    digest = request_digest({"said": said})

    def create() -> LossChange:
        lock_history()
        change = LossChange(
            id=id or uuid.uuid4(),
            request_digest=digest,
            attempt=attempt,
            kind=kind,
            title=title,
            step=step,
            onset_step=step if onset_step is None else onset_step,
            has_stopped=has_stopped,
            reported_outcome=Outcome.REPEATED if is_repeat else "",
        )
        if kind == Kind.DIVERGENCE:
            change.incident = _file(change, actor, times)
            _protect(change)
        else:
            text = f"The loss is meant to change at step {step}: {title}"
            RunEvent.objects.create(run=attempt.run, actor=actor, kind="loss_change", text=text)
        change.save(force_insert=True)
        return change

    return create_once(LossChange, id, digest, create)


@transaction.atomic
def end(
    change: LossChange, *, outcome: str, step: int, ended_at: datetime | None = None
) -> LossChange:
    """The trainer says that the divergence is over. Saying it again changes nothing."""
    change, incident = _lock(change)
    if change.has_stopped:
        raise Conflict("This divergence stopped its job, so only a person can lift its taint.")
    if change.outcome:
        return change
    change.reported_outcome = outcome
    change.save()
    said = f"{Outcome(outcome).label}, at step {step}."
    if _is_taken_over(incident):
        text = f"{said} Its taint stays, because someone has confirmed or changed it."
        incidents.add_note(incident, text, actor=SYSTEM_ACTOR)
        return change
    # The one taint that a trainer may lift is this, which it raised itself.
    with authority.acting_as(replace(authority.current(), is_oncall=True, runs=None)):
        _lift(incident, f"{said} Its taint is lifted.", SYSTEM_ACTOR, ended_at or timezone.now())
    # A steady fall is only a sign that all is well, so the way back stays open.
    if outcome != Outcome.SETTLED:
        pins.release(_hold_key(change))
    return change


@transaction.atomic
def accept(change: LossChange, *, actor: str, reason: str = "") -> LossChange:
    """Lift a divergence's taint, and have the trainer take the loss's level for its baseline."""
    change, incident = _lock(change)
    if change.accepted_by:
        return change
    if incident.cause != "numerics" or incident.status == Incident.Status.MERGED:
        raise Conflict("Its incident is now about more than the loss. Correct or dismiss that.")
    change.accepted_by = actor
    change.save()
    _lift(incident, f"Accepted as the loss's new baseline. {reason}".strip(), actor, timezone.now())
    pins.release(_hold_key(change))
    return change


def follow_incident(incident: Incident) -> None:
    """A false alarm protects no checkpoint."""
    if incident.source == Incident.Source.GUARD:
        for change in incident.loss_changes.all():
            if change.outcome == "accepted":
                pins.release(_hold_key(change))


def _file(change: LossChange, actor: str, times: dict[str, datetime]) -> Incident:
    is_repeat = change.reported_outcome == Outcome.REPEATED
    return incidents.report_fault(
        key=str(change.id),
        id=change.id,
        source=Incident.Source.GUARD,
        actor=actor,
        title=change.title,
        cause="numerics",
        run=change.attempt.run,
        attempt_id=change.attempt.id,
        step=change.onset_step,
        occurred_at=times.get("occurred_at"),
        detected_at=times.get("detected_at"),
        suspect_since=None if is_repeat else _opening(change, times.get("suspect_since")),
        taints_nothing=is_repeat,
        advice=_ADVICE,
        details={"guard": "loss_diverged", "armed": change.has_stopped, "found_at": change.step},
    )[0]


def _opening(change: LossChange, stated: datetime | None) -> datetime | None:
    """A slow rise may have begun before this attempt, whose trainer knows only its own times."""
    for segment in lineage.upward(lineage.Segment(change.attempt)):
        if segment.last is None:
            continue
        risen = segment.checkpoints().filter(run=change.attempt.run, step__gte=change.onset_step)
        if (first := risen.last()) is None:
            break
        saved = first.saved_at - timedelta(milliseconds=1)
        stated = min(stated or saved, saved)
    return stated


def _protect(change: LossChange) -> None:
    if checkpoint := _last_before(change):
        reason = f"the last one before the loss rose at step {change.onset_step}"
        pins.hold(checkpoint, key=_hold_key(change), reason=reason)


def _last_before(change: LossChange) -> Checkpoint | None:
    for segment in lineage.upward(lineage.Segment(change.attempt)):
        sound = segment.checkpoints().filter(status__in=[Status.VERIFIED, *UNDECIDED])
        if found := sound.filter(step__lt=change.onset_step, tainted=False).first():
            return found
    return None


def _hold_key(change: LossChange) -> str:
    return f"divergence:{change.id}"


def _lock(change: LossChange) -> tuple[LossChange, Incident]:
    lock_history()
    change = LossChange.objects.select_related("incident").get(id=change.id)
    if change.incident is None:
        raise Conflict("This change was announced, and has never tainted anything.")
    return change, change.incident


def _is_taken_over(incident: Incident) -> bool:
    edits = incident.timeline.filter(kind=TimelineEntry.Kind.EDIT)
    confirmed = TaintScope.objects.filter(incident=incident, approval=TaintScope.Approval.CONFIRMED)
    return (
        incident.status == Incident.Status.MERGED
        or incident.merged.exists()
        or confirmed.exists()
        or edits.filter(changes__has_any_keys=_TAINT_FIELDS).exists()
    )


def _lift(incident: Incident, text: str, actor: str, at: datetime) -> None:
    incident = incidents.update_incident(incident, actor=actor, taints_nothing=True)
    incidents.add_note(incident, text, actor=actor)
    if incident.leaves_job_running:
        incidents.stamp_recovery(incident, at, actor=actor)
