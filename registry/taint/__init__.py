"""Taint is derived from incidents, in the transaction that changes what it rests on."""

import uuid

from django.db import transaction
from django.db.models import Exists, OuterRef, Q

from kb.batches import batched
from kb.errors import Conflict
from kb.locks import lock_history
from kb.models.incident import Incident, IncidentNode
from kb.models.run import Run
from registry.models.attempt import Attempt, AttemptNode
from registry.models.checkpoint import Checkpoint
from registry.models.policy import RunEvent
from registry.models.taint import Taint, TaintScope
from registry.signals import safety_changed, taint_waiting
from registry.taint.spread import Reach, spread
from registry.taint.windows import find_faulty_attempt, moment_of_fault, suspect_windows
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.config import config

_RAISED_BY_WORKERS = (Incident.Source.DRILL, Incident.Source.DOUBLE_RUN, Incident.Source.SELFCHECK)
Approval = TaintScope.Approval


@transaction.atomic
def derive(incident: Incident) -> None:
    """Make the incident's taint what its present fields say. Repeating it changes nothing."""
    taints = incident.cause in TAINTING_CAUSES and incident.status in Incident.STANDING
    if not taints and not TaintScope.objects.filter(incident=incident).exists():
        return
    lock_history()
    if not taints:
        TaintScope.objects.filter(incident=incident).delete()
        _store(incident, set())
        return

    scope, _ = TaintScope.objects.get_or_create(incident=incident)
    _settle_faulty_attempt(scope, incident)
    reach = spread(suspect_windows(incident, scope.faulty_attempt))
    was_waiting = scope.approval == Approval.WAITING
    in_force = not was_waiting and scope.checkpoint_count > 0
    hours = reach.hours_by_run()
    scope.checkpoint_count = len(reach.checkpoints)
    scope.gpu_hours = reach.gpu_hours()
    scope.rollback_hours = max(hours.values(), default=0)
    scope.runs = sorted(hours)
    # Taint that is in force never goes back to waiting because it has grown.
    if scope.approval != Approval.CONFIRMED and not in_force:
        waits = _needs_confirmation(incident, scope)
        scope.approval = Approval.WAITING if waits else Approval.NOT_NEEDED
    scope.save()
    _expose(scope, reach)
    _store(incident, set() if scope.approval == Approval.WAITING else reach.checkpoints)
    if scope.approval == Approval.WAITING and not was_waiting:
        taint_waiting.send(TaintScope, incident=incident, scope=scope)


@transaction.atomic
def confirm(incident: Incident, *, actor: str) -> TaintScope:
    """Put into force the taint that a worker raised and that waits for a person."""
    lock_history()
    scope = TaintScope.objects.filter(incident=incident).first()
    if scope is None:
        raise Conflict("This incident taints nothing: it is not a standing sdc or numerics fault.")
    if scope.approval == Approval.WAITING:
        scope.approval, scope.confirmed_by = Approval.CONFIRMED, actor
        scope.save()
        derive(Incident.objects.get(pk=incident.pk))
        text = f"Confirmed the taint of “{incident.title}”: {scope.gpu_hours:,.1f} GPU-hours."
        for run in Run.objects.filter(name__in=scope.runs):
            RunEvent.objects.create(run=run, actor=actor, kind="taint_confirmed", text=text)
    return scope


def waiting_for(run: Run) -> list[TaintScope]:
    """The taint that would reach the run, and that nobody has confirmed yet."""
    waiting = TaintScope.objects.filter(approval=Approval.WAITING)
    return [scope for scope in waiting if run.name in scope.runs]


def reconsider_attempt(attempt: Attempt) -> None:
    """Derive again every incident that a new or changed attempt could fall under."""
    still_open = (
        Q(cleared_at=None)
        | Q(cleared_at__gte=attempt.started_at)
        | Q(incident__suspect_until__gte=attempt.started_at)
    )
    on_its_nodes = IncidentNode.objects.filter(
        still_open,
        Exists(AttemptNode.objects.filter(attempt=attempt, node=OuterRef("node"))),
        incident=OuterRef("incident"),
    )
    scopes = TaintScope.objects.all()
    related = [
        scopes.filter(Exists(on_its_nodes), incident__cause="sdc"),
        scopes.filter(exposed_attempts=attempt),
        scopes.filter(incident__run=attempt.run, faulty_attempt=None),
        scopes.filter(incident__attempt_id=attempt.id),
    ]
    if attempt.parent:
        related.append(scopes.filter(exposed_attempts=attempt.parent.attempt))
    ids = {key for rows in related for key in rows.values_list("incident_id", flat=True)}
    for incident in Incident.objects.filter(id__in=ids):
        derive(incident)


def reconsider_checkpoint(checkpoint: Checkpoint) -> None:
    """Derive again every incident that could taint a new checkpoint."""
    sources = [each.attempt_id for each in (checkpoint, checkpoint.base) if each]
    for incident in Incident.objects.filter(taint_scope__exposed_attempts__in=sources).distinct():
        derive(incident)
    checkpoint.refresh_from_db(fields=["tainted"])


def _settle_faulty_attempt(scope: TaintScope, incident: Incident) -> None:
    """Keep the first answer, so that the attempt which rolls back is never taken for it."""
    occurred = moment_of_fault(incident).timestamp()
    basis = f"{incident.run_id} {incident.attempt_id} {occurred}"
    known = scope.faulty_attempt if incident.run_id else None  # Else its nodes may have changed.
    asked_before = scope.inferred_from == basis
    if known is None or not asked_before or incident.attempt_id not in (None, known.id):
        scope.faulty_attempt = find_faulty_attempt(incident, asked_before=asked_before)
        scope.inferred_from = basis


def _needs_confirmation(incident: Incident, scope: TaintScope) -> bool:
    if incident.source not in _RAISED_BY_WORKERS:
        return False
    own = {incident.run.name} if incident.run else set()
    too_far = scope.rollback_hours > config().taint_confirm_hours
    return too_far or bool(set(scope.runs) - own)


def _expose(scope: TaintScope, reach: Reach) -> None:
    scope.exposed_attempts.set(reach.attempts.values())
    Attempt.objects.filter(taint_scopes=scope, exposed=False).update(exposed=True)


def _store(incident: Incident, wanted: set[uuid.UUID]) -> None:
    rows = Taint.objects.filter(incident=incident)
    stored = set(rows.values_list("checkpoint_id", flat=True))
    for batch in batched(stored - wanted):
        rows.filter(checkpoint_id__in=batch).delete()
    new = [Taint(incident=incident, checkpoint_id=key) for key in wanted - stored]
    Taint.objects.bulk_create(new, batch_size=5_000)

    run_ids: set[int] = set()
    for batch in batched(stored ^ wanted):
        changed = Checkpoint.objects.filter(id__in=batch)
        changed.update(tainted=Exists(Taint.objects.filter(checkpoint=OuterRef("pk"))))
        run_ids.update(changed.values_list("run_id", flat=True))
    for run in Run.objects.filter(id__in=run_ids):
        safety_changed.send(Run, run=run)
