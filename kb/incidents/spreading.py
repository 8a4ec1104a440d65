"""One fault on many nodes at once, such as a dead switch, is one incident.

Adding nodes to it costs the same however many it has. Its title, its message and its search terms
cost more, so they are written again only when it has grown by a quarter, and once it has settled.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import F, Q, QuerySet

from kb.fleet import node_state, placement
from kb.fleet.named_nodes import named_nodes
from kb.incidents.merging import merge_incidents
from kb.incidents.rules import MAX_TITLE_LENGTH, names_any
from kb.incidents.storing import add_links, announce, apply_changes, lock, lock_surviving
from kb.incidents.timeline import was_retitled
from kb.models.alert import Alert
from kb.models.incident import Incident, Spread, TimelineEntry
from kb.notifications.incidents import tell_of_spread
from kb.search.index import reindex
from kb.signals import incident_changed
from trainkeep import hostlist
from trainkeep.causes import CAUSES, HARDWARE_CAUSES, TAINTING_CAUSES
from trainkeep_site.core import authority
from trainkeep_site.core.names import SYSTEM_ACTOR

Source = Incident.Source
TOGETHER = timedelta(minutes=2)
_SOURCES = (Source.ALERT, Source.OUTAGE, Source.CRASH, Source.SCHEDULER)
_CAUSES = HARDWARE_CAUSES - TAINTING_CAUSES | {"storage"}
_GROWTH = 1.25
_FIRST = ". First: "


def fault_named(cause: str, details: dict[str, Any]) -> str:
    """What the reports of one fault have in common. Blank for one that is never grouped."""
    if cause != "unknown":
        return cause if cause in _CAUSES else ""
    try:
        return f"unknown:{details['alert']['labels']['alertname']}"[:200]
    except (KeyError, TypeError):
        return ""


def fault_of(report: Incident) -> str:
    is_automatic = report.source in _SOURCES and report.kind == Incident.Kind.UNPLANNED
    may_group = is_automatic and authority.current().runs is None
    return fault_named(report.cause, report.details) if may_group else ""


def spread_at(fault: str, fleet_id: int, at: datetime) -> Spread | None:
    """The spread that a report of this time belongs to."""
    return (
        Spread.objects.filter(
            Q(incident__recovered_at=None) | Q(incident__recovered_at__gte=at),
            fault=fault,
            since__lte=at + TOGETHER,
            until__gte=at - TOGETHER,
            incident__fleet=fleet_id,
            incident__status__in=Incident.STANDING,
        )
        .exclude(incident__cause__in=TAINTING_CAUSES)
        .select_related("incident")
        .order_by("id")
        .first()
    )


def gather(incident: Incident, fault: str, at: datetime) -> Incident:
    """After a report of this time: group its incident with others, if they are now many nodes.

    Returns the incident that the report is now in. Needs the history lock.
    """
    if not _may_spread(incident) or incident.spreads.filter(fault=fault).exists():
        return incident
    if incident.run_id is None and (spread := spread_at(fault, incident.fleet_id, at)):
        _take_in(spread, [incident])
        return spread.incident
    onsets = [(at, incident), *((one.occurred_at, one) for one in _alike(incident, fault, at))]
    nodes = {one: set(one.nodes.values_list("id")[: node_state.MANY_NODES]) for _, one in onsets}
    for start, _ in sorted(onsets, key=lambda onset: onset[0]):
        within = [one for time, one in onsets if start <= time <= start + TOGETHER]
        if len(set().union(*(nodes[one] for one in within))) >= node_state.MANY_NODES:
            # A job's incident stays, for its metrics. Else the one that people heard of first.
            kept = min(within, key=lambda one: (one.run_id is None, one.created_at))
            begin_spread(kept, fault, at if kept == incident else kept.occurred_at)
            return lock_surviving(incident)
    return incident


def begin_spread(incident: Incident, fault: str, at: datetime) -> Spread | None:
    """Make this the incident of a fault on many nodes, and fold in those filed for it so far."""
    if not _may_spread(incident):
        return None
    spread = incident.spreads.filter(fault=fault).first() or incident.spreads.create(
        fault=fault, since=at, until=at, title=incident.title
    )
    _take_in(spread, _alike(incident, fault, at))
    return spread


def widen(spread: Spread, names: Sequence[str], times: Sequence[datetime], *, actor: str) -> None:
    """Add the nodes of further reports, which struck at these times. Needs the history lock."""
    incident = spread.incident = lock(spread.incident)
    spread.since, spread.until = min(spread.since, *times), max(spread.until, *times)
    added = add_links(incident, list(names))
    spread.nodes += len(added)
    spread.save()
    changes: dict[str, Any] = {}
    if incident.run_id is None and min(times) < incident.occurred_at:
        changes["occurred_at"] = min(times)
    if incident.run_id is None and incident.recovered_at and added:
        changes["recovered_at"] = None
    if changes:
        apply_changes(incident, changes, actor=actor, kind=TimelineEntry.Kind.REPORT)
    if not added:
        return
    incident.version += 1
    incident.save(update_fields=["version"])
    incident.timeline.create(
        kind=TimelineEntry.Kind.REPORT,
        actor=actor,
        changes={"more_nodes": [None, hostlist.compress(added.values())]},
        version=incident.version,
    )
    if incident.recovered_at:
        announce(incident, actor=actor)
    else:
        node_state.settle_states(added, actor=actor, reason=spread.title, incident=incident)
        incident_changed.send(Incident, incident=incident, created=False)
    if spread.nodes >= _GROWTH * spread.nodes_described:
        _describe(spread)


def narrow(incident: Incident, moved: set[str]) -> None:
    """Describe a locked incident again, now that these nodes were split off."""
    for spread in incident.spreads.all():
        spread.incident = incident
        if names_any(spread.title, moved):
            first = incident.node_links.earliest("id").node.name
            alerts = Alert.objects.filter(incident__in=[incident, *incident.merged.all()])
            alert = alerts.filter(host=first).order_by("started_at").first()
            spread.title = f"{alert.name if alert else CAUSES[incident.cause]} on {first}"
        _describe(spread)


def describe_spreads() -> None:
    """Catch up with the last few nodes of each. This runs periodically."""
    for spread in _behind():
        with transaction.atomic():
            lock(spread.incident)
            for current in _behind().filter(id=spread.id):
                _describe(current)


def _behind() -> QuerySet[Spread]:
    standing = Spread.objects.filter(incident__status__in=Incident.STANDING)
    return standing.exclude(nodes=F("nodes_described")).select_related("incident")


def _may_spread(incident: Incident) -> bool:
    is_free = not incident.kept_apart and incident.limited_to_runs is None
    return is_free and incident.cause not in TAINTING_CAUSES


def _alike(incident: Incident, fault: str, at: datetime) -> list[Incident]:
    """Other incidents of this fault, from about that time, that stopped no run."""
    near = Incident.objects.filter(
        fleet=incident.fleet_id,
        occurred_at__range=(at - TOGETHER, at + TOGETHER),
        cause=fault.partition(":")[0],
        status=Incident.Status.OPEN,
        source__in=_SOURCES,
        kind=Incident.Kind.UNPLANNED,
        game_day=incident.game_day,
        run=None,
        spreads=None,
    ).exclude(id=incident.id)
    return [
        one
        for one in near.order_by("created_at")[:50]
        if _may_spread(one) and fault_of(one) == fault and one.node_links.exists()
    ]


def _take_in(spread: Spread, others: list[Incident]) -> None:
    for other in others:
        spread.incident = merge_incidents(other, into=spread.incident, actor=SYSTEM_ACTOR)
        spread.since = min(spread.since, other.occurred_at)
        spread.until = max(spread.until, other.occurred_at)
    _describe(spread)


def _describe(spread: Spread) -> None:
    incident = spread.incident
    nodes = named_nodes(incident)
    spread.nodes = spread.nodes_described = len(nodes)
    spread.save()
    # Not the title of a job's own incident, nor of one that a person has merged this into.
    is_first_reports = incident.run_id is None and incident.title == spread.title
    if (is_first_reports or _FIRST in incident.title) and not was_retitled(incident):
        what = "One fault" if incident.cause == "unknown" else CAUSES[incident.cause]
        shared = placement.in_words(placement.shared_by(nodes))
        where = f"{len(nodes):,} nodes" + (f" that share {shared}" if shared else "")
        # A running count, not an edit: it would flood the timeline.
        incident.title = f"{what} on {where}{_FIRST}{spread.title}"[:MAX_TITLE_LENGTH]
        incident.save(update_fields=["title"])
    reindex(incident)
    tell_of_spread(incident, len(nodes))
