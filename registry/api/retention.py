"""A run's retention plan, and what a trainer's rotation must spare."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry import policies
from registry.api.lookups import RegistryView
from registry.models.checkpoint import Status
from registry.retention import planning
from registry.retention.releasing import release_suspects
from registry.retention.sparing import to_spare
from registry.retention.timetable import timetable
from registry.retention.usage import freeable_bytes
from registry.rules.retention import MIN_KEPT
from trainkeep_site.core.api.fields import Body


class DroppedSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    step = serializers.IntegerField()
    uri = serializers.CharField()


class KeptSerializer(DroppedSerializer):
    reason = serializers.CharField()


class RetentionSerializer(serializers.Serializer):
    keep = KeptSerializer(many=True)
    delete = DroppedSerializer(many=True)
    awaiting_release = DroppedSerializer(many=True, help_text="Kept until a person releases them.")
    horizon_seconds = serializers.FloatField(allow_null=True)
    freeable_bytes = serializers.IntegerField(help_text="What carrying out the plan would free.")
    next_run_at = serializers.DateTimeField(
        allow_null=True, help_text="Null if deletion is off, or no worker is running."
    )
    delete_enabled = serializers.BooleanField()


class SpareQuery(Body):
    last_safe = serializers.IntegerField(min_value=1, max_value=1_000, default=MIN_KEPT)


class SparedSerializer(KeptSerializer):
    status = serializers.ChoiceField(Status.choices)


class SpareListSerializer(serializers.Serializer):
    spare = SparedSerializer(many=True, help_text="The most important first.")


class ReleaseReceipt(serializers.Serializer):
    released = serializers.IntegerField(help_text="How many checkpoints this released.")


class Retention(RegistryView):
    @extend_schema(responses=RetentionSerializer)
    def get(self, request: Request, run: str) -> Response:
        """What to keep and what may go. Asking deletes nothing."""
        found = self.find_run(run)
        plan = planning.plan(found) if found else planning.Plan()
        deletes = bool(found and policies.policy_of(found).delete_enabled)
        shown = {
            **vars(plan),
            "keep": [{**vars(checkpoint), "reason": reason} for checkpoint, reason in plan.keep],
            "delete_enabled": deletes,
            "freeable_bytes": freeable_bytes(plan.delete),
            "next_run_at": timetable().next_at if deletes else None,
        }
        return Response(RetentionSerializer(shown).data)


class Spare(RegistryView):
    @extend_schema(parameters=[SpareQuery], responses=SpareListSerializer)
    def get(self, request: Request, run: str) -> Response:
        """What a trainer's own rotation must leave alone."""
        found = self.find_run(run)
        plan = planning.plan(found) if found else planning.Plan()
        spared = to_spare(plan, **self.query(SpareQuery))
        rows = [{**vars(checkpoint), "reason": reason} for checkpoint, reason in spared]
        return Response(SpareListSerializer({"spare": rows}).data)


class ReleaseSuspects(RegistryView):
    @extend_schema(request=None, responses=ReleaseReceipt)
    def post(self, request: Request, run: str) -> Response:
        """Release every checkpoint that is kept only because its fault is not proven."""
        return Response({"released": release_suspects(self.run_named(run), actor=self.actor)})
