"""The signatures that users add to diagnosis."""

import uuid

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb import signatures
from kb.models.incident import Incident
from kb.models.signature import UserSignature
from trainkeep.causes import CAUSES
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Id


class SignatureEdit(Body):
    name = serializers.CharField(max_length=150)
    pattern = serializers.CharField(trim_whitespace=False, help_text="RE2, for one line of a log.")
    cause = serializers.ChoiceField(list(CAUSES))
    advice = serializers.CharField(required=False, allow_blank=True)
    enabled = serializers.BooleanField(required=False)


class NewSignature(SignatureEdit):
    id = Id(required=False)
    incident = Id(required=False, help_text="The incident that it was taken from.")


class SignatureSerializer(serializers.ModelSerializer):
    class Meta:
        model = UserSignature
        exclude = ["request_digest"]


class SignatureTrial(Body):
    pattern = serializers.CharField(required=False, trim_whitespace=False)
    line = serializers.CharField(required=False, help_text="A line to make a pattern from.")


class SignatureMatch(serializers.Serializer):
    incident = serializers.UUIDField(source="incident.id")
    title = serializers.CharField(source="incident.title")
    cause = serializers.CharField(source="incident.cause")
    occurred_at = serializers.DateTimeField(source="incident.occurred_at")
    evidence = serializers.UUIDField(source="evidence_id")
    line = serializers.IntegerField()
    text = serializers.CharField()


class SignatureMatches(serializers.Serializer):
    pattern = serializers.CharField()
    results = SignatureMatch(many=True)
    logs_searched = serializers.IntegerField()
    complete = serializers.BooleanField()


class Signatures(ApiView):
    ordering = ("name",)

    @extend_schema(responses=SignatureSerializer(many=True))
    def get(self, request: Request) -> Response:
        return self.page(UserSignature.objects.all(), SignatureSerializer)

    @extend_schema(
        request=NewSignature, responses={200: SignatureSerializer, 201: SignatureSerializer}
    )
    def post(self, request: Request) -> Response:
        """Add a signature. It applies to logs diagnosed from now on."""
        body = self.body(NewSignature)
        if "incident" in body:
            body["incident"] = Incident.objects.filter(id=body["incident"]).first()
            if body["incident"] is None:
                raise serializers.ValidationError({"incident": "No incident has this id."})
        row, created = signatures.create_signature(actor=self.actor, **body)
        return Response(SignatureSerializer(row).data, 201 if created else 200)


class OneSignature(ApiView):
    @extend_schema(responses=SignatureSerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        return Response(SignatureSerializer(get_object_or_404(UserSignature, id=id)).data)

    @extend_schema(request=SignatureEdit, responses=SignatureSerializer)
    def patch(self, request: Request, id: uuid.UUID) -> Response:
        row, changes = get_object_or_404(UserSignature, id=id), self.body(SignatureEdit, True)
        return Response(SignatureSerializer(signatures.update_signature(row, **changes)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, id: uuid.UUID) -> Response:
        signatures.delete_signature(get_object_or_404(UserSignature, id=id))
        return Response(status=204)


class TrySignature(ApiView):
    write_role = "viewer"

    @extend_schema(request=SignatureTrial, responses=SignatureMatches)
    def post(self, request: Request) -> Response:
        """The past incidents whose logs hold a pattern, or lines like a given one."""
        body = self.body(SignatureTrial)
        if len(body) != 1:
            raise serializers.ValidationError({"pattern": "Give either a pattern or a line."})
        pattern = body.get("pattern") or signatures.suggest_pattern(body["line"])
        matches = signatures.matching_incidents(pattern)
        return Response(SignatureMatches({"pattern": pattern, **vars(matches)}).data)


class MissSerializer(serializers.Serializer):
    pattern = serializers.CharField(help_text="Offered as the pattern of a new signature.")
    cause = serializers.CharField(help_text="The one that people most often gave it.")
    line = serializers.CharField()
    evidence = serializers.UUIDField()
    last_seen = serializers.DateTimeField()
    incidents = serializers.ListField(child=serializers.UUIDField())


class UnknownErrors(ApiView):
    @extend_schema(responses=MissSerializer(many=True))
    def get(self, request: Request) -> Response:
        """Errors that recur and that no signature matches, the most frequent first."""
        found = MissSerializer(signatures.recurring_misses(), many=True)
        return Response({"results": found.data, "next": None})
