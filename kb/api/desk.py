"""Who has an incident in hand, and taking back a comment or an attachment."""

import uuid

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb import assignments, retractions
from kb.api.incident_view import IncidentView
from kb.models.assignment import Assignment
from kb.models.evidence import Evidence
from kb.models.incident import TimelineEntry
from trainkeep_site.core.api.fields import Body, Name


class AssignmentSerializer(serializers.ModelSerializer):
    class Meta:
        model = Assignment
        fields = ["incident", "owner", "acknowledged_at", "acknowledged_by"]


class NewOwner(Body):
    owner = Name(allow_blank=True, allow_null=True, help_text="A user's name, or null for nobody.")


class Acknowledge(IncidentView):
    @extend_schema(request=None, responses=AssignmentSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Say that someone is on it. Its pages stop, and the caller owns it if nobody does."""
        assignment, _ = assignments.acknowledge(self.incident(id), actor=self.actor)
        return Response(AssignmentSerializer(assignment).data)


class Owner(IncidentView):
    @extend_schema(request=NewOwner, responses=AssignmentSerializer)
    def put(self, request: Request, id: uuid.UUID) -> Response:
        """Hand the incident to a user."""
        incident, owner = self.incident(id), self.body(NewOwner)["owner"] or ""
        assignment = assignments.assign(incident, owner, actor=self.actor)
        return Response(AssignmentSerializer(assignment).data)


class OneComment(IncidentView):
    write_role = "trainer"

    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: uuid.UUID, comment: uuid.UUID) -> Response:
        """Remove a comment of one's own. The timeline records that it was removed."""
        entry = get_object_or_404(TimelineEntry, incident=self.incident(id), id=comment)
        retractions.remove_comment(entry, caller=request.user)
        return Response(status=204)


class OneAttachment(IncidentView):
    write_role = "trainer"

    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: uuid.UUID, evidence: uuid.UUID) -> Response:
        """Remove evidence of one's own. The timeline keeps its title and digest."""
        found = get_object_or_404(Evidence, incident=self.incident(id), id=evidence)
        retractions.remove_evidence(found, caller=request.user)
        return Response(status=204)
