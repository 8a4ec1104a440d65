"""Heartbeats and step times."""

from typing import Any

from django.http import Http404
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.lookups import RegistryView
from registry.models.telemetry import Heartbeat, StepTimes
from registry.telemetry.batches import receive_batch
from trainkeep_site.core.api.fields import MAX_STEP, Body, Id, Number, Step, Time
from trainkeep_site.core.names import NODE_NAME, check_node_name

MAX_ROWS = 250_000
MAX_RANK = 999_999
MAX_SECONDS = 10**7
MAX_LOSSES = 10_000
MAX_LOSS = 1e300
_ROLES = ["sample", "slowest"]

_ROW = {"type": "array", "items": {"type": "number", "minimum": 0}, "minItems": 3, "maxItems": 3}
_RANK = {
    "type": "object",
    "required": ["rank", "steps"],
    "additionalProperties": False,
    "properties": {
        "rank": {"type": "integer", "minimum": 0, "maximum": MAX_RANK},
        "node": {"type": "string", "pattern": NODE_NAME},
        "role": {
            "enum": _ROLES,
            "description": "Where only some ranks report: why this one is among them.",
        },
        "steps": {
            "type": "array",
            "items": _ROW,
            "description": "Rows of step, compute seconds and seconds spent waiting for data.",
        },
    },
}


@extend_schema_field({"type": "array", "items": _RANK})
class Ranks(serializers.Field):
    """Checked by hand: nested serializers would take seconds for a large job's batch."""

    def to_internal_value(self, data: Any) -> list[dict[str, Any]]:
        if not isinstance(data, list):
            raise serializers.ValidationError("Expected a list.")
        rows = 0
        for index, entry in enumerate(data):
            if problem := _problem(entry):
                raise serializers.ValidationError({str(index): problem})
            if (rows := rows + max(1, len(entry["steps"]))) > MAX_ROWS:
                raise serializers.ValidationError(f"At most {MAX_ROWS:,} rows in one batch.")
        for node in {entry.get("node") for entry in data} - {None, ""}:
            check_node_name(node, "node")
        return data

    def to_representation(self, value: Any) -> Any:
        return value


def _problem(entry: Any) -> dict[str, str] | str | None:
    if not isinstance(entry, dict) or entry.keys() - {"rank", "node", "role", "steps"}:
        return "Expected an object with rank, node and steps."
    if not _whole(entry.get("rank"), MAX_RANK):
        return {"rank": f"Expected a whole number from 0 to {MAX_RANK:,}."}
    if not isinstance(entry.get("node"), str | None):
        return {"node": "Expected a host name."}
    if entry.get("role") not in (None, *_ROLES):
        return {"role": f"Expected one of: {', '.join(_ROLES)}."}
    steps = entry.get("steps")
    if not isinstance(steps, list) or not all(map(_is_row, steps[: MAX_ROWS + 1])):
        return {"steps": "Expected rows of step, compute seconds and wait seconds, none negative."}
    return None


def _is_row(row: Any) -> bool:
    return (
        type(row) is list
        and len(row) == 3
        and _whole(row[0], MAX_STEP)
        and all(
            type(seconds) in (float, int) and 0 <= seconds <= MAX_SECONDS for seconds in row[1:]
        )
    )


def _whole(value: Any, most: int) -> bool:
    return type(value) is int and 0 <= value <= most


@extend_schema_field(
    {"type": "array", "items": {**_ROW, "items": {"type": "number", "nullable": True}}}
)
class Losses(serializers.Field):
    def to_internal_value(self, data: Any) -> list[list[Any]]:
        if not isinstance(data, list) or len(data) > MAX_LOSSES:
            raise serializers.ValidationError(f"Expected a list of at most {MAX_LOSSES:,} rows.")
        for index, row in enumerate(data):
            is_row = type(row) is list and len(row) == 3 and _whole(row[0], MAX_STEP)
            if not (is_row and all(map(_is_finite_or_null, row[1:]))):
                problem = "Expected a step, a loss and a gradient norm; null for one not finite."
                raise serializers.ValidationError({str(index): problem})
        return data

    def to_representation(self, value: Any) -> Any:
        return value


def _is_finite_or_null(value: Any) -> bool:
    return value is None or (type(value) in (float, int) and abs(value) <= MAX_LOSS)


class NewTelemetry(Body):
    id = Id(required=False)
    attempt = Id()
    sent_at = Time(required=False)
    phase = serializers.ChoiceField(Heartbeat.Phase.values, required=False)
    step = Step(required=False, allow_null=True)
    ranks = Ranks(required=False)
    losses = Losses(required=False, help_text="Rows of step, mean loss and gradient norm.")
    interval_seconds = Number(
        required=False,
        min_value=0,
        max_value=MAX_SECONDS,
        help_text="Without step times: how far apart the signs of progress have been.",
    )


class TelemetryReceipt(serializers.Serializer):
    id = serializers.UUIDField()


class TelemetryFilter(Body):
    attempt = Id(required=False, help_text="By default, the newest that sent step times.")


class RankTimesSerializer(serializers.Serializer):
    rank = serializers.IntegerField()
    node = serializers.CharField(allow_blank=True)
    compute_seconds = serializers.FloatField()
    data_wait_seconds = serializers.FloatField()
    ratio = serializers.FloatField(help_text="Its compute time over the median rank's.")


class StepPointSerializer(serializers.Serializer):
    step = serializers.IntegerField()
    median_seconds = serializers.FloatField()
    slowest_seconds = serializers.FloatField()
    data_wait_seconds = serializers.FloatField()


class StepTimesSerializer(serializers.Serializer):
    attempt = serializers.UUIDField(source="attempt_id")
    updated_at = serializers.DateTimeField()
    rank_count = serializers.IntegerField()
    ranks = RankTimesSerializer(many=True, help_text="The slowest ranks, slowest first.")
    series = StepPointSerializer(many=True)


class Telemetry(RegistryView):
    write_role = "trainer"

    @extend_schema(parameters=[TelemetryFilter], responses=StepTimesSerializer)
    def get(self, request: Request, run: str) -> Response:
        """The ranks' recent step times, and their course over the attempt."""
        self.require_run(run)
        rows = StepTimes.objects.filter(attempt__run__name=run, **self.query(TelemetryFilter))
        times = rows.defer("working").order_by("-attempt__started_at").first()
        if times is None:
            raise Http404(f"{run} has sent no step times.")
        return Response(StepTimesSerializer(times).data)

    @extend_schema(request=NewTelemetry, responses={200: TelemetryReceipt, 201: TelemetryReceipt})
    def post(self, request: Request, run: str) -> Response:
        """A heartbeat, with the losses and any ranks' step times since their last."""
        self.require_run(run)
        body = self.body(NewTelemetry)
        attempt = self.attempt_in_body(run, body.pop("attempt"))
        batch, new = receive_batch(attempt, **body)
        return Response({"id": batch.id}, status=201 if new else 200)
