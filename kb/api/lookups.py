"""Finding the fleet or the node that a URL names."""

from django.http import Http404

from kb.fleet.inventory import find_node
from kb.models.fleet import Fleet, Node


def fleet_named(name: str) -> Fleet:
    if fleet := Fleet.objects.filter(name=name).first():
        return fleet
    raise Http404(f"No fleet is named {name}.")


def node_named(name: str) -> Node:
    if node := find_node(name):
        return node
    raise Http404(f"No node is named {name}.")
