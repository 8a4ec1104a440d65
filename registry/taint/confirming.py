"""A person's confirmation of taint that trainkeep raised by itself."""

from django.db import transaction

from kb.incidents import confirm_incident
from kb.models.incident import Incident
from kb.models.run import Run
from kb.notifications import paging
from registry import follow_ups
from registry.models.policy import RunEvent
from registry.models.taint import TaintScope
from registry.taint.deriving import derive
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import lock_history

Approval = TaintScope.Approval


@transaction.atomic
def confirm(incident: Incident, *, actor: str) -> TaintScope:
    """Let every start roll back as far as the incident's taint reaches, whatever that costs."""
    lock_history()
    scope = TaintScope.objects.filter(incident=incident).first()
    if scope is None:
        raise Conflict("This incident taints nothing: it is not a standing sdc or numerics fault.")
    if scope.approval == Approval.WAITING or scope.unconfirmed:
        scope.approval, scope.confirmed_by = Approval.CONFIRMED, actor
        scope.save()
        paging.resolve_waiting_taint(incident)
        derive(confirm_incident(incident, actor=actor))
        scope.refresh_from_db()
        text = f"Confirmed the taint of “{incident.title}”: {scope.gpu_hours:,.1f} GPU-hours."
        for run in Run.objects.in_bulk(scope.runs, field_name="name").values():
            RunEvent.objects.create(run=run, actor=actor, kind="taint_confirmed", text=text)
            follow_ups.safety_changed(run)
    return scope


def waiting_for(run: Run) -> list[TaintScope]:
    """The incidents that taint the run's checkpoints and wait for a person."""
    waiting = TaintScope.objects.filter(approval=Approval.WAITING).select_related("incident")
    return [scope for scope in waiting if run.name in scope.runs]
