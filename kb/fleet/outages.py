"""Outages that the scheduler reports: from a drain or a down to the node's return to service."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from kb.fleet import clearing, node_state
from kb.importers.causes import cause_from_words
from kb.incidents import add_note, create_incident, spreading
from kb.incidents.merging import fold_into
from kb.incidents.reports import JOIN_WINDOW
from kb.incidents.storing import announce, lock
from kb.models.fleet import Node, NodeAlias, NodeEvent
from kb.models.incident import Incident, IncidentNode, IncidentReport
from trainkeep import hostlist
from trainkeep.causes import HARDWARE_CAUSES, TAINTING_CAUSES
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR

# Slurm counts whole seconds, and its clock is compared with the server's to about as much.
_SLACK = timedelta(seconds=2)
# A drain this soon after one of the operator's node commands is that command's own effect.
_COMMAND_TIME = timedelta(minutes=5)
# A job reports a lost node within this time of the down.
_STOPPING_TIME = timedelta(seconds=30)


@dataclass(frozen=True)
class Outage:
    node: str
    started_at: datetime
    # None while the node is out.
    ended_at: datetime | None = None
    reason: str = ""
    planned: bool = False
    # Slurm stopped hearing from the node, which it notices minutes late.
    unresponsive: bool = False

    @property
    def cause(self) -> str:
        """What the reason's words say is wrong with the machine. They never taint checkpoints."""
        cause = cause_from_words(self.reason)
        return cause if cause in HARDWARE_CAUSES - TAINTING_CAUSES else "host"


@dataclass
class Recorded:
    opened: int = 0
    ended: int = 0


def record_outages(
    outages: Iterable[Outage],
    *,
    fleet: str | None,
    blame_for_stop: Callable[[Outage], Incident | None],
) -> Recorded:
    """Store what is new in these. One that is sent again, whole or in part, changes nothing.

    `blame_for_stop` names the node in the incident of a job that the outage stopped, if any did.
    """
    together = defaultdict(list)
    merged = dict(NodeAlias.objects.values_list("name", "node__name"))
    for outage in sorted(outages, key=lambda one: one.started_at):
        outage = replace(outage, node=merged.get(outage.node, outage.node))
        together[outage.started_at, outage.reason, outage.planned].append(outage)
    done = Recorded()
    for (_, reason, _), group in together.items():
        with (
            transaction.atomic(),
            authority.reporting_new_fact(),
            node_state.settling_once(actor=SYSTEM_ACTOR, reason=f"Slurm: {reason}"),
        ):
            lock_history()
            _record_group(group, fleet, blame_for_stop, done)
    return done


def nodes_still_out() -> dict[str, datetime]:
    """Since when, for each node whose return to service is awaited."""
    waiting = node_state.holding_links().filter(out_since__isnull=False)
    return {name: at for name, at in waiting.values_list("node__name", "out_since") if at}


def absorb_outages(incident: Incident, *, actor: str) -> None:
    """Take over the outages of the incident's nodes that were filed before the job's failure."""
    at = incident.occurred_at
    for link in IncidentNode.objects.filter(
        node__in=incident.nodes.all(),
        out_since__range=(at - JOIN_WINDOW, at + JOIN_WINDOW),
        incident__source=Incident.Source.OUTAGE,
        incident__status__in=Incident.STANDING,
        incident__run=None,
    ).exclude(Q(incident=incident) | Q(cleared_at__lt=at - _SLACK)):
        own = incident.node_links.filter(node=link.node_id, out_since=None)
        facts = {name: getattr(link, name) for name in ("out_since", "cleared_at", "cleared_by")}
        if incident.cause != "sdc" and own.update(**facts) and link.incident.nodes.count() == 1:
            fold_into(lock(link.incident), lock(incident), actor=actor)


def _record_group(
    group: list[Outage],
    fleet: str | None,
    blame_for_stop: Callable[[Outage], Incident | None],
    done: Recorded,
) -> None:
    touched: dict[Incident, list[str]] = defaultdict(list)
    unexplained, opened = [], []
    for outage in {one.node: one for one in group}.values():
        if links := _links_of(outage):
            ended = [link for link in links if _end(link, outage)]
            done.ended += bool(ended)
            for link in ended:
                touched[link.incident].append(_return_note(outage))
        elif not _is_accounted_for(outage):
            done.opened += 1
            incident = _incident_naming(outage)
            if incident := incident or (None if outage.planned else blame_for_stop(outage)):
                touched[incident].append(_attach(incident, outage))
            else:
                unexplained.append(outage)
    is_one = len(unexplained) >= node_state.MANY_NODES or group[0].planned
    for some in [unexplained] if is_one and unexplained else ([one] for one in unexplained):
        incident = _open(some, fleet)
        touched[incident] += [_attach(incident, outage) for outage in some]
        opened.append(incident)
    for incident, notes in touched.items():
        _follow(lock(incident), notes)
    for incident in map(lock, opened):
        if incident.status in Incident.STANDING and (fault := spreading.fault_of(incident)):
            spreading.gather(incident, fault, incident.occurred_at)
    returned = {one.node: one.ended_at for one in group if one.ended_at and not one.planned}
    if returned:
        clearing.after_repair(returned, out_since=group[0].started_at)


def _links_of(outage: Outage) -> list[IncidentNode]:
    """The links that already stand for it. Slurm lists a change of reason as a new event."""
    start = outage.started_at
    links = IncidentNode.objects.filter(
        Q(cleared_at=None) | Q(cleared_at__gt=start) | Q(out_since__gte=start - _SLACK),
        node__name=outage.node,
        out_since__lte=start + _SLACK,
        incident__status__in=Incident.STANDING,
    ).exclude(incident__cause="sdc")
    planned = Q(incident__kind=Incident.Kind.PLANNED)
    same_kind = (planned if outage.planned else ~planned) | Q(out_since__gte=start - _SLACK)
    return list(links.filter(same_kind).select_related("incident"))


def _is_accounted_for(outage: Outage) -> bool:
    """Whether it was filed and then dismissed, or trainkeep itself had Slurm drain the node."""
    if IncidentReport.objects.filter(key=_key(outage)).exists():
        return True
    ordered = NodeEvent.objects.filter(
        node__name=outage.node,
        at__range=(outage.started_at - _COMMAND_TIME, outage.started_at + _SLACK),
        incident=None,
    )
    return ordered.exclude(command__in=["", "release"]).exists()


def _incident_naming(outage: Outage) -> Incident | None:
    """The incident that had already blamed the node: a crash, an alert or a person's report."""
    start = outage.started_at
    still_out = Q(holds=True) & (Q(cleared_at=None) | Q(cleared_at__gte=start))
    waits_for_repair = Q(incident__occurred_at__lte=start) & (
        Q(incident__status=Incident.Status.RESOLVED) | Q(incident__source=Incident.Source.REPAIR)
    )
    links = IncidentNode.objects.filter(
        Q(incident__occurred_at__range=(start - JOIN_WINDOW, start + _STOPPING_TIME))
        | (still_out & Q(incident__cause="sdc", incident__occurred_at__lte=start))
        | Q(cleared_at=None, excluded_at__lte=start + _SLACK)
        # The node has been out ever since, and waited for this repair.
        | (waits_for_repair & Q(holds=True, cleared_at=None, down_until=None)),
        node__name=outage.node,
        out_since=None,
        incident__status__in=Incident.STANDING,
        incident__game_day=False,
        incident__limited_to_runs__isnull=True,
    )
    if outage.planned:
        # Whatever its reason, a down that stops a job is that job's failure.
        stopped_a_job = Q(incident__cause="host", incident__occurred_at__gte=start - _STOPPING_TIME)
        stopped_a_job &= Q(incident__attempt_id__isnull=False)
        links = links.filter(Q(incident__kind=Incident.Kind.PLANNED) | stopped_a_job)
    else:
        links = links.filter(
            Q(incident__cause__in={*HARDWARE_CAUSES, "unknown"}) | Q(excluded_at__isnull=False)
        )
    link = links.select_related("incident").order_by("-incident__occurred_at").first()
    return link.incident if link else None


def _open(outages: list[Outage], fleet: str | None) -> Incident:
    first, names = outages[0], [outage.node for outage in outages]
    is_known = Node.objects.filter(name__in=names[:100]).exists()
    incident, _ = create_incident(
        actor=SYSTEM_ACTOR,
        source=Incident.Source.OUTAGE,
        title=f"{hostlist.compress(names)[:200]} out of service: {first.reason[:250] or 'down'}",
        kind=Incident.Kind.PLANNED if first.planned else Incident.Kind.UNPLANNED,
        cause="unknown" if first.planned else first.cause,
        nodes=names,
        fleet=None if is_known else fleet,
        occurred_at=min(first.started_at, timezone.now()),
    )
    return incident


def _attach(incident: Incident, outage: Outage) -> str:
    incident.reports.create(key=_key(outage), source=Incident.Source.OUTAGE)
    # Slurm's word says nothing of whether a node computes correctly.
    if incident.cause != "sdc":
        link = incident.node_links.get(node__name=outage.node)
        link.out_since, link.holds = outage.started_at, True
        link.cleared_at, link.cleared_by, link.down_until = None, "", None
        link.save()
        _end(link, outage)
    note = f"Slurm took {outage.node} out of service at {_time(outage.started_at)}: {outage.reason}"
    return f"{note}\n{_return_note(outage)}" if outage.ended_at else note


def _end(link: IncidentNode, outage: Outage) -> bool:
    if outage.ended_at is None or link.cleared_at:
        return False
    link.cleared_at = max(outage.ended_at, link.incident.occurred_at)
    link.cleared_by = SYSTEM_ACTOR
    link.save()
    return True


def _follow(incident: Incident, notes: list[str]) -> None:
    for some in batched(notes, 100):
        add_note(incident, "\n".join(some), actor=SYSTEM_ACTOR)
    was_imported = incident.source == Incident.Source.IMPORT
    incident = clearing.close_if_over(incident, actor=SYSTEM_ACTOR)
    if was_imported and incident.node_links.filter(cleared_at=None).exists():
        # Nobody was told of the imported failure, and its node is still out.
        incident.source = Incident.Source.OUTAGE
        incident.save(update_fields=["source"])
    announce(incident, actor=SYSTEM_ACTOR, created=was_imported)


def _key(outage: Outage) -> str:
    return f"outage:{outage.node}:{outage.started_at.timestamp():.0f}"


def _return_note(outage: Outage) -> str:
    return f"{outage.node} was back in service at {_time(outage.ended_at)}."


def _time(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
