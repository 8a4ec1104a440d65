"""Nodes: their states, their history, and the evidence for sending one back."""

from django.db import transaction
from django.http import FileResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.lookups import node_named
from kb.exports.evidence_pack import evidence_pack
from kb.fleet import nodes
from kb.fleet.inventory import ensure_fleet, ensure_nodes
from kb.models.fleet import Fleet, Node, NodeEvent
from trainkeep import hostlist
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.downloads import Download
from trainkeep_site.core.api.fields import Body, Name, Text
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import check_node_name


class FleetFilter(Body):
    fleet = Name(required=False)


class NodeFilter(FleetFilter):
    state = serializers.ChoiceField(Node.State.values, required=False)


class NodeEdit(Body):
    state = serializers.ChoiceField(Node.State.values)
    reason = Text(max_length=2_000)
    fleet = Name(required=False, help_text="Where a node that is not yet known belongs.")


class NodeSerializer(serializers.ModelSerializer):
    fleet = serializers.StringRelatedField()  # type: ignore[var-annotated]

    class Meta:
        model = Node
        exclude = ["id"]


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
        if fleet := _fleet(query.get("fleet")):
            found = found.filter(fleet=fleet)
        if "state" in query:
            found = found.filter(state=query["state"])
        return self.page(found, NodeSerializer)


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

    @extend_schema(request={"application/json": NodeEdit}, responses=NodeSerializer)
    def patch(self, request: Request, node: str) -> Response:
        """Assign a state. `in_service` also clears the node in every incident that keeps it out."""
        body = self.body(NodeEdit)
        with transaction.atomic():
            lock_history()
            found = Node.objects.filter(name=check_node_name(node, "node")).first()
            found = found or ensure_nodes([node], ensure_fleet(body.get("fleet")))[0]
            nodes.set_state(found, body["state"], actor=self.actor, reason=body.get("reason", ""))
        return Response(NodeSerializer(found).data)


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
