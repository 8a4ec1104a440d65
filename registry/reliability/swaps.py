"""Putting a spare into service: for a failed node, or in its turn."""

import uuid

from django.core.exceptions import ValidationError

from kb import incidents
from kb.fleet import nodes, repairs
from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident
from registry.models.swap import Swap
from registry.reliability.changes import request_refresh
from registry.reliability.pool import spare_pool
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history


def swap_in_spare(
    incident: Incident,
    *,
    node: str | None = None,
    spare: str | None = None,
    actor: str,
    id: uuid.UUID | None = None,
) -> tuple[Swap, bool]:
    """Send one of an incident's nodes to repair, and put a ready spare in service for it."""
    digest = request_digest({"incident": incident.id, "node": node, "spare": spare})

    def create() -> Swap:
        lock_history()
        current = Incident.objects.select_related("fleet").get(id=incident.id)
        if current.status not in Incident.STANDING:
            raise Conflict(f"The incident is {current.status}.")
        return _swap(current, _node_to_swap(current, node), spare, actor, id, digest)

    return create_once(Swap, id, digest, create)


def swap_out_node(
    node: Node,
    *,
    spare: str | None = None,
    reason: str = "",
    actor: str,
    id: uuid.UUID | None = None,
) -> tuple[Swap, bool]:
    """The same from the node's side: on the incident that it is down for, or else on a new one."""
    digest = request_digest({"node": node.name, "spare": spare, "reason": reason})

    def create() -> Swap:
        lock_history()
        node.refresh_from_db()
        if node.state == Node.State.RETIRED:
            raise Conflict(f"{node.name} is retired. Put a spare in service from its own page.")
        if node.assigned_state != Node.State.QUARANTINED:
            nodes.set_state(node, Node.State.IN_REPAIR, actor=actor, reason=reason)
        incident = repairs.outage_for_repair(node, actor=actor, reason=reason)
        if earlier := incident.swaps.filter(node=node).first():
            raise Conflict(f"{earlier.spare} was already swapped in for {node.name}.")
        return _swap(incident, node, spare, actor, id, digest)

    return create_once(Swap, id, digest, create)


def rotate_spare(
    fleet: Fleet, *, node: str, spare: str | None = None, actor: str, id: uuid.UUID | None = None
) -> tuple[Swap, bool]:
    """Put the spare whose turn it is into service, and reserve a working node in its place."""
    digest = request_digest({"fleet": fleet.pk, "node": node, "spare": spare})

    def create() -> Swap:
        lock_history()
        resting = fleet.nodes.filter(name=node).first()
        if resting is None:
            raise ValidationError({"node": f"{fleet.name} has no node named {node}."})
        if resting.state != Node.State.IN_SERVICE:
            raise Conflict(
                f"{node} is not in service: it is {resting.get_state_display().lower()}."
            )
        fresh = _ready_spare(fleet, spare, other_than=node)
        reason = f"Rotated {fresh.name} in for {node}."
        nodes.set_state(fresh, Node.State.IN_SERVICE, actor=actor, reason=reason)
        nodes.set_state(resting, Node.State.SPARE, actor=actor, reason=reason)
        return _record(fleet, None, resting, fresh, actor, id, digest)

    return create_once(Swap, id, digest, create)


def _swap(
    incident: Incident,
    failed: Node,
    spare: str | None,
    actor: str,
    id: uuid.UUID | None,
    digest: str,
) -> Swap:
    fresh = _ready_spare(failed.fleet, spare, other_than=failed.name)
    reason = f"Swapped {fresh.name} in for {failed.name}."
    nodes.set_state(fresh, Node.State.IN_SERVICE, actor=actor, reason=reason)
    if failed.assigned_state not in (Node.State.QUARANTINED, Node.State.RETIRED):
        nodes.set_state(failed, Node.State.IN_REPAIR, actor=actor, reason=reason)
    incidents.add_note(incident, reason, actor=actor)
    incidents.update_incident(incident, actor=actor, remedy=Incident.Remedy.SWAP)
    return _record(failed.fleet, incident, failed, fresh, actor, id, digest)


def _node_to_swap(incident: Incident, name: str | None) -> Node:
    waiting = incident.nodes.exclude(pk__in=incident.swaps.values("node"))
    found = list((waiting.filter(name=name) if name else waiting)[:2])
    if len(found) == 1:
        return found[0]
    if found:
        raise ValidationError({"node": "The incident has several nodes. Say which to swap."})
    which = f"{name} is not one" if name else "There is none"
    raise ValidationError({"node": f"{which} of the incident's nodes that is yet to be swapped."})


def _ready_spare(fleet: Fleet, name: str | None, other_than: str) -> Node:
    statuses = {s["node"]: s["status"] for s in spare_pool(fleet)["spares"]}
    statuses.pop(other_than, None)
    if name is None:
        name = next((node for node, status in statuses.items() if status == "ready"), None)
        if name is None:
            raise Conflict(f"{fleet.name} has no ready spare. Reserve a node and self-check it.")
    elif name not in statuses:
        raise ValidationError({"spare": f"{name} is not a spare of {fleet.name}."})
    elif statuses[name] != "ready":
        raise Conflict(f"{name} is not ready: it is {statuses[name]}. Self-check it first.")
    return fleet.nodes.get(name=name)


def _record(
    fleet: Fleet,
    incident: Incident | None,
    node: Node,
    spare: Node,
    actor: str,
    id: uuid.UUID | None,
    digest: str,
) -> Swap:
    request_refresh(fleet.pk)
    return fleet.swaps.create(
        id=id or uuid.uuid4(),
        request_digest=digest,
        incident=incident,
        node=node,
        spare=spare,
        actor=actor,
    )
