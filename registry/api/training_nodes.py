"""The nodes that jobs train on, and when each was last tested."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.drills.training_nodes import Test, TrainingNodes
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Name


class TrainingNodeFilter(Body):
    fleet = Name(required=False)
    never = serializers.ChoiceField(
        Test.values, required=False, help_text="Only the nodes that have never had this test."
    )


class TrainingNodeSerializer(serializers.Serializer):
    name = serializers.CharField()
    fleet = serializers.CharField()
    state = serializers.CharField()
    last_started_at = serializers.DateTimeField(help_text="Of the last attempt that ran on it.")
    last_double_run_at = serializers.DateTimeField(allow_null=True)
    last_drill_at = serializers.DateTimeField(allow_null=True)
    last_selfcheck_at = serializers.DateTimeField(allow_null=True)


class TrainingNodeList(ApiView):
    ordering = ("name",)

    @extend_schema(parameters=[TrainingNodeFilter], responses=TrainingNodeSerializer(many=True))
    def get(self, request: Request) -> Response:
        """The nodes that jobs have trained on, and when each last passed or failed a test."""
        wanted = self.query(TrainingNodeFilter)
        nodes = TrainingNodes(wanted.get("fleet", ""))
        listed = self.paginate_queryset(nodes.listed(wanted.get("never", "")))
        rows = TrainingNodeSerializer(nodes.describe(listed or []), many=True)
        return self.get_paginated_response(rows.data)
