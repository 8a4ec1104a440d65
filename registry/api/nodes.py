"""Merging and removing nodes, which reaches into attempts and taint."""

from django.core.exceptions import ValidationError
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.lookups import node_named
from kb.api.nodes import NodeSerializer, OneNode
from kb.fleet.inventory import find_node
from registry import nodes
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Name
from trainkeep_site.core.errors import Conflict


class NodeMerge(Body):
    into = Name(help_text="The node to keep: the name by which the scheduler knows the machine.")


class RemovableNode(OneNode):
    @extend_schema(responses={204: None})
    def delete(self, request: Request, node: str) -> Response:
        """Remove a node that no incident, attempt or swap names."""
        found = node_named(node)
        if found.name != node:
            raise Conflict(f"{node} was merged into {found.name}. Remove it by that name.")
        nodes.remove_node(found, actor=self.actor)
        return Response(status=204)


class MergeInto(ApiView):
    @extend_schema(request=NodeMerge, responses=NodeSerializer)
    def post(self, request: Request, node: str) -> Response:
        """Give this node's records to another, which then answers to both names."""
        duplicate, name = node_named(node), self.body(NodeMerge)["into"]
        if (into := find_node(name)) is None:
            raise ValidationError({"into": f"No node is named {name}."})
        is_repeated = duplicate == into and node != into.name
        if not is_repeated:
            into = nodes.merge_nodes(duplicate, into=into, actor=self.actor)
        return Response(NodeSerializer(into).data)
