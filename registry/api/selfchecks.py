"""Reports of `trainkeep selfcheck`."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.drills.screening import have_passed, record_selfcheck
from registry.models.drill import SelfCheck
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Document, Id, Name


class EccCounters(Body):
    corrected = serializers.IntegerField(min_value=0, max_value=2**64)
    uncorrected = serializers.IntegerField(min_value=0, max_value=2**64)


class DeviceReport(Body):
    device = serializers.CharField(max_length=50)
    uuid = serializers.CharField(max_length=100, allow_null=True, default=None)
    fingerprint = Document(max_bytes=2000)
    digests = serializers.DictField(child=serializers.CharField(max_length=64), allow_empty=False)
    faults = serializers.ListField(
        child=serializers.CharField(max_length=200), max_length=100, default=list
    )
    memory_bytes = serializers.IntegerField(min_value=0, max_value=2**53, default=0)
    ecc = EccCounters(allow_null=True, default=None)
    injected = serializers.BooleanField(default=False)

    def validate_digests(self, digests: dict[str, str]) -> dict[str, str]:
        return Document(max_bytes=8000).to_internal_value(digests)


class NewSelfCheck(Body):
    id = Id(required=False)
    fleet = Name(required=False, help_text="Used only if the node is new.")
    devices = DeviceReport(many=True, allow_empty=False, max_length=128)  # type: ignore[call-arg]


class DeviceVerdict(serializers.Serializer):
    device = serializers.CharField()
    passed = serializers.BooleanField(allow_null=True)
    summary = serializers.CharField()


class SelfCheckSerializer(serializers.Serializer):
    id = serializers.UUIDField()
    node = serializers.CharField(source="entry.node.name")
    passed = serializers.SerializerMethodField()
    devices = DeviceVerdict(source="entry.details.devices", many=True)

    def get_passed(self, check: SelfCheck) -> bool | None:
        """The node's record does not count a check with an injected fault. This answer does."""
        return have_passed(check.entry.details["devices"])


class SelfChecks(ApiView):
    write_role = "trainer"

    @extend_schema(
        request=NewSelfCheck, responses={200: SelfCheckSerializer, 201: SelfCheckSerializer}
    )
    def post(self, request: Request, node: str) -> Response:
        """Compare a node's digests with those of like devices. Null is "too few to compare"."""
        check, new = record_selfcheck(node, actor=self.actor, **self.body(NewSelfCheck))
        return Response(SelfCheckSerializer(check).data, 201 if new else 200)
