"""How checkpoints and their parts appear in requests and answers."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from registry.models.checkpoint import Checkpoint, Copy, Tier
from trainkeep.verify.basis import basis_of
from trainkeep_site.core.api.fields import Body, Document, Id, Name, Number, Step, Time


class FindingSerializer(serializers.Serializer):
    severity = serializers.ChoiceField(["error", "warning", "info"])
    code = serializers.CharField()
    file = serializers.CharField(allow_null=True)
    tensor = serializers.CharField(allow_null=True)
    message = serializers.CharField()
    key = serializers.CharField(help_text="Names the finding when it is accepted.")
    basis = serializers.SerializerMethodField(
        help_text="Of an error: `proof`, `absence`, or `plausibility` if damage is only likely."
    )

    def get_basis(self, finding: dict[str, Any]) -> str | None:
        return basis_of(finding)


class FileSerializer(serializers.Serializer):
    path = serializers.CharField()
    size = serializers.IntegerField(min_value=0)
    digest = serializers.RegexField(r"^(sha256|blake3):[0-9a-fA-F]{64}$")
    host = serializers.CharField(required=False, help_text="Marks a shard on a node's own disk.")


@extend_schema_field(FileSerializer(many=True))
class Files(serializers.Field):
    """Left to `parse_files`: a serializer for each of 20,000 files would take a second."""

    def to_internal_value(self, data: Any) -> list[Any]:
        if not isinstance(data, list):
            raise serializers.ValidationError("Expected a list of {path, size, digest}.")
        return data


@extend_schema_field(
    {"type": "object", "additionalProperties": {"type": "number", "nullable": True}}
)
class Metrics(serializers.Field):
    """Left to `registry.checkpoints.metrics`, whose errors name the metric."""

    def to_internal_value(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise serializers.ValidationError("Expected an object of names and numbers.")
        return data


class Uri(serializers.CharField):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_length=4096, trim_whitespace=False, **kwargs)


class CopySerializer(serializers.ModelSerializer):
    findings = FindingSerializer(many=True)
    hosts = serializers.DictField(child=serializers.CharField())

    class Meta:
        model = Copy
        fields = [
            "id", "uri", "tier", "status", "detail", "findings", "hosts", "checked_at",
            "delete_after",
        ]  # fmt: skip


class NewCheckpoint(Body):
    id = Id(required=False)
    run = Name()
    step = Step()
    uri = Uri()
    attempt = Id(required=False, allow_null=True)
    saved_at = Time(required=False, allow_null=True)
    blocking_seconds = Number(required=False, allow_null=True, min_value=0, max_value=1e7)
    files = Files(required=False, allow_null=True)
    tier = serializers.ChoiceField(Tier.choices, required=False)
    base = Id(
        required=False,
        allow_null=True,
        help_text="The checkpoint that a differential checkpoint builds on.",
    )
    metadata = Document(required=False)
    metrics = Metrics(required=False, allow_null=True)


class CheckpointSerializer(serializers.ModelSerializer):
    run = serializers.CharField(source="run.name")
    findings = FindingSerializer(many=True)
    metadata = serializers.DictField()
    metrics = serializers.DictField(child=serializers.FloatField())

    class Meta:
        model = Checkpoint
        fields = [
            "id", "run", "attempt", "step", "uri", "tier", "base", "status", "drill", "tainted",
            "pinned", "released", "findings", "format", "size_bytes", "file_count", "saved_at",
            "registered_at", "checked_at", "blocking_seconds", "metadata", "has_optimizer",
            "metrics",
        ]  # fmt: skip
