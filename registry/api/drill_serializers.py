"""Serializers for drills, schedules and bisections in requests and responses."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from registry.drills.progress import progress_of
from registry.models.drill import Bisection, Drill, DrillRun, DrillStatus
from trainkeep.drill.mode import INJECTION_TARGETS, MINIMUM_STEPS
from trainkeep_site.core.api.fields import Body, Document, Id, Name


def _whole(low: int, high: int, help_text: str) -> serializers.IntegerField:
    return serializers.IntegerField(
        min_value=low, max_value=high, required=False, help_text=help_text
    )


class InjectedFault(Body):
    target = serializers.ChoiceField(INJECTION_TARGETS)
    step = _whole(1, MINIMUM_STEPS, "Of the replayed steps; by default the first.")
    seed = _whole(0, 2**53, "Picks the tensor, the element and the bit.")
    bit = _whole(0, 63, "0 is the lowest.")
    rank = _whole(0, 2**20, "By default 0.")
    run = _whole(1, 2, "In this run only. The default is 1, unless a worker or device is named.")
    worker = Name(required=False, help_text="In every run on this worker.")
    device = Name(required=False, help_text="In every run on this device, such as cuda:1.")


class NewDrill(Body):
    id = Id(required=False)
    kind = serializers.ChoiceField(Drill.Kind.values)
    recipe = Name(required=False, allow_blank=True, allow_null=True)
    inject = InjectedFault(required=False, help_text="For tests and game days: flip one bit.")


class DrillFilter(Body):
    run = Name(required=False, source="run__name")
    checkpoint = Id(required=False)
    bisection = Id(required=False)
    kind = serializers.ChoiceField(Drill.Kind.values, required=False)
    status = serializers.ChoiceField(DrillStatus.values, required=False)


class DrillSerializer(serializers.ModelSerializer):
    run = serializers.CharField(source="run.name")
    step = serializers.IntegerField(source="checkpoint.step")
    tier = serializers.CharField(source="copy.tier", allow_null=True)
    timings = Document()
    injection = Document(allow_null=True)

    class Meta:
        model = Drill
        fields = [
            *("id", "kind", "status", "code", "summary", "run", "checkpoint", "step", "tier"),
            *("recipe", "worker", "device", "timings", "standing", "incident", "injection"),
            "cleared",
            *("trigger", "seed", "bisection", "created_by", "created_at"),
            *("started_at", "finished_at"),
        ]


class DrillRunSerializer(serializers.ModelSerializer):
    nodes = serializers.ListField(child=serializers.CharField())
    fingerprint = Document()
    timings = Document()
    injected = Document(allow_null=True)

    class Meta:
        model = DrillRun
        fields = [
            "number",
            "worker",
            "device",
            "nodes",
            "fingerprint",
            "timings",
            "injected",
            "log",
        ]


class DrillProgress(serializers.Serializer):
    fraction = serializers.FloatField(allow_null=True)
    note = serializers.CharField()


class DrillDetail(DrillSerializer):
    result = Document()
    runs = DrillRunSerializer(many=True)
    progress = serializers.SerializerMethodField()

    class Meta(DrillSerializer.Meta):
        fields = [*DrillSerializer.Meta.fields, "progress", "result", "runs"]

    @extend_schema_field(DrillProgress(allow_null=True))
    def get_progress(self, drill: Drill) -> Any:
        return progress_of(drill)


class RecipeSerializer(serializers.Serializer):
    name = serializers.CharField()
    workers = serializers.ListField(child=serializers.CharField())


class DrillClearance(Body):
    reason = serializers.CharField(max_length=2000)


class DrillScheduleEdit(Body):
    recipe = Name(required=False, allow_blank=True)
    every_days = serializers.IntegerField(
        required=False,
        help_text="0 turns drills off, and double-runs too unless their interval is given.",
    )
    double_run_every_days = serializers.IntegerField(required=False)
    sample = serializers.IntegerField(required=False, help_text="Checkpoints from each tier.")


class DrillScheduleSerializer(serializers.Serializer):
    run = serializers.CharField(source="run.name")
    recipe = serializers.CharField()
    every_days = serializers.IntegerField()
    double_run_every_days = serializers.IntegerField()
    sample = serializers.IntegerField()
    next_drill_at = serializers.DateTimeField(allow_null=True)
    next_double_run_at = serializers.DateTimeField(allow_null=True)
    last_drilled_at = serializers.DateTimeField(allow_null=True)
    overdue_at = serializers.DateTimeField(allow_null=True)
    resume_skipped_at = serializers.DateTimeField(allow_null=True, help_text="It had no recipe.")
    double_run_skipped_at = serializers.DateTimeField(allow_null=True, help_text="Nor had this.")


class NewBisection(Body):
    id = Id(required=False)
    recipe = Name(required=False, allow_blank=True)


class BisectionSerializer(serializers.ModelSerializer):
    run = serializers.CharField(source="run.name")

    class Meta:
        model = Bisection
        fields = [
            *("id", "run", "recipe", "status", "summary", "last_good", "first_bad"),
            *("created_by", "created_at", "finished_at"),
        ]
