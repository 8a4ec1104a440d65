import uuid
from typing import Any

from django.core.exceptions import PermissionDenied
from django.db import transaction
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.checkpoint_serializers import (
    CheckpointSerializer,
    CopySerializer,
    FileSerializer,
    Metrics,
    NewCheckpoint,
)
from registry.api.lookups import RegistryView
from registry.api.metric_pages import sorted_page
from registry.api.resume_checks import ResumeCheckSerializer
from registry.checkpoints import listing, pins
from registry.checkpoints.metrics import record_metrics
from registry.checkpoints.registering import register_checkpoint
from registry.drills import resume_checks
from registry.models.checkpoint import Checkpoint, DrillState, Status
from registry.retention.releasing import set_released
from registry.verification.acceptance import accept_findings
from registry.verification.queue import request_verification, verification_progress
from trainkeep_site.core import authority
from trainkeep_site.core.api.fields import Body, Id, Name, Step
from trainkeep_site.core.errors import Conflict


class CheckpointReceipt(serializers.Serializer):
    id = serializers.UUIDField()
    status = serializers.ChoiceField(Status.choices)


class CheckpointFilter(Body):
    run = Name(required=False)
    attempt = Id(required=False)
    step = Step(required=False)
    step_min = Step(required=False, source="step__gte")
    step_max = Step(required=False, source="step__lte")
    status = serializers.ChoiceField(Status.choices, required=False)
    drill = serializers.ChoiceField(DrillState.choices, required=False)
    tainted = serializers.BooleanField(required=False)
    pinned = serializers.BooleanField(required=False)
    metrics = serializers.CharField(required=False, help_text="Such as `loss<2,accuracy>=0.9`.")
    ordering = serializers.CharField(
        required=False,
        help_text="`metrics.NAME`, or `-metrics.NAME` downwards. Those that lack it come last.",
    )


class CheckpointDetail(CheckpointSerializer):
    files = FileSerializer(many=True, source="manifest.files")
    copies = CopySerializer(many=True)
    tainted_by = serializers.SerializerMethodField(help_text="The ids of the incidents.")
    same_contents = serializers.SerializerMethodField(
        help_text="The ids of the run's other checkpoints that have the same bytes."
    )
    verifying = serializers.SerializerMethodField(help_text="The share read, during a check.")
    resume_checks = serializers.SerializerMethodField(
        help_text="What its run's latest resumes from it found, newest first."
    )

    class Meta(CheckpointSerializer.Meta):
        fields = [
            *CheckpointSerializer.Meta.fields,
            "files",
            "copies",
            "tainted_by",
            "same_contents",
            "verifying",
            "resume_checks",
        ]

    @extend_schema_field({"type": "array", "items": {"type": "string", "format": "uuid"}})
    def get_tainted_by(self, checkpoint: Checkpoint) -> list[uuid.UUID]:
        return list(checkpoint.taints.values_list("incident_id", flat=True))

    @extend_schema_field({"type": "array", "items": {"type": "string", "format": "uuid"}})
    def get_same_contents(self, checkpoint: Checkpoint) -> list[uuid.UUID]:
        same = checkpoint.run.checkpoints.filter(contents=checkpoint.contents).exclude(contents="")
        return list(same.exclude(id=checkpoint.id).values_list("id", flat=True)[:100])

    @extend_schema_field(ResumeCheckSerializer(many=True))
    def get_resume_checks(self, checkpoint: Checkpoint) -> Any:
        # The caller's token may not reach other runs.
        own = resume_checks.checks_of(checkpoint).filter(attempt__run=checkpoint.run_id)
        return ResumeCheckSerializer(own[: resume_checks.SHOWN], many=True).data

    def get_verifying(self, checkpoint: Checkpoint) -> float | None:
        return verification_progress(checkpoint)


class CheckpointEdit(Body):
    metrics = Metrics(required=False, help_text="Added to those that it has. Null removes one.")
    pinned = serializers.BooleanField(required=False)
    released = serializers.BooleanField(
        required=False, help_text="Lets retention delete it, though it is final or suspect."
    )


class Acceptance(Body):
    key = serializers.CharField(
        max_length=10_000, required=False, help_text="By default, all that are only likely."
    )
    reason = serializers.CharField(max_length=10_000)


class AcceptanceReceipt(CheckpointReceipt):
    accepted = serializers.ListField(child=serializers.CharField())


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
        """Checkpoints, newest first or by a metric."""
        filters: dict[str, Any] = self.query(CheckpointFilter)
        conditions = listing.parse_conditions(filters.pop("metrics", ""))
        ordering, run = filters.pop("ordering", None), None
        rows = self.visible(Checkpoint.objects.prefetch_related("run"))
        if "run" in filters:
            run = self.find_run(filters.pop("run"))
            rows = run.checkpoints.all() if run else rows.none()
        rows = listing.meeting(rows.filter(**filters), conditions)
        if ordering:
            listed = listing.SortedByMetric(rows, listing.parse_ordering(ordering), run, conditions)
            return sorted_page(request, listed)
        return self.page(rows.prefetch_related("metric_rows"), CheckpointSerializer)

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
    write_role = "trainer"

    @extend_schema(responses=CheckpointDetail)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        return Response(CheckpointDetail(self.checkpoint_with(id)).data)

    @extend_schema(request=CheckpointEdit, responses=CheckpointDetail)
    @transaction.atomic
    def patch(self, request: Request, id: uuid.UUID) -> Response:
        """Add metrics. On-call can also pin it against retention, or release it to retention."""
        checkpoint, changes = self.checkpoint_with(id), self.body(CheckpointEdit)
        if changes.keys() - {"metrics"} and not authority.current().is_oncall:
            raise PermissionDenied("Pinning and releasing take the oncall role.")
        if "metrics" in changes:
            record_metrics(checkpoint, changes["metrics"])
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
    @extend_schema(request=Acceptance, responses={202: AcceptanceReceipt})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Accept findings as harmless for the run.

        Checkpoints that they marked corrupt are verified again.
        """
        checkpoint = self.checkpoint_with(id)
        keys = accept_findings(checkpoint, actor=self.actor, **self.body(Acceptance))
        return Response(AcceptanceReceipt({**vars(checkpoint), "accepted": keys}).data, 202)
