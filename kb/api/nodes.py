"""Nodes: their states, their history, and the evidence for sending one back."""

from typing import Any

from django.db import transaction
from django.http import FileResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.lookups import node_named
from kb.exports.evidence_pack import evidence_pack
from kb.fleet import nodes, placement
from kb.fleet.inventory import ensure_fleet, new_node_warning, node_names
from kb.models.fleet import Fleet, Node, NodeEvent
from trainkeep import hostlist
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.downloads import Download
from trainkeep_site.core.api.fields import Body, Hosts, Name, Text
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import check_node_name


class FleetFilter(Body):
    fleet = Name(required=False)


class NodeFilter(FleetFilter):
    state = serializers.ChoiceField(Node.State.values, required=False)
    rack = Name(required=False)
    switch = Name(required=False)


class Place(Body):
    fleet = Name(required=False, help_text="A node that is in another fleet moves to this one.")
    with_history = serializers.BooleanField(
        required=False, help_text="Bring along the incidents that stopped no run."
    )
    rack = Name(required=False, allow_blank=True)
    switch = Name(required=False, allow_blank=True)


class NodeEdit(Place):
    state = serializers.ChoiceField(Node.State.values, required=False)
    reason = Text(max_length=2_000)


class NodesEdit(Place):
    nodes = Hosts()


class NodeSerializer(serializers.ModelSerializer):
    fleet = serializers.StringRelatedField()  # type: ignore[var-annotated]

    class Meta:
        model = Node
        exclude = ["id"]


class EditedNodeSerializer(NodeSerializer):
    warnings = serializers.ListField(child=serializers.CharField())


class EditedNodesSerializer(serializers.Serializer):
    count = serializers.IntegerField()
    warnings = serializers.ListField(child=serializers.CharField())


class NodeEventSerializer(serializers.ModelSerializer):
    class Meta:
        model = NodeEvent
        exclude = ["id", "node"]


class ExclusionSerializer(serializers.Serializer):
    nodes = serializers.ListField(child=serializers.CharField())
    hostlist = serializers.CharField(allow_blank=True)


class Nodes(ApiView):
    ordering = ("name",)

    @extend_schema(parameters=[NodeFilter], responses=NodeSerializer(many=True))
    def get(self, request: Request) -> Response:
        query = self.query(NodeFilter)
        found = Node.objects.select_related("fleet")
        if fleet := _fleet(query.pop("fleet", None)):
            found = found.filter(fleet=fleet)
        return self.page(found.filter(**query), NodeSerializer)

    @extend_schema(request=NodesEdit, responses=EditedNodesSerializer)
    def patch(self, request: Request) -> Response:
        """Give many nodes a fleet, a rack or a switch."""
        body = self.body(NodesEdit)
        names = node_names(body.pop("nodes"))
        with transaction.atomic():
            return Response({"count": len(names), "warnings": _put(names, body, self.actor)})


class Exclusions(ApiView):
    # Every launch script needs this, whatever run its token is for.
    run_scoped = True

    @extend_schema(parameters=[FleetFilter], responses=ExclusionSerializer)
    def get(self, request: Request) -> Response:
        """The nodes that no job should be placed on."""
        names = nodes.excluded_nodes(_fleet(self.query(FleetFilter).get("fleet")))
        return Response({"nodes": names, "hostlist": hostlist.compress(names)})


class OneNode(ApiView):
    @extend_schema(responses=NodeSerializer)
    def get(self, request: Request, node: str) -> Response:
        return Response(NodeSerializer(node_named(node)).data)

    @extend_schema(request={"application/json": NodeEdit}, responses=EditedNodeSerializer)
    def patch(self, request: Request, node: str) -> Response:
        """Assign a state, a fleet, a rack or a switch.

        `in_service` also clears the node in every incident that keeps it out.
        """
        body = self.body(NodeEdit)
        state, reason = body.pop("state", None), body.pop("reason", "")
        if not (state or body):
            raise serializers.ValidationError({"state": "Give a state, fleet, rack or switch."})
        with transaction.atomic():
            warnings = _put([check_node_name(node, "node")], body, self.actor)
            found = node_named(node)
            if state:
                nodes.set_state(found, state, actor=self.actor, reason=reason)
        return Response({**NodeSerializer(found).data, "warnings": warnings})


class History(ApiView):
    @extend_schema(responses=NodeEventSerializer(many=True))
    def get(self, request: Request, node: str) -> Response:
        """Changes of state, newest first."""
        return self.page(node_named(node).events.all(), NodeEventSerializer)


class EvidencePack(Download, ApiView):
    @extend_schema(responses={(200, "application/zip"): OpenApiTypes.BINARY})
    def get(self, request: Request, node: str) -> FileResponse:
        """The node's incidents, checks and evidence as a zip file, for a hardware return."""
        pack = evidence_pack(node_named(node))
        return FileResponse(
            pack, as_attachment=True, filename=f"{node}.zip", content_type="application/zip"
        )


def _fleet(name: str | None) -> Fleet | None:
    """A misspelt fleet is refused, or it would read as one with no node to exclude."""
    fleet = Fleet.objects.filter(name=name).first() if name else None
    if name and fleet is None:
        raise serializers.ValidationError({"fleet": f"No fleet is named {name}."})
    return fleet


def _put(names: list[str], body: dict[str, Any], actor: str) -> list[str]:
    """Returns the warnings. Needs a transaction."""
    lock_history()
    fleet = ensure_fleet(body.pop("fleet")) if "fleet" in body else None
    new = placement.put_nodes(names, actor=actor, fleet=fleet, **body)
    return [new_node_warning(new)] if new else []
