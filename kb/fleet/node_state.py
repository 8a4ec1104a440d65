"""Derives a node's state from what an operator assigned and the incidents that keep it out."""

from collections.abc import Iterable

from django.db.models import Q, QuerySet
from django.utils import timezone

from kb.fleet import node_commands
from kb.models.fleet import Node, NodeEvent
from kb.models.incident import Incident, IncidentNode
from trainkeep.causes import HARDWARE_CAUSES
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched


def holding_links() -> QuerySet[IncidentNode]:
    """The links by which incidents keep nodes out of service now, for every run."""
    return accusing_links().filter(incident__limited_to_runs__isnull=True)


def accusing_links() -> QuerySet[IncidentNode]:
    """Like `holding_links`, plus the links that apply only to the reporting token's runs."""
    return IncidentNode.objects.filter(
        Q(incident__cause="sdc", incident__status__in=Incident.STANDING)
        | Q(incident__cause__in=HARDWARE_CAUSES, incident__status=Incident.Status.OPEN),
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
        following.update(cleared_at=None)
    else:
        if not new_recovery:
            # Imported history may say that a node is still down, although the job has recovered.
            following = following.exclude(cleared_at=None, holds=False)
        following.exclude(cleared_at=None, node__assigned_state__in=Node.UNFIT_STATES).update(
            cleared_at=incident.recovered_at
        )
    linked = incident.node_links.values_list("node_id", flat=True)
    settle_states([*linked, *dropped], actor=actor, reason=incident.title, incident=incident)


def settle_states(
    node_ids: Iterable[int], *, actor: str, reason: str, incident: Incident | None = None
) -> None:
    """Store each node's state, and put those that changed on record. Needs the history lock."""
    now, caller = timezone.now(), authority.current()
    for batch in batched(sorted(set(node_ids))):
        nodes = Node.objects.filter(id__in=batch)
        causes: dict[int, set[str]] = {}
        for node_id, cause in (
            holding_links().filter(node_id__in=batch).values_list("node_id", "incident__cause")
        ):
            causes.setdefault(node_id, set()).add(cause)
        events = [
            NodeEvent(
                node=node,
                at=now,
                previous_state=node.state,
                state=state,
                reason=reason,
                actor=actor,
                incident=incident,
            )
            for node in nodes
            if (state := _state(node, causes.get(node.id, set()))) != node.state
        ]
        if events and caller.runs is not None and not caller.reports_new_fact:
            raise caller.beyond_its_runs(f"change the state of {events[0].node.name} for every run")
        for state in {event.state for event in events}:
            changed = [event.node_id for event in events if event.state == state]
            Node.objects.filter(id__in=changed).update(state=state, state_since=now)
        node_commands.record_events(events)


def _state(node: Node, held_for: set[str]) -> str:
    if not held_for or node.assigned_state in Node.DRAINED_STATES:
        return node.assigned_state
    return Node.State.QUARANTINED if "sdc" in held_for else Node.State.SUSPECT
