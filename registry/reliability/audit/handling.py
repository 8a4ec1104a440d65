"""How a run's incidents were found and dealt with."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import NamedTuple

from django.db.models import Q, QuerySet

from kb.incidents.rules import only_restarted
from kb.models.incident import Incident
from registry.models.checkpoint import Checkpoint
from registry.reliability import schemas
from registry.reliability.audit.scope import HUGE, LARGE, AuditedRun, Scope, incident_links
from trainkeep.reliability import BURST_GAP, HOUR, spoken_duration
from trainkeep_site.core.text import counted

_DETECTION = 300.0
_RECOVERY = 600.0
# PyTorch's default, which stands in where an incident's times do not show the wait.
_NCCL_TIMEOUT = 600.0
# These causes are not held to the limits of detection and recovery.
_UNHURRIED = ("fail_slow", "dataloader", "preemption")


def findings(scope: Scope) -> Iterator[schemas.Finding]:
    by_run = defaultdict(list)
    logged = _faults(scope).filter(run__fleet=scope.fleet)
    if len(scope.runs) == 1:
        logged = logged.filter(run_id__in=list(scope.runs))
    for incident in logged.order_by("-occurred_at"):
        by_run[incident.run_id].append(incident)
    for run_id, audited in scope.runs.items():
        for check in (_timeouts, _overruns, _slow_nodes, _spikes, _unclassified):
            yield from check(scope, audited, by_run[run_id])


def outside_runs(scope: Scope) -> Iterator[schemas.Finding]:
    """Incidents that name no run still show how faults are handled, though not what that cost."""
    telling = Q(timeout_only=True) | Q(cause="fail_slow")
    logged = _faults(scope).filter(telling, fleet=scope.fleet, run=None).order_by("-occurred_at")
    for check in (_timeouts, _slow_nodes):
        yield from check(scope, None, list(logged))


def _faults(scope: Scope) -> QuerySet[Incident]:
    return Incident.objects.filter(
        occurred_at__gte=scope.since,
        occurred_at__lt=scope.until,
        status__in=Incident.STANDING,
        kind=Incident.Kind.UNPLANNED,
        game_day=False,
    )


def _between(start: datetime | None, end: datetime | None) -> float:
    return (end - start).total_seconds() if start and end else 0.0


def _timeouts(
    scope: Scope, audited: AuditedRun | None, logged: list[Incident]
) -> Iterator[schemas.Finding]:
    if late := [incident for incident in logged if incident.timeout_only]:
        waits = [_between(each.occurred_at, each.detected_at) or _NCCL_TIMEOUT for each in late]
        budgets = [each.budgets.get("detect", _DETECTION) for each in late]
        excess = sum(max(0, wait - budget) for wait, budget in zip(waits, budgets, strict=True))
        yield scope.finding(
            "nccl_timeout",
            f"Only the NCCL timeout noticed {counted(len(late), 'fault')}",
            remedy="Turn on the client's heartbeats, and send Xid and link alerts to trainkeep.",
            effort="detection",
            evidence=incident_links(late),
            run=audited.run if audited else None,
            gain=excess * audited.gpus / HOUR if audited else None,
        )


def _detection_seconds(incident: Incident) -> float:
    # What only the timeout noticed has a finding of its own.
    return 0 if incident.timeout_only else _between(incident.occurred_at, incident.detected_at)


def _recovery_seconds(incident: Incident) -> float:
    # An incident may stay open for its node's repair, long after the job has restarted.
    back = incident.restarted_at or incident.recovered_at
    return _between(incident.detected_at or incident.occurred_at, back)


class _Limit(NamedTuple):
    phase: str
    from_gpus: int
    seconds: float
    took: Callable[[Incident], float]
    effort: str
    remedy: str


_LIMITS = (
    _Limit(
        "detection", LARGE, _DETECTION, _detection_seconds, "detection",
        "Turn on heartbeats and guards, and shorten the alert rules' delays.",
    ),
    _Limit(
        "recovery", HUGE, _RECOVERY, _recovery_seconds, "spares",
        "Restart automatically onto a hot spare, and diagnose the node afterwards.",
    ),
)  # fmt: skip


def _overruns(
    scope: Scope, audited: AuditedRun, logged: list[Incident]
) -> Iterator[schemas.Finding]:
    stops = [each for each in logged if not (each.cause in _UNHURRIED or each.leaves_job_running)]
    for limit in _LIMITS:
        late = [each for each in stops if limit.took(each) > limit.seconds]
        if late and audited.gpus >= limit.from_gpus:
            yield scope.finding(
                f"slow_{limit.phase}",
                f"{limit.phase.title()} took over {spoken_duration(limit.seconds)} "
                f"for {counted(len(late), 'fault')}",
                remedy=limit.remedy,
                effort=limit.effort,
                evidence=incident_links(late),
                run=audited.run,
                gain=sum(limit.took(each) - limit.seconds for each in late) * audited.gpus / HOUR,
            )


def _slow_nodes(
    scope: Scope, audited: AuditedRun | None, logged: list[Incident]
) -> Iterator[schemas.Finding]:
    if restarted := [each for each in logged if each.cause == "fail_slow" and only_restarted(each)]:
        yield scope.finding(
            "slow_node_restarted",
            f"Only a plain restart was used for {counted(len(restarted), 'slow node')}",
            remedy="Swap a slow node, reroute around it, or go on without it.",
            effort="spares",
            evidence=incident_links(restarted),
            run=audited.run if audited else None,
            gain=audited.slowdown_gpu_hours if audited else None,
        )


def _spikes(scope: Scope, audited: AuditedRun, logged: list[Incident]) -> Iterator[schemas.Finding]:
    if ignored := [
        each for each in logged if each.cause == "numerics" and _trained_on(audited, each)
    ]:
        yield scope.finding(
            "trained_on_after_spike",
            f"Training went on after {counted(len(ignored), 'spike')}",
            remedy="Arm the guards, so that a spike rolls the job back.",
            effort="setting",
            evidence=incident_links(ignored),
            run=audited.run,
        )


def _trained_on(audited: AuditedRun, incident: Incident) -> bool:
    if incident.details.get("armed") is False:
        return True
    known = incident.detected_at or incident.occurred_at
    later = Checkpoint.objects.filter(run=audited.run, saved_at__gt=known)
    return later.filter(attempt__started_at__lt=incident.occurred_at).exists()


def _unexplained(audited: AuditedRun, unknown: list[Incident]) -> list[Incident]:
    """A killed attempt is filed as a failure, but a planned or manual stop then says why."""
    if not any(each.source == Incident.Source.ATTEMPT for each in unknown):
        return unknown
    standing = audited.run.incidents.filter(status__in=Incident.STANDING)
    chosen = list(standing.exclude(kind=Incident.Kind.UNPLANNED))

    def explains(stop: Incident, death: datetime) -> bool:
        over = stop.recovered_at or stop.restarted_at
        after = _between(stop.occurred_at, death)
        return after >= -BURST_GAP and (death <= over if over else after <= BURST_GAP)

    return [
        each
        for each in unknown
        if each.source != Incident.Source.ATTEMPT
        or not any(explains(stop, each.occurred_at) for stop in chosen)
    ]


def _unclassified(
    scope: Scope, audited: AuditedRun, logged: list[Incident]
) -> Iterator[schemas.Finding]:
    unknown = [incident for incident in logged if incident.cause == "unknown"]
    if unknown := _unexplained(audited, unknown):
        yield scope.finding(
            "unclassified_stops",
            f"No cause is known for {counted(len(unknown), 'stop')}",
            remedy="Attach each one's log for a diagnosis, or mark it planned or manual.",
            effort="setting",
            evidence=incident_links(unknown),
            run=audited.run,
        )
