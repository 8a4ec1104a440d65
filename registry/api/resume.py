"""The resume point, its override, and the taint that moves it."""

import uuid
from typing import Any

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.fleet.inventory import node_names
from kb.models.incident import Incident
from registry import policies, taint
from registry.api.checkpoint_serializers import CheckpointSerializer
from registry.api.lookups import RegistryView
from registry.models.checkpoint import Checkpoint, Copy, Tier
from registry.models.taint import TaintScope
from registry.resume import resume_point
from registry.resume.answer import Resume
from registry.rules.resume import Outcome
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Hosts, Id


class Allocation(Body):
    nodes = Hosts(required=False, help_text="Where the job is about to run.")


class SourceSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    uri = serializers.CharField()
    tier = serializers.ChoiceField(Tier.choices)
    hosts = serializers.DictField(child=serializers.CharField())


class SkippedSerializer(serializers.Serializer):
    id = serializers.UUIDField(source="checkpoint.id")
    step = serializers.IntegerField(source="checkpoint.step")
    uri = serializers.CharField(source="checkpoint.uri")
    reason = serializers.CharField(
        help_text="A status, `tainted`, `drill_failed`, `base_unusable`, `weights_only` or "
        "`overridden`."
    )
    detail = serializers.CharField()
    only_likely = serializers.BooleanField(help_text="Accepting its findings would clear it.")


class RestoreSerializer(serializers.Serializer):
    bytes_per_second = serializers.IntegerField(allow_null=True, help_text="For each node.")
    delay_seconds = serializers.DictField(child=serializers.FloatField())


class IncidentTitleSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    title = serializers.CharField()


class AwaitingConfirmationSerializer(serializers.Serializer):
    incidents = IncidentTitleSerializer(many=True)
    rollback_hours = serializers.FloatField()
    gpu_hours = serializers.FloatField()
    fallback = CheckpointSerializer(allow_null=True, help_text="Where the rollback would lead.")


class ResumeSerializer(serializers.Serializer):
    outcome = serializers.ChoiceField(list(Outcome))
    checkpoint = CheckpointSerializer(allow_null=True, help_text="Its `uri` is the copy to read.")
    copy = SourceSerializer(allow_null=True)
    bases = CheckpointSerializer(many=True, help_text="What it builds on, oldest first.")
    skipped = SkippedSerializer(many=True)
    skipped_more = serializers.BooleanField()
    exclude_nodes = serializers.ListField(child=serializers.CharField())
    restore = RestoreSerializer()
    check_on_load = serializers.BooleanField()
    overridden = serializers.BooleanField()
    abandoned = CheckpointSerializer(allow_null=True)
    warnings = serializers.ListField(child=serializers.CharField())
    awaiting_confirmation = AwaitingConfirmationSerializer(
        allow_null=True, help_text="Set if the outcome is `undecided` until on-call decides."
    )


class NewOverride(Body):
    checkpoint = Id()
    reason = serializers.CharField(max_length=10_000)


class TaintSerializer(serializers.ModelSerializer):
    runs = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = TaintScope
        fields = [
            "approval", "confirmed_by", "faulty_attempt", "checkpoint_count", "gpu_hours",
            "rollback_hours", "runs",
        ]  # fmt: skip


def _at(checkpoint: Checkpoint, copy: Copy) -> Checkpoint:
    """Return the checkpoint with the location of the copy to read."""
    checkpoint.uri = copy.uri
    return checkpoint


def _respond(answer: Resume) -> Response:
    shown: dict[str, Any] = {**vars(answer), "bases": [_at(*source) for source in answer.bases]}
    if answer.checkpoint and answer.copy:
        shown["checkpoint"] = _at(answer.checkpoint, answer.copy)
    return Response(ResumeSerializer(shown).data)


class ResumePoint(RegistryView):
    write_role = "viewer"
    # Every node of a restarting job may ask at once, with one token.
    throttle_classes = ()

    @extend_schema(parameters=[Allocation], responses=ResumeSerializer)
    def get(self, request: Request, run: str) -> Response:
        """The newest safe checkpoint, and why each newer one was skipped."""
        return self._answer(run, self.query(Allocation))

    @extend_schema(request=Allocation, responses=ResumeSerializer)
    def post(self, request: Request, run: str) -> Response:
        """The same, for a list of nodes too long for a URL. It changes nothing."""
        return self._answer(run, self.body(Allocation))

    def _answer(self, run: str, given: dict[str, Any]) -> Response:
        return _respond(resume_point(self.find_run(run), node_names(given.get("nodes", []))))


class Override(RegistryView):
    @extend_schema(request=NewOverride, responses=ResumeSerializer)
    def put(self, request: Request, run: str) -> Response:
        """Resume from a safe checkpoint of your choice, until training has saved a new one."""
        found, given = self.run_named(run), self.body(NewOverride)
        checkpoint = self.checkpoint_in_body(given["checkpoint"])
        policies.override_resume(found, checkpoint, reason=given["reason"], actor=self.actor)
        return _respond(resume_point(found))

    @extend_schema(responses={200: ResumeSerializer})
    def delete(self, request: Request, run: str) -> Response:
        found = self.run_named(run)
        policies.clear_override(found, actor=self.actor)
        return _respond(resume_point(found))


class IncidentTaint(ApiView):
    @extend_schema(responses=TaintSerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """How far a standing `sdc` or `numerics` incident reaches, and at what cost."""
        return Response(TaintSerializer(get_object_or_404(TaintScope, incident=id)).data)


class ConfirmTaint(ApiView):
    @extend_schema(request=None, responses=TaintSerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Confirm taint that trainkeep raised by itself, so that starts roll back past it."""
        scope = taint.confirm(get_object_or_404(Incident, id=id), actor=self.actor)
        return Response(TaintSerializer(scope).data)
