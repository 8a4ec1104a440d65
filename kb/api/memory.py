"""Learning from an incident: those like it, and its postmortem."""

import uuid

from django.http import HttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.incident_view import IncidentView
from kb.exports.postmortem import postmortem
from kb.search.similar import similar_to
from trainkeep_site.core.api.downloads import Download


class SimilarSerializer(serializers.Serializer):
    id = serializers.UUIDField(source="incident.id")
    title = serializers.CharField(source="incident.title")
    cause = serializers.CharField(source="incident.cause")
    occurred_at = serializers.DateTimeField(source="incident.occurred_at")
    root_cause = serializers.CharField(source="incident.root_cause", allow_blank=True)
    recovery_action = serializers.CharField(source="incident.recovery_action", allow_blank=True)
    remedy = serializers.CharField(source="incident.remedy", allow_blank=True)
    reasons = serializers.ListField(child=serializers.CharField())


class SimilarIncidents(IncidentView):
    # The response includes other runs' incidents.
    run_scoped = False

    @extend_schema(responses=SimilarSerializer(many=True))
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """The incidents most like this one, and what resolved them."""
        found = SimilarSerializer(similar_to(self.incident(id)), many=True)
        return Response({"results": found.data, "next": None})


class Postmortem(Download, IncidentView):
    @extend_schema(responses={(200, "text/markdown"): OpenApiTypes.STR})
    def get(self, request: Request, id: uuid.UUID) -> HttpResponse:
        return HttpResponse(
            postmortem(self.incident(id)),
            content_type="text/markdown; charset=utf-8",
            headers={"Content-Disposition": f'attachment; filename="postmortem-{id}.md"'},
        )
