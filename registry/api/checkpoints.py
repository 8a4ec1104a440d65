import uuid
from typing import Any

from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.checkpoint_serializers import (
    CheckpointSerializer,
    CopySerializer,
    FileSerializer,
    NewCheckpoint,
)
from registry.api.lookups import RegistryView
from registry.checkpoints import pins
from registry.checkpoints.registering import register_checkpoint
from registry.models.checkpoint import Checkpoint, DrillState, Status
from registry.retention.releasing import set_released
from registry.verification.criteria import accept_finding
from registry.verification.queue import request_verification, verification_progress
from trainkeep_site.core.api.fields import Body, Id, Name, Step
from trainkeep_site.core.errors import Conflict


class CheckpointReceipt(serializers.Serializer):
    id = serializers.UUIDField()
    status = serializers.ChoiceField(Status.choices)


class CheckpointFilter(Body):
    run = Name(required=False)
    attempt = Id(required=False)
    step = Step(required=False)
    status = serializers.ChoiceField(Status.choices, required=False)
    drill = serializers.ChoiceField(DrillState.choices, required=False)
    tainted = serializers.BooleanField(required=False)
    pinned = serializers.BooleanField(required=False)


class CheckpointDetail(CheckpointSerializer):
    files = FileSerializer(many=True, source="manifest.files")
    copies = CopySerializer(many=True)
    tainted_by = serializers.SerializerMethodField(help_text="The ids of the incidents.")
    same_contents = serializers.SerializerMethodField(
        help_text="The ids of the run's other checkpoints that have the same bytes."
    )
    verifying = serializers.SerializerMethodField(help_text="The share read, during a check.")

    class Meta(CheckpointSerializer.Meta):
        fields = [
            *CheckpointSerializer.Meta.fields,
            "files",
            "copies",
            "tainted_by",
            "same_contents",
            "verifying",
        ]

    @extend_schema_field({"type": "array", "items": {"type": "string", "format": "uuid"}})
    def get_tainted_by(self, checkpoint: Checkpoint) -> list[uuid.UUID]:
        return list(checkpoint.taints.values_list("incident_id", flat=True))

    @extend_schema_field({"type": "array", "items": {"type": "string", "format": "uuid"}})
    def get_same_contents(self, checkpoint: Checkpoint) -> list[uuid.UUID]:
        same = checkpoint.run.checkpoints.filter(contents=checkpoint.contents).exclude(contents="")
        return list(same.exclude(id=checkpoint.id).values_list("id", flat=True)[:100])

    def get_verifying(self, checkpoint: Checkpoint) -> float | None:
        return verification_progress(checkpoint)


class CheckpointEdit(Body):
    pinned = serializers.BooleanField(required=False)
    released = serializers.BooleanField(
        required=False, help_text="Lets retention delete it, though it is final or suspect."
    )


class Acceptance(Body):
    key = serializers.CharField(max_length=10_000)
    reason = serializers.CharField(max_length=10_000)


def _registered(checkpoint: Checkpoint, status: int) -> Response:
    return Response({"id": str(checkpoint.id), "status": checkpoint.status}, status)


class Checkpoints(RegistryView):
    write_role = "trainer"
    ordering = Checkpoint.NEWEST_FIRST

    @extend_schema(
        operation_id="checkpoints_list",
        parameters=[CheckpointFilter],
        responses=CheckpointSerializer(many=True),
    )
    def get(self, request: Request) -> Response:
        """Checkpoints, newest first."""
        filters: dict[str, Any] = self.query(CheckpointFilter)
        rows = self.visible(Checkpoint.objects.prefetch_related("run"))
        if "run" in filters:
            run = self.find_run(filters.pop("run"))
            rows = run.checkpoints.all() if run else rows.none()
        return self.page(rows.filter(**filters), CheckpointSerializer)

    @extend_schema(
        request=NewCheckpoint,
        responses={200: CheckpointReceipt, 201: CheckpointReceipt},
    )
    def post(self, request: Request) -> Response:
        """Register a finished checkpoint. The same body again gives 200 and the same id."""
        given = self.body(NewCheckpoint)
        self.require_run(given["run"])
        self.require_checkpoints(given.get("base"))
        checkpoint, created = register_checkpoint(**given)
        return _registered(checkpoint, 201 if created else 200)


class OneCheckpoint(RegistryView):
    @extend_schema(responses=CheckpointDetail)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        return Response(CheckpointDetail(self.checkpoint_with(id)).data)

    @extend_schema(request=CheckpointEdit, responses=CheckpointDetail)
    def patch(self, request: Request, id: uuid.UUID) -> Response:
        """Pin it, so that retention keeps it, or release it, so that retention may delete it."""
        checkpoint, changes = self.checkpoint_with(id), self.body(CheckpointEdit)
        if "pinned" in changes:
            pins.set_pinned(checkpoint, changes["pinned"], actor=self.actor)
        if "released" in changes:
            set_released(checkpoint, changes["released"], actor=self.actor)
        return Response(CheckpointDetail(checkpoint).data)


class Verify(RegistryView):
    write_role = "trainer"

    @extend_schema(request=None, responses={202: CheckpointReceipt})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Verify it again. Its status is unchanged until the verification ends."""
        checkpoint = self.checkpoint_with(id)
        if not request_verification(checkpoint) and checkpoint.status != Status.DELETED:
            raise Conflict("No worker can read it: its copies lie on nodes, which check their own.")
        return _registered(checkpoint, 202)


class Accept(RegistryView):
    @extend_schema(request=Acceptance, responses={202: CheckpointReceipt})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Accept a finding as harmless for the run.

        Checkpoints that it marked corrupt are verified again.
        """
        checkpoint = self.checkpoint_with(id)
        accept_finding(checkpoint, actor=self.actor, **self.body(Acceptance))
        return _registered(checkpoint, 202)
