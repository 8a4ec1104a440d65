"""What a supervisor has to know about its run, its nodes and its running attempt."""

from dataclasses import dataclass, field

from django.db.models import Exists, Max, OuterRef, Q
from django.utils import timezone

from kb.fleet import exclusions
from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident
from kb.models.run import Run
from registry.attempts.starts import quarantined_for
from registry.models.attempt import Attempt, AttemptNode
from registry.models.taint import TaintScope
from registry.policies import policy_of
from registry.telemetry.heartbeats import phase_deadlines

_FIRST_STEPS = 20


@dataclass(frozen=True)
class Concern:
    """An incident that concerns the running attempt."""

    incident: str
    title: str
    cause: str
    nodes: list[str]
    is_of_another_run: bool
    # For taint: stopping the job is for a person to decide.
    waits_for_person: bool = False
    # For a slow node.
    ranks: list[int] = field(default_factory=list)
    lost_share: float = 0.0
    from_first_steps: bool = False


@dataclass
class Standing:
    # Nodes that a start is refused on, nodes that it should not use, and nodes under suspicion.
    quarantined: list[str]
    barred: list[str]
    suspect: list[str]
    # How many more nodes may be taken out of service without a person.
    may_exclude: int
    deadlines: dict[str, float]
    saved_step: int | None = None
    taint: Concern | None = None
    slow: list[Concern] = field(default_factory=list)


def standing_of(run_name: str, fleet: Fleet, attempt: Attempt | None) -> Standing:
    run = Run.objects.filter(name=run_name).first()
    used = Exists(AttemptNode.objects.filter(node=OuterRef("pk"), attempt__run__name=run_name))
    unfit = Node.objects.filter(Q(fleet=fleet) | used, state__in=Node.UNFIT_STATES)
    # Slurm gives a job no node that it has out of service, so that outage has ended.
    barred = unfit.filter(
        Q(assigned_state__in=[Node.State.IN_REPAIR, Node.State.RETIRED])
        | Q(id__in=exclusions.excluding_links().values("node"))
    )
    standing = Standing(
        quarantined=sorted(quarantined_for(run, run_name)),
        barred=sorted(barred.values_list("name", flat=True)),
        suspect=sorted(unfit.filter(state=Node.State.SUSPECT).values_list("name", flat=True)),
        may_exclude=exclusions.room_in(fleet),
        deadlines=phase_deadlines(fleet),
    )
    if attempt:
        saves = attempt.checkpoints.filter(tainted=False)
        standing.saved_step = saves.aggregate(step=Max("step"))["step"]
        standing.taint = _taint_of(attempt)
        slow = attempt.run.incidents.filter(
            attempt_id=attempt.id, cause="fail_slow", status=Incident.Status.OPEN
        )
        standing.slow = [_concern(incident, attempt) for incident in slow]
    return standing


def _taint_of(attempt: Attempt) -> Concern | None:
    """Why all that the attempt saves from now on will be tainted, if it will."""
    exposed = Q(exposures__attempt=attempt, exposures__taints_from__lte=timezone.now())
    if policy_of(attempt.run).allow_quarantined_nodes:
        # It was started on such a node on purpose.
        exposed &= Q(incident__created_at__gte=attempt.started_at)
    # A divergence stops a job only if that is armed, or if a person confirms it.
    may_heal = Q(incident__loss_changes__has_stopped=False, incident__cause="numerics")
    may_heal &= ~Q(approval=TaintScope.Approval.CONFIRMED)
    scopes = list(TaintScope.objects.filter(exposed).exclude(may_heal))
    if attempt.parent_id:
        scopes += TaintScope.objects.filter(incident__taints__checkpoint=attempt.parent_id)
    concerns = [_concern(scope.incident, attempt, _waits(scope)) for scope in scopes]
    return min(concerns, key=lambda concern: concern.waits_for_person, default=None)


def _waits(scope: TaintScope) -> bool:
    """Taint that trainkeep raised by itself stops no job past the limit, or in several runs."""
    running = scope.exposures.filter(attempt__ended_at=None, taints_from__isnull=False)
    in_several_runs = running.values("attempt__run").distinct().count() > 1
    return scope.approval == TaintScope.Approval.WAITING or (scope.unconfirmed and in_several_runs)


def _is_from_first_steps(incident: Incident, attempt: Attempt) -> bool:
    first_step = attempt.parent.step if attempt.parent and not attempt.weights_only else 0
    return incident.step is not None and incident.step - first_step <= _FIRST_STEPS


def _concern(incident: Incident, attempt: Attempt, waits: bool = False) -> Concern:
    share, ranks = incident.details.get("lost_share"), incident.details.get("ranks")
    is_measured = incident.source == Incident.Source.TELEMETRY and isinstance(share, float)
    return Concern(
        incident=str(incident.id),
        title=incident.title,
        cause=incident.cause,
        nodes=sorted(incident.nodes.filter(attempts=attempt).values_list("name", flat=True)),
        is_of_another_run=incident.run_id not in (None, attempt.run_id),
        waits_for_person=waits,
        ranks=ranks if is_measured and isinstance(ranks, list) else [],
        lost_share=share if is_measured else 0.0,
        from_first_steps=_is_from_first_steps(incident, attempt),
    )
