"""Correcting the list of nodes: two names of one machine, and a name that should not be there."""

from collections.abc import Iterator

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import F, ManyToOneRel

from kb.fleet import node_state
from kb.fleet.placement import PLACES, note_on
from kb.incidents.merging import join_links
from kb.incidents.timeline import add_note
from kb.models.fleet import Fleet, Node
from kb.models.imports import Import
from kb.models.incident import Incident
from kb.search.index import reindex
from kb.signals import history_changed
from registry import taint
from registry.models.attempt import Attempt
from registry.models.swap import Swap
from trainkeep_site.accounts import audit
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import lock_history

# From the state that keeps a node out least, to the one that does most.
_STRICTNESS = Node.State.values


@transaction.atomic
def merge_nodes(duplicate: Node, *, into: Node, actor: str) -> Node:
    """Give `into` all records of a node that is the same machine, and its name as an alias."""
    if duplicate.id == into.id:
        raise ValidationError({"into": "A node cannot be merged into itself."})
    lock_history()
    duplicate, into = _fresh(duplicate), _fresh(into)
    named = list(duplicate.incidents.select_related("run", "fleet"))
    _drop_doubles(duplicate, into)
    for relation in _relations():
        rows = relation.related_model._base_manager
        rows.filter(**{relation.field.name: duplicate}).update(**{relation.field.name: into})
    Node.objects.filter(id=duplicate.id).delete()
    into.aliases.create(name=duplicate.name)
    into.assigned_state = max(into.assigned_state, duplicate.assigned_state, key=_STRICTNESS.index)
    for field in PLACES if into.fleet_id == duplicate.fleet_id else ():
        setattr(into, field, getattr(into, field) or getattr(duplicate, field))
    into.save()

    text = f"Merged the node {duplicate.name} into {into.name}."
    note_on(into, text, actor).save()
    node_state.settle_states([into.id], actor=actor, reason=text)
    for incident in named:
        add_note(incident, text, actor=actor)
        reindex(incident)
    taint.derive_all(taint.standing_incidents().filter(nodes=into))
    fleets = {into.fleet_id, duplicate.fleet_id, *(incident.fleet_id for incident in named)}
    for fleet in Fleet.objects.filter(id__in=fleets):
        history_changed.send(Node, fleet=fleet)
    audit.record(actor, "node.merge", duplicate.name, into=into.name)
    return Node.objects.get(id=into.id)


@transaction.atomic
def remove_node(node: Node, *, actor: str) -> None:
    """Remove a node with its checks and states, unless taint or a figure rests on it."""
    lock_history()
    node = _fresh(node)
    uses = {
        "incident": node.incidents.filter(status__in=Incident.STANDING).count(),
        "attempt": node.attempt_links.count(),
        "swap": (Swap.objects.filter(node=node) | Swap.objects.filter(spare=node)).count(),
    }
    if said := [f"{count:,} {what}{'s' * (count > 1)}" for what, count in uses.items() if count]:
        raise Conflict(
            f"{node.name} is part of {' and '.join(said)}. If it is another name of a machine, "
            "merge it into that. If the machine has left the cluster, retire it."
        )
    withdrawn = list(node.incidents.all())
    Node.objects.filter(id=node.id).delete()
    for incident in withdrawn:
        add_note(incident, f"Removed the node {node.name}, which this named.", actor=actor)
        reindex(incident)
    history_changed.send(Node, fleet=node.fleet)
    audit.record(actor, "node.remove", node.name, fleet=node.fleet.name, state=node.state)


def _fresh(node: Node) -> Node:
    if Import.objects.filter(state__in=Import.UNFINISHED, preview=False).exists():
        raise Conflict("An import, which may name this node, is under way. Try again after it.")
    if found := Node.objects.select_related("fleet").filter(id=node.id).first():
        return found
    raise Conflict(f"{node.name} has just been merged or removed.")


def _drop_doubles(duplicate: Node, into: Node) -> None:
    """An incident or an attempt that named the machine twice now names it once."""
    for link in duplicate.incident_links.filter(incident__nodes=into):
        join_links(into.incident_links.get(incident=link.incident_id), link)
        link.delete()
    twice = duplicate.attempt_links.filter(attempt__in=into.attempt_links.values("attempt"))
    Attempt.objects.filter(id__in=twice.values("attempt")).update(node_count=F("node_count") - 1)
    twice.delete()


def _relations() -> Iterator[ManyToOneRel]:
    """Every foreign key to a node, so that none that is added later can be forgotten."""
    for field in Node._meta.get_fields(include_hidden=True):
        if isinstance(field, ManyToOneRel):
            yield field
