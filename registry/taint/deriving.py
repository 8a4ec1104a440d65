"""Works out what an incident taints, and what that costs."""

from collections import defaultdict
from collections.abc import Iterable

from django.db import transaction
from django.db.models import Max, Sum

from kb.models.fleet import NodeCheck
from kb.models.incident import Incident, TimelineEntry
from registry import notifications
from registry.history import facts
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.models.taint import Exposure, TaintScope
from registry.rules.taint import Reach, reach_of
from registry.taint.finding import standing_incidents
from registry.taint.storing import replace_taint, store_taint
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.config import config
from trainkeep_site.core.locks import lock_history

Approval = TaintScope.Approval
_STATED_BY_A_PERSON = (Incident.Source.MANUAL, Incident.Source.API, Incident.Source.IMPORT)


@transaction.atomic
def derive(incident: Incident) -> None:
    """Make the incident's taint what the recorded facts say. Repeating it changes nothing."""
    is_standing = incident.status in Incident.STANDING and not incident.taints_nothing
    taints = is_standing and incident.cause in TAINTING_CAUSES
    if not taints and not TaintScope.objects.filter(incident=incident).exists():
        return
    lock_history()
    if not taints:
        TaintScope.objects.filter(incident=incident).delete()
        replace_taint(incident, set())
        return

    fault = facts.fault_of(incident)
    reach = reach_of(facts.timeline_of(facts.runs_under(fault), nodes=fault.nodes), fault)
    scope, _ = TaintScope.objects.get_or_create(incident=incident)
    scope.incident, scope.automatic = incident, _is_automatic(incident)
    _store_exposures(scope, reach)
    replace_taint(incident, reach.tainted)
    faulty = scope.faulty_attempt
    if incident.attempt_inferred and faulty and not faulty.implicit:
        incident.attempt_id = faulty.id
        Incident.objects.filter(pk=incident.pk).update(attempt_id=faulty.id)
    _save(scope)


def derive_all(incidents: Iterable[Incident]) -> None:
    for incident in sorted(incidents, key=lambda each: each.id):
        derive(incident)


def follow_passed_check(check: NodeCheck) -> None:
    """A check that is reported late may be the last clean one before a known fault."""
    later = standing_incidents().filter(cause="sdc", occurred_at__gte=check.checked_at)
    derive_all(later.filter(nodes=check.node_id))


def extend(exposure: Exposure, checkpoint: Checkpoint) -> None:
    """Taint the newest checkpoint of an attempt that is under suspicion. Needs the history lock."""
    scope, attempt = exposure.scope, checkpoint.attempt
    others = attempt.checkpoints.exclude(id=checkpoint.id)
    previous = others.aggregate(at=Max("saved_at"))["at"] or attempt.started_at
    trained = checkpoint.saved_at - max(previous, attempt.started_at)
    hours = max(trained.total_seconds(), 0) / 3600
    exposure.lost_hours += hours
    exposure.save(update_fields=["lost_hours"])
    in_run = scope.exposures.filter(attempt__in=attempt.run.attempts.all())

    scope.checkpoint_count += 1
    scope.gpu_hours += hours * attempt.gpu_count(attempt.run.fleet.gpus_per_node)
    scope.rollback_hours = max(scope.rollback_hours, in_run.aggregate(sum=Sum("lost_hours"))["sum"])
    scope.runs = sorted({*scope.runs, attempt.run.name})
    store_taint(scope.incident, added={checkpoint.id}, lifted=set())
    _save(scope)


def _is_automatic(incident: Incident) -> bool:
    """Whether trainkeep raised it by itself, and no person has since chosen its cause."""
    if incident.source in _STATED_BY_A_PERSON:
        return False
    edits = incident.timeline.filter(kind=TimelineEntry.Kind.EDIT)
    return not edits.filter(changes__has_key="cause").exists()


def _store_exposures(scope: TaintScope, reach: Reach) -> None:
    rows = Attempt.objects.select_related("run__fleet").defer("environment")
    attempts = rows.in_bulk({*reach.exposures, *filter(None, [reach.faulty])})
    exposures = [
        Exposure(
            scope=scope,
            attempt=attempts[key],
            taints_from=each.taints_from,
            lost_hours=each.lost_seconds / 3600,
        )
        for key, each in reach.exposures.items()
        if key in attempts
    ]
    scope.exposures.all().delete()
    Exposure.objects.bulk_create(exposures, batch_size=5_000)

    hours_by_run: dict[str, float] = defaultdict(float)
    scope.gpu_hours = 0
    for exposure in exposures:
        attempt = exposure.attempt
        if attempt.run_id in reach.runs:
            hours_by_run[attempt.run.name] += exposure.lost_hours
            scope.gpu_hours += exposure.lost_hours * attempt.gpu_count(
                attempt.run.fleet.gpus_per_node
            )
    scope.faulty_attempt = attempts.get(reach.faulty) if reach.faulty else None
    scope.checkpoint_count = len(reach.tainted)
    scope.rollback_hours = max(hours_by_run.values(), default=0)
    scope.runs = sorted(hours_by_run)


def _save(scope: TaintScope) -> None:
    was_waiting = scope.approval == Approval.WAITING
    if scope.approval != Approval.CONFIRMED:
        too_far = scope.automatic and scope.rollback_hours > config().taint_confirm_hours
        waits = too_far or scope.incident.limited_to_runs is not None
        scope.approval = Approval.WAITING if waits else Approval.NOT_NEEDED
    scope.save()
    if scope.approval == Approval.WAITING and not was_waiting:
        notifications.tell_of_waiting_taint(scope.incident, scope)
