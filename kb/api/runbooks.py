"""What to do about each cause."""

from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb import runbooks
from kb.models.runbook import Runbook
from trainkeep.causes import CAUSES
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Text


class RunbookSerializer(serializers.ModelSerializer):
    class Meta:
        model = Runbook
        exclude = ["id"]


class RunbookEdit(Body):
    text = Text(required=True, help_text="Blank brings back the text that ships with trainkeep.")
    version = serializers.IntegerField(
        min_value=0, required=False, help_text="The version that was edited. An old one gets 409."
    )


class Runbooks(ApiView):
    @extend_schema(responses=RunbookSerializer(many=True))
    def get(self, request: Request) -> Response:
        found = RunbookSerializer(runbooks.all_runbooks(), many=True)
        return Response({"results": found.data, "next": None})


class OneRunbook(ApiView):
    @extend_schema(responses=RunbookSerializer)
    def get(self, request: Request, cause: str) -> Response:
        return Response(RunbookSerializer(runbooks.runbook_for(_known(cause))).data)

    @extend_schema(request=RunbookEdit, responses=RunbookSerializer)
    def put(self, request: Request, cause: str) -> Response:
        saved = runbooks.save_runbook(_known(cause), actor=self.actor, **self.body(RunbookEdit))
        return Response(RunbookSerializer(saved).data)


class Revisions(ApiView):
    ordering = ("-version",)

    @extend_schema(responses=RunbookSerializer(many=True))
    def get(self, request: Request, cause: str) -> Response:
        """Every saved revision, newest first."""
        return self.page(Runbook.objects.filter(cause=_known(cause)), RunbookSerializer)


def _known(cause: str) -> str:
    if cause not in CAUSES:
        raise Http404(f"The causes are: {', '.join(CAUSES)}.")
    return cause
