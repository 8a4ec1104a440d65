"""A run's starts and stops."""

import uuid

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.lookups import RegistryView
from registry.attempts import recording
from registry.models.attempt import Attempt
from trainkeep_site.core.api.fields import Body, Document, Hosts, Id, Name, Time

_MAX_DEVICES = 10_000_000


class AttemptEdit(Body):
    nodes = Hosts(required=False)
    resumed_from = Id(required=False, allow_null=True)
    weights_from = Id(
        required=False,
        allow_null=True,
        help_text="The checkpoint from which only the weights were loaded.",
    )
    gpus = serializers.IntegerField(
        required=False, allow_null=True, min_value=0, max_value=_MAX_DEVICES
    )
    world_size = serializers.IntegerField(
        required=False, allow_null=True, min_value=1, max_value=_MAX_DEVICES
    )
    training_at = Time(required=False, allow_null=True, help_text="When its first step began.")
    ended_at = Time(required=False)
    reason = serializers.ChoiceField(
        Attempt.Reason.values, required=False, help_text="`lost` if it does not know why it ended."
    )
    environment = Document(required=False, help_text="Added to what is on record.")


class NewAttempt(AttemptEdit):
    id = Id(required=False)
    nodes = Hosts()
    fleet = Name(required=False, allow_null=True, help_text="For a run that is new.")
    queued_at = Time(required=False, allow_null=True)
    allocated_at = Time(required=False, allow_null=True, help_text="When it got its nodes.")
    started_at = Time(required=False, allow_null=True)
    clock_offset_seconds = serializers.FloatField(
        required=False,
        allow_null=True,
        min_value=-1e12,
        max_value=1e12,
        help_text="The server's clock minus the node's, if measured. Send times already corrected.",
    )


class AttemptSerializer(serializers.ModelSerializer):
    run = serializers.CharField(source="run.name")
    resumed_from = serializers.SerializerMethodField()
    weights_from = serializers.SerializerMethodField()
    reason = serializers.CharField(help_text="Empty while it runs. `lost` if nobody knows why.")
    slurm_state = serializers.CharField(source="allocation.state", allow_null=True)
    environment = serializers.DictField()

    class Meta:
        model = Attempt
        fields = [
            "id", "run", "implicit", "resumed_from", "weights_from", "node_count", "gpus",
            "world_size", "queued_at", "allocated_at", "started_at", "training_at", "last_seen_at",
            "ended_at", "reason", "slurm_state", "clock_offset_seconds", "environment",
        ]  # fmt: skip

    def get_resumed_from(self, attempt: Attempt) -> uuid.UUID | None:
        return None if attempt.weights_only else attempt.parent_id

    def get_weights_from(self, attempt: Attempt) -> uuid.UUID | None:
        return attempt.parent_id if attempt.weights_only else None


class AttemptDetail(AttemptSerializer):
    nodes = serializers.SerializerMethodField()

    class Meta(AttemptSerializer.Meta):
        fields = [*AttemptSerializer.Meta.fields, "nodes"]

    @extend_schema_field({"type": "array", "items": {"type": "string"}})
    def get_nodes(self, attempt: Attempt) -> list[str]:
        return sorted(attempt.nodes.values_list("name", flat=True))


class Attempts(RegistryView):
    write_role = "trainer"
    ordering = ("-started_at",)

    @extend_schema(responses=AttemptSerializer(many=True))
    def get(self, request: Request, run: str) -> Response:
        """A run's attempts, newest first."""
        attempts = self.run_named(run).attempts.select_related("allocation")
        return self.page(attempts, AttemptSerializer)

    @extend_schema(
        request=NewAttempt,
        responses={200: AttemptDetail, 201: AttemptDetail},
    )
    def post(self, request: Request, run: str) -> Response:
        """Report a start. Earlier attempts that never reported their end are closed as `lost`."""
        self.require_run(run)
        given = self.body(NewAttempt)
        self.require_checkpoints(given.get("resumed_from"), given.get("weights_from"))
        attempt, created = recording.start_attempt(run, **given)
        return Response(AttemptDetail(attempt).data, 201 if created else 200)


class OneAttempt(RegistryView):
    write_role = "trainer"

    @extend_schema(responses=AttemptDetail)
    def get(self, request: Request, run: str, id: uuid.UUID) -> Response:
        attempt = get_object_or_404(self.run_named(run).attempts, id=id)
        return Response(AttemptDetail(attempt).data)

    @extend_schema(request=AttemptEdit, responses=AttemptDetail)
    def patch(self, request: Request, run: str, id: uuid.UUID) -> Response:
        """Report how it ended, or what it really loaded."""
        get_object_or_404(self.run_named(run).attempts, id=id)
        changes = self.body(AttemptEdit)
        self.require_checkpoints(changes.get("resumed_from"), changes.get("weights_from"))
        return Response(AttemptDetail(recording.update_attempt(id, **changes)).data)
