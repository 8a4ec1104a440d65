"""Whether the installation is active, and activating one that was restored or copied."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.activation import activate
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.installation import why_inactive


class InstallationSerializer(serializers.Serializer):
    active = serializers.BooleanField()
    reason = serializers.CharField(allow_null=True, help_text="Why it is inactive.")


class ActivationSerializer(serializers.Serializer):
    was_inactive = serializers.BooleanField()
    nodes_to_check = serializers.ListField(
        child=serializers.CharField(), help_text="Nodes whose last command was not run."
    )


class InstallationState(ApiView):
    @extend_schema(responses=InstallationSerializer)
    def get(self, request: Request) -> Response:
        """Whether this installation deletes checkpoints, sends notifications and runs commands."""
        reason = why_inactive()
        return Response({"active": reason is None, "reason": reason})


class Activate(ApiView):
    write_role = "admin"

    @extend_schema(request=None, responses=ActivationSerializer)
    def post(self, request: Request) -> Response:
        """Activate a restored or copied installation. Work that was waiting is dropped."""
        return Response(ActivationSerializer(activate(actor=self.actor)).data)
