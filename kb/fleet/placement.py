"""Where nodes are: in which fleet, rack and switch, and what the nodes of a fault share."""

import uuid
from collections.abc import Iterable, Sequence

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from kb.fleet.inventory import ensure_fleet, ensure_nodes, known_fleet, unknown_nodes
from kb.models.fleet import Fleet, Node, NodeEvent
from kb.models.incident import Incident, IncidentNode
from kb.models.span import ObservedSpan
from kb.signals import history_changed
from trainkeep_site.core.batches import batched
from trainkeep_site.core.bulk import save_fields
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import MAX_NAME_LENGTH

PLACES = ("switch", "rack")
# In an incident's details: the fleet whose record it is from. It shows nothing about when its
# present fleet was observed.
MOVED_FROM = "moved_from_fleet"


@transaction.atomic
def put_nodes(
    names: list[str],
    *,
    actor: str,
    fleet: Fleet | None = None,
    with_history: bool = False,
    rack: str | None = None,
    switch: str | None = None,
) -> list[str]:
    """Move and place nodes by their checked names. Returns the names that made a new node."""
    lock_history()
    new = unknown_nodes(names)
    nodes = ensure_nodes(names, fleet or known_fleet(names) or ensure_fleet())
    if fleet:
        move_nodes(nodes, fleet, actor=actor, with_history=with_history)
    place_nodes(nodes, rack=rack, switch=switch)
    return new


@transaction.atomic
def place_nodes(
    nodes: Sequence[Node], *, rack: str | None = None, switch: str | None = None
) -> None:
    """Say where nodes stand. None leaves that as it is, and a blank withdraws it."""
    given = {"rack": rack, "switch": switch}
    places = {field: name.strip() for field, name in given.items() if name is not None}
    for field, name in places.items():
        if len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise ValidationError({field: f"Use one line of up to {MAX_NAME_LENGTH} characters."})
    for batch in batched(nodes) if places else ():
        Node.objects.filter(id__in=[node.id for node in batch]).update(**places)


@transaction.atomic
def move_nodes(
    nodes: Sequence[Node], fleet: Fleet, *, actor: str, with_history: bool = False
) -> None:
    """Put nodes in another fleet. Their incidents stay where they happened.

    `with_history` is for nodes that were filed in the wrong fleet: it brings along the incidents
    that stopped no run, and whose nodes are now all in this fleet.
    """
    lock_history()
    touched, ids = set(), list(dict.fromkeys(node.id for node in nodes))
    had_others = not set(fleet.nodes.values_list("id", flat=True)) <= set(ids)
    for batch in batched(ids):
        moving = Node.objects.filter(id__in=batch).exclude(fleet=fleet)
        before = list(moving.select_related("fleet"))
        touched |= {node.fleet for node in before}
        moving.update(fleet=fleet)
        NodeEvent.objects.bulk_create(
            note_on(node, f"Moved from {node.fleet} to {fleet}.", actor) for node in before
        )
    if with_history:
        touched |= _bring_history(ids, fleet, touched, had_others=had_others)
    for each in touched | {fleet} if touched else ():
        history_changed.send(Node, fleet=each)


def note_on(node: Node, text: str, actor: str) -> NodeEvent:
    """An unsaved entry for a node's history that changes no state."""
    return NodeEvent(
        node=node, previous_state=node.state, state=node.state, reason=text, actor=actor
    )


def shared_by(nodes: Iterable[Node]) -> dict[str, str]:
    """The switch and the rack that several nodes all have, where they do."""
    nodes = list(nodes)
    if len(nodes) < 2 or len({node.fleet_id for node in nodes}) > 1:
        return {}
    found = {field: {getattr(node, field) for node in nodes} for field in PLACES}
    return {field: min(names) for field, names in found.items() if len(names) == 1 and all(names)}


def in_words(shared: dict[str, str]) -> str:
    return " and ".join(f"{field} {name}" for field, name in shared.items())


def links_beside(incident: Incident) -> QuerySet[IncidentNode]:
    """Other incidents' links to other nodes in the racks, or on the switches, of this one's."""
    own = incident.nodes.all()
    beside = Q()
    for field in PLACES:
        beside |= Q(**{f"node__{field}__in": own.exclude(**{field: ""}).values(field)})
    return IncidentNode.objects.filter(
        beside, node__fleet=incident.fleet_id, incident__status__in=Incident.STANDING
    ).exclude(node__in=own)


def _bring_history(
    node_ids: list[int], fleet: Fleet, left: set[Fleet], *, had_others: bool
) -> set[Fleet]:
    """Bring the nodes' incidents. Returns the fleets that the nodes or the incidents have left.

    A fleet's spans hold for the new one only if that has no other nodes, or now has all of its.
    """
    links = IncidentNode.objects.filter(incident=OuterRef("pk"))
    free = Incident.objects.filter(~Exists(links.exclude(node__fleet=fleet)), run=None)
    moving: dict[uuid.UUID, Incident] = {}
    for batch in batched(node_ids):
        theirs = IncidentNode.objects.filter(node__in=batch).values("incident")
        moving |= free.filter(id__in=theirs).exclude(fleet=fleet).in_bulk()
    origins = Fleet.objects.in_bulk({incident.fleet_id for incident in moving.values()})
    left = left | set(origins.values())
    shared = {old for old in left if not (had_others and old.nodes.exists())}
    for incident in moving.values():
        old, incident.fleet = origins[incident.fleet_id], fleet
        first = incident.details.pop(MOVED_FROM, None if old in shared else old.name)
        if first not in (None, fleet.name):
            incident.details[MOVED_FROM] = first
    for some in batched(moving.values(), 1_000):
        save_fields(some, ["fleet", "details"])
    # Under the same source, so that undoing an import withdraws both.
    spans = ObservedSpan.objects.filter(fleet__in=shared).values(
        "source", "label", "since", "until"
    )
    copies = [ObservedSpan(fleet=fleet, **span) for span in spans]
    ObservedSpan.objects.bulk_create(copies, ignore_conflicts=True)
    return left
