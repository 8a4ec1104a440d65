"""Finds the incidents whose taint a new fact could change. It is safe to find too many."""

from django.db.models import Exists, Min, OuterRef, Q, QuerySet

from kb.models.incident import Incident, IncidentNode
from registry.models.attempt import Attempt, AttemptNode
from registry.models.checkpoint import Checkpoint
from registry.models.taint import Taint, TaintScope
from registry.rules.facts import CLOCK_TOLERANCE
from trainkeep.causes import TAINTING_CAUSES


def standing_incidents() -> QuerySet[Incident]:
    """Every incident that can taint."""
    return Incident.objects.filter(
        cause__in=TAINTING_CAUSES, status__in=Incident.STANDING, taints_nothing=False
    )


def incidents_tainting(checkpoints: Q) -> set[Incident]:
    """Those that taint any checkpoint that matches the filter."""
    rows = Taint.objects.filter(checkpoint__in=Checkpoint.objects.filter(checkpoints))
    return set(Incident.objects.filter(id__in=rows.values("incident")))


def incidents_bearing_on(attempt: Attempt) -> set[Incident]:
    """Those whose window the attempt could fall in, or could move."""
    if not TaintScope.objects.exists():
        return set()
    first_save = attempt.checkpoints.aggregate(at=Min("saved_at"))["at"]
    start = min(attempt.started_at, first_save or attempt.started_at)
    not_over = Q(incident__cause="sdc") & (
        Q(cleared_at=None) | Q(cleared_at__gte=start) | Q(incident__suspect_until__gte=start)
    )
    on_its_nodes = IncidentNode.objects.filter(
        not_over | Q(incident__occurred_at__gte=start),
        Exists(AttemptNode.objects.filter(attempt=attempt, node=OuterRef("node"))),
        incident=OuterRef("incident"),
    )
    could_be_faulty = (
        Q(incident__occurred_at__gte=start)
        | Q(faulty_attempt__started_at__gte=start)
        | Q(faulty_attempt=None, incident__occurred_at__gte=start - CLOCK_TOLERANCE)
    )
    scopes = TaintScope.objects.all()
    of_run = scopes.filter(incident__run=attempt.run_id)
    groups = [
        scopes.filter(Exists(on_its_nodes)),
        scopes.filter(exposures__attempt=attempt),
        scopes.filter(incident__attempt_id=attempt.id),
        # An implicit chain has no known start, so any incident of its run may fall on it.
        of_run if attempt.implicit else of_run.filter(could_be_faulty),
    ]
    if attempt.parent_id:
        groups.append(scopes.filter(incident__taints__checkpoint=attempt.parent_id))
    ids = {key for rows in groups for key in rows.values_list("incident", flat=True)}
    return set(Incident.objects.in_bulk(ids).values())
