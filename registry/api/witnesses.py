"""The witness of a checkpoint, as `trainkeep.drill.Recorder` hands it over."""

import uuid
from typing import Any

from django.http import Http404
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.lookups import RegistryView
from registry.drills.witnesses import store_witness, witness_of
from trainkeep.drill.mode import FORMAT_VERSION
from trainkeep_site.core.api.fields import Body, Document, Number, Step


@extend_schema_field({"oneOf": [{"type": "number"}, {"enum": ["nan", "inf", "-inf"]}]})
class Measurement(Number):
    def to_internal_value(self, data: Any) -> Any:
        return data if data in ("nan", "inf", "-inf") else super().to_internal_value(data)


@extend_schema_field({"type": "object", "additionalProperties": {"type": "string"}})
class Digests(Document):
    """Checked in one pass: a large model has tens of thousands."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(max_bytes=16 << 20, **kwargs)

    def to_internal_value(self, data: Any) -> dict[str, Any]:
        digests = super().to_internal_value(data)
        if not all(isinstance(digest, str) and digest.strip() for digest in digests.values()):
            raise serializers.ValidationError("Each digest must be a string that is not blank.")
        return digests


class WitnessTensors(Body):
    weights = Digests(required=False)
    buffers = Digests(required=False)
    optimizer = Digests(required=False)


class WitnessMoment(Body):
    step = Step()
    rng = Digests()
    tensors = WitnessTensors()


class WitnessStart(WitnessMoment):
    resume = Document(
        required=False, max_bytes=4 << 20, help_text="What only the check of a resume compares."
    )


class WitnessStep(WitnessMoment):
    samples = Document(required=False, max_bytes=1000, help_text="A digest of their indices.")
    loss = Measurement(allow_null=True)
    lr = serializers.ListField(child=Measurement(), max_length=100_000)
    scheduler = serializers.ListField(child=serializers.IntegerField(), max_length=1000)
    batch = serializers.CharField(max_length=64, allow_null=True)


class WitnessSerializer(Body):
    version = serializers.ChoiceField([FORMAT_VERSION])
    ranks = serializers.IntegerField(min_value=1, help_text="How many ranks it covers.")
    fingerprint = Document(max_bytes=4000)
    start = WitnessStart()
    steps = WitnessStep(many=True, max_length=1000)  # type: ignore[call-arg]

    def validate_fingerprint(self, fingerprint: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(fingerprint.get("deterministic"), bool):
            raise serializers.ValidationError("`deterministic` must be true or false.")
        if type(fingerprint.get("threads", 1)) is not int:
            raise serializers.ValidationError("`threads` must be a whole number.")
        return fingerprint


class CheckpointWitness(RegistryView):
    write_role = "trainer"

    @extend_schema(responses=WitnessSerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """What the run did in the steps after it saved this checkpoint."""
        witness = witness_of(self.checkpoint_with(id))
        if witness is None:
            raise Http404("The checkpoint has no witness.")
        return Response(witness)

    @extend_schema(request=WitnessSerializer, responses={204: None})
    def put(self, request: Request, id: uuid.UUID) -> Response:
        """Store the witness. The client library does this by itself."""
        store_witness(self.checkpoint_with(id), self.body(WitnessSerializer))
        return Response(status=204)
