"""New incidents."""

from typing import Unpack

from django.core.exceptions import ValidationError

from kb.fleet.budgets import FleetBudgets
from kb.fleet.inventory import ensure_fleet, ensure_run, known_fleet
from kb.incidents.drafts import Draft, draft_incident
from kb.incidents.evidence import attach_log
from kb.incidents.fields import NewIncident
from kb.incidents.nearby import run_of_attempt, run_on
from kb.incidents.storing import announce, link_nodes, settle_status
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentReport, TimelineEntry
from kb.models.run import Run
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.idempotency import create_once, reused
from trainkeep_site.core.locks import lock_history


def create_incident(*, actor: str, **fields: Unpack[NewIncident]) -> tuple[Incident, bool]:
    """Store a new incident, unless its id is taken. Returns it, and whether it is new."""
    id, request_digest = fields.get("id"), fields.get("request_digest", "")
    if id and IncidentReport.objects.filter(key=str(id)).exists():
        raise reused(id)
    draft = draft_incident(fields)
    return create_once(Incident, id, request_digest, lambda: store_draft(place(draft), actor))


def place(draft: Draft) -> Draft:
    """Take the lock, then find or make the draft's run and fleet. Needs a transaction."""
    lock_history()
    incident = draft.incident
    named = ensure_fleet(draft.fleet) if isinstance(draft.fleet, str) else draft.fleet
    fleet = named or known_fleet(draft.nodes)
    run = _run_of(draft, fleet)
    incident.run = run if isinstance(run, Run) else ensure_run(run, fleet) if run else None
    if incident.run is None:
        incident.fleet = fleet or ensure_fleet()
    elif named and named != incident.run.fleet:
        raise ValidationError(
            {"fleet": f"The run {incident.run.name} is in the fleet {incident.run.fleet.name}."}
        )
    else:
        incident.fleet = incident.run.fleet
        incident.demo |= incident.run.demo
        incident.game_day |= incident.run.game_day
    incident.demo |= incident.fleet.demo
    return draft


def _run_of(draft: Draft, fleet: Fleet | None) -> Run | str | None:
    """The run that was named, else that of the named attempt, else the one on the nodes."""
    incident = draft.incident
    if incident.attempt_id:
        return run_of_attempt(incident.attempt_id, draft.run_name) or draft.run
    # An alert gets its run from the job's own report, and taint finds its attempts without one.
    stated = incident.source in (Incident.Source.MANUAL, Incident.Source.API)
    fault = incident.kind == Incident.Kind.UNPLANNED and incident.cause not in TAINTING_CAUSES
    if draft.run or "run" in draft.left_empty or not (stated and fault):
        return draft.run
    run = run_on(draft.nodes, incident.occurred_at)
    # An incident is in its run's fleet, and must stay in that of its nodes.
    return run if run and run.fleet == fleet else None


def store_draft(draft: Draft, actor: str) -> Incident:
    """Store a draft that `place` has prepared as a new incident."""
    incident = draft.incident
    incident.created_by = actor
    incident.budgets = FleetBudgets(incident.fleet).for_cause(incident.cause, incident.occurred_at)
    settle_status(incident)
    incident.save(force_insert=True)
    link_nodes(incident, draft.nodes, hold=not draft.injected)
    incident.timeline.create(kind=TimelineEntry.Kind.CREATED, actor=actor, text=incident.title)
    if draft.log:
        attach_log(incident, draft.log, actor=actor)
    announce(incident, actor=actor, created=True)
    # A receiver may have filled in what the registry knows.
    incident.refresh_from_db()
    return incident
