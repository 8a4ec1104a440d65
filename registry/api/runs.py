"""Runs, with their policies and records."""

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.models.run import Run
from registry import policies
from registry.api.lookups import RegistryView
from registry.models.policy import AcceptedFinding, RunEvent
from registry.rules.retention import MIN_KEPT
from registry.runs.deleting import delete_run
from registry.verification.acceptance import withdraw_acceptance
from registry.verification.queue import verification_lag
from trainkeep_site.core.api.fields import Body, Name, Number


class RunFilter(Body):
    fleet = Name(required=False)
    archived = serializers.BooleanField(required=False)


class RunSerializer(serializers.ModelSerializer):
    fleet = serializers.CharField(source="fleet.name")

    class Meta:
        model = Run
        fields = ["name", "fleet", "description", "demo", "game_day", "created_at", "archived_at"]


class LagSerializer(serializers.Serializer):
    pending = serializers.IntegerField(help_text="Checkpoints that wait for their first check.")
    seconds = serializers.FloatField(help_text="How long the oldest of them has waited.")


class AcceptedFindingSerializer(serializers.ModelSerializer):
    class Meta:
        model = AcceptedFinding
        fields = ["id", "key", "reason", "actor", "accepted_at"]


class RunDetail(RunSerializer):
    verification_lag = serializers.SerializerMethodField()
    accepted_findings = AcceptedFindingSerializer(many=True)

    class Meta(RunSerializer.Meta):
        fields = [*RunSerializer.Meta.fields, "verification_lag", "accepted_findings"]

    @extend_schema_field(LagSerializer)
    def get_verification_lag(self, run: Run) -> dict[str, float]:
        return vars(verification_lag(run))


class PolicySerializer(Body):
    accept_pending = serializers.BooleanField()
    allow_quarantined_nodes = serializers.BooleanField()
    restore_bytes_per_second_per_node = serializers.IntegerField(min_value=0, max_value=2**50)
    restore_stagger_seconds = Number(min_value=0, max_value=3600)
    keep_last = serializers.IntegerField(min_value=MIN_KEPT, max_value=1_000_000)
    keep_days = serializers.IntegerField(min_value=0, max_value=36_500)
    delete_enabled = serializers.BooleanField()
    grace_seconds = serializers.IntegerField(min_value=0, max_value=365 * 86_400)
    copy_to = serializers.CharField(
        max_length=700, allow_blank=True, help_text="An s3:// prefix to copy checkpoints on to."
    )
    copy_every_seconds = serializers.IntegerField(min_value=0, max_value=365 * 86_400)
    copy_bytes_per_second = serializers.IntegerField(min_value=0, max_value=2**50)
    copy_keep_last = serializers.IntegerField(min_value=1, max_value=10_000)


class DeletionQuery(Body):
    files = serializers.BooleanField(required=False, help_text="Remove its checkpoints' files too.")


class RunEventSerializer(serializers.ModelSerializer):
    class Meta:
        model = RunEvent
        fields = ["at", "actor", "kind", "checkpoint", "text"]


class Runs(RegistryView):
    @extend_schema(
        parameters=[RunFilter],
        responses=RunSerializer(many=True),
    )
    def get(self, request: Request) -> Response:
        rows = self.visible(Run.objects.select_related("fleet"), "name")
        filters = self.query(RunFilter)
        if fleet := filters.get("fleet"):
            rows = rows.filter(fleet__name=fleet)
        if "archived" in filters:
            rows = rows.filter(archived_at__isnull=not filters["archived"])
        return self.page(rows, RunSerializer)


class OneRun(RegistryView):
    write_role = "admin"

    @extend_schema(responses=RunDetail)
    def get(self, request: Request, run: str) -> Response:
        return Response(RunDetail(self.run_named(run)).data)

    @extend_schema(parameters=[DeletionQuery], responses={202: RunSerializer, 204: None})
    def delete(self, request: Request, run: str) -> Response:
        """Delete its records. With `files`, it stays in the archive until workers remove them."""
        found = self.run_named(run)
        if delete_run(found, actor=self.actor, **self.query(DeletionQuery)):
            return Response(status=204)
        return Response(RunSerializer(found).data, 202)


class Policy(RegistryView):
    @extend_schema(responses=PolicySerializer)
    def get(self, request: Request, run: str) -> Response:
        """How the run resumes and what it keeps."""
        return Response(PolicySerializer(policies.policy_of(self.run_named(run))).data)

    @extend_schema(request=PolicySerializer, responses=PolicySerializer)
    def patch(self, request: Request, run: str) -> Response:
        changes = self.body(PolicySerializer, partial=True)
        policy = policies.update_policy(self.run_named(run), actor=self.actor, **changes)
        return Response(PolicySerializer(policy).data)


class Events(RegistryView):
    @extend_schema(responses=RunEventSerializer(many=True))
    def get(self, request: Request, run: str) -> Response:
        """Overrides, pins, accepted findings, policy changes and deletions, newest first."""
        return self.page(self.run_named(run).events.all(), RunEventSerializer)


class OneAcceptance(RegistryView):
    @extend_schema(responses={204: None})
    def delete(self, request: Request, run: str, id: int) -> Response:
        """Make an accepted finding count again."""
        accepted = get_object_or_404(self.run_named(run).accepted_findings, id=id)
        withdraw_acceptance(accepted, actor=self.actor)
        return Response(status=204)
