"""Derives a node's state from what an operator assigned and the incidents that keep it out."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from django.db.models import Exists, Min, OuterRef, Q, QuerySet
from django.utils import timezone

from kb.fleet import node_commands
from kb.models.alert import Alert
from kb.models.fleet import Node, NodeCheck, NodeEvent
from kb.models.incident import Incident, IncidentNode
from trainkeep.causes import GPU_CAUSES, HARDWARE_CAUSES, MACHINE_CAUSES
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched
from trainkeep_site.core.names import SYSTEM_ACTOR

# The causes that can lie in a part of the node, which a repair mends and a check can vouch for.
REPAIRED_CAUSES = MACHINE_CAUSES | {"network"}
# A fault that strikes this many nodes at once lies in something that they share.
MANY_NODES = 5

# Inside `settling_once`: the nodes whose states wait for its end, each with the last incident.
_unsettled: ContextVar[dict[int, Incident | None] | None] = ContextVar("unsettled", default=None)
_KEPT_OUT = "kept out"


def holding_links() -> QuerySet[IncidentNode]:
    """The links by which incidents keep nodes out of service now, for every run."""
    return accusing_links().filter(incident__limited_to_runs__isnull=True)


def accusing_links() -> QuerySet[IncidentNode]:
    """Like `holding_links`, plus the links that apply only to the reporting token's runs."""
    return IncidentNode.objects.filter(
        Q(incident__cause__in=HARDWARE_CAUSES)
        | Q(out_since__isnull=False)
        | Q(excluded_at__isnull=False),
        incident__status__in=Incident.STANDING,
        cleared_at=None,
        holds=True,
    )


def follow_incident(
    incident: Incident, *, dropped: Iterable[int] = (), actor: str, new_recovery: bool = False
) -> None:
    """Update the states of an incident's nodes, and of those just removed from it."""
    following = incident.node_links.filter(cleared_by="")
    if incident.cause == "sdc":
        # The job recovering elsewhere says nothing about a node that computes wrongly.
        following.exclude(cleared_at=None).update(cleared_at=None)
    else:
        # Nor does it bring back a node that Slurm or a supervisor has taken out of service.
        following = following.filter(out_since=None, excluded_at=None)
        if not new_recovery:
            # Imported history may say that a node is still down, although the job has recovered.
            following = following.exclude(cleared_at=None, holds=False)
        following = following.exclude(cleared_at=None, node__assigned_state__in=Node.UNFIT_STATES)
        if lies_in_its_nodes(incident):
            if incident.run_id or not incident.recovered_at:
                _follow_passes(incident, following.filter(holds=True))
            if incident.run_id:
                # That the job trains again does not mend them.
                following.filter(holds=True).exclude(cleared_at=None).update(cleared_at=None)
                following = following.filter(holds=False)
        elif incident.run_id:
            # The job may be back while the switch is still dead.
            following = following.exclude(cleared_at=None, node__name__in=_alerting_hosts(incident))
        following.exclude(cleared_at=incident.recovered_at).update(cleared_at=incident.recovered_at)
    linked = incident.node_links.values_list("node_id", flat=True)
    settle_states([*linked, *dropped], actor=actor, reason=incident.title, incident=incident)


def first_passes(incident: Incident, **among: Any) -> dict[int, datetime]:
    """By node: its first pass since the fault was noticed, if no failed check came after that."""
    failed = NodeCheck.objects.filter(
        node=OuterRef("node"), passed=False, checked_at__gte=OuterRef("checked_at")
    )
    passes = NodeCheck.objects.filter(
        ~Exists(failed),
        passed=True,
        checked_at__gt=incident.detected_at or incident.occurred_at,
        **among,
    )
    return dict(passes.values_list("node").annotate(Min("checked_at")))


def lies_in_its_nodes(incident: Incident) -> bool:
    """Whether its nodes are themselves broken, and not a switch or a supply that they share."""
    if incident.cause not in REPAIRED_CAUSES or incident.kind != Incident.Kind.UNPLANNED:
        return False
    if incident.game_day or incident.cause in GPU_CAUSES:
        return not incident.game_day
    # Two hosts may die on one night. A network fault on two nodes is in what lies between them.
    return incident.node_links.count() < (2 if incident.cause == "network" else MANY_NODES)


def _alerting_hosts(incident: Incident) -> QuerySet[Alert, Any]:
    own = Alert.objects.filter(Q(incident=incident) | Q(incident__merged_into=incident))
    return own.filter(resolved_at=None, ends_fault=True).values("host")


def _follow_passes(incident: Incident, links: QuerySet[IncidentNode]) -> None:
    """A report can arrive after the check that its node has passed since."""
    for node_id, at in first_passes(incident, node__in=links.values("node")).items():
        links.filter(node=node_id).update(cleared_at=at, cleared_by=SYSTEM_ACTOR)


@contextmanager
def settling_once(*, actor: str, reason: str) -> Iterator[None]:
    """For news from the scheduler: only the states that it leads to in the end are stored.

    No node command runs for them, since the scheduler already knows.
    """
    if _unsettled.get() is not None:
        yield
        return
    waiting: dict[int, Incident | None] = {}
    token = _unsettled.set(waiting)
    try:
        yield
    finally:
        _unsettled.reset(token)
    for incident in set(waiting.values()):
        node_ids = [node_id for node_id, last in waiting.items() if last == incident]
        settle_states(node_ids, actor=actor, reason=reason, incident=incident, commands=False)


def settle_states(
    node_ids: Iterable[int],
    *,
    actor: str,
    reason: str,
    incident: Incident | None = None,
    commands: bool = True,
) -> None:
    """Store each node's state, and put those that changed on record. Needs the history lock."""
    if (waiting := _unsettled.get()) is not None:
        waiting.update(dict.fromkeys(node_ids, incident))
        return
    now, caller = timezone.now(), authority.current()
    for batch in batched(sorted(set(node_ids))):
        nodes = Node.objects.filter(id__in=batch).values_list("id", "state", "assigned_state")
        causes: dict[int, set[str]] = {}
        links = holding_links().filter(node_id__in=batch)
        for node_id, cause, *out in links.values_list(
            "node_id", "incident__cause", "out_since", "excluded_at"
        ):
            causes.setdefault(node_id, set()).update([cause, _KEPT_OUT] if any(out) else [cause])
        events = [
            NodeEvent(
                node_id=node_id,
                at=now,
                previous_state=previous,
                state=state,
                reason=reason,
                actor=actor,
                incident=incident,
            )
            for node_id, previous, assigned in nodes
            if (state := _state(assigned, causes.get(node_id, set()))) != previous
        ]
        if events and caller.runs is not None and not caller.reports_new_fact:
            raise caller.beyond_its_runs(f"change the state of {events[0].node.name} for every run")
        for state in {event.state for event in events}:
            changed = [event.node_id for event in events if event.state == state]
            Node.objects.filter(id__in=changed).update(state=state, state_since=now)
        if commands:
            node_commands.record_events(events)
        else:
            NodeEvent.objects.bulk_create(events)


def _state(assigned: str, held_for: set[str]) -> str:
    if not held_for or assigned in Node.DRAINED_STATES:
        return assigned
    if "sdc" in held_for:
        return Node.State.QUARANTINED
    return Node.State.IN_REPAIR if _KEPT_OUT in held_for else Node.State.SUSPECT
