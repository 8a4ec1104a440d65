"""Putting spares into service."""

import uuid
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.incident_view import IncidentView
from kb.api.lookups import fleet_named, node_named
from registry.reliability import swaps
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Id, Name, Text


class NewSwap(Body):
    id = Id(required=False)
    node = Name(required=False, help_text="The node that fails. By default, the only one named.")
    spare = Name(required=False, help_text="By default, the ready spare that has waited longest.")


class NewNodeSwap(NewSwap):
    node: Any = None
    reason = Text(max_length=2_000)


class NewRotation(NewSwap):
    node = Name(help_text="The node in service that becomes a spare.")


class SwapSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    incident = serializers.UUIDField(source="incident_id", allow_null=True)
    node = serializers.CharField(source="node.name")
    spare = serializers.CharField(source="spare.name")
    at = serializers.DateTimeField()
    actor = serializers.CharField()


class Swaps(IncidentView):
    ordering = ("-at", "-id")

    @extend_schema(responses=SwapSerializer(many=True))
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """The spares that were swapped in for this incident."""
        return self.page(self.incident(id).swaps.select_related("node", "spare"), SwapSerializer)

    @extend_schema(request=NewSwap, responses={200: SwapSerializer, 201: SwapSerializer})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Send a node of the incident to repair, and put a ready spare in service."""
        swap, new = swaps.swap_in_spare(self.incident(id), actor=self.actor, **self.body(NewSwap))
        return Response(SwapSerializer(swap).data, status=201 if new else 200)


class NodeSwaps(ApiView):
    @extend_schema(request=NewNodeSwap, responses={200: SwapSerializer, 201: SwapSerializer})
    def post(self, request: Request, node: str) -> Response:
        """Send this node to repair, and put a ready spare in service."""
        swap, new = swaps.swap_out_node(
            node_named(node), actor=self.actor, **self.body(NewNodeSwap)
        )
        return Response(SwapSerializer(swap).data, status=201 if new else 200)


class Rotations(ApiView):
    @extend_schema(request=NewRotation, responses={200: SwapSerializer, 201: SwapSerializer})
    def post(self, request: Request, fleet: str) -> Response:
        """Put a spare in service, and reserve a working node in its place."""
        swap, new = swaps.rotate_spare(
            fleet_named(fleet), actor=self.actor, **self.body(NewRotation)
        )
        return Response(SwapSerializer(swap).data, status=201 if new else 200)
