"""Routes for a checkpoint's additional copies, their host reports and their rotation."""

import uuid

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.checkpoint_serializers import CopySerializer, Files, Uri
from registry.api.lookups import RegistryView
from registry.checkpoints import copies
from registry.checkpoints.file_lists import parse_files
from registry.models.checkpoint import Tier
from trainkeep_site.core.api.fields import Body, Id, Name, Time


class NewCopy(Body):
    id = Id(required=False)
    uri = Uri()
    tier = serializers.ChoiceField(Tier.choices, default=Tier.REMOTE)
    hosts = serializers.DictField(
        child=Name(),
        required=False,
        allow_null=True,
        help_text="For a node-local copy: path: host.",
    )
    primary = serializers.BooleanField(
        default=False,
        help_text="A checkpoint that was registered on nodes takes this copy's `uri` and `tier`.",
    )


class NewHostReport(Body):
    host = Name()
    files = Files()


class Rotation(Body):
    uri = Uri()
    at = Time(
        required=False,
        allow_null=True,
        help_text="When it was removed. Later saves to the same location are not affected.",
    )


class RotationReceipt(serializers.Serializer):
    deleted = serializers.IntegerField(help_text="How many copies this marked as deleted.")


class Copies(RegistryView):
    write_role = "trainer"

    @extend_schema(request=NewCopy, responses={200: CopySerializer, 201: CopySerializer})
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """Record another location of the checkpoint."""
        copy, created = copies.add_copy(self.checkpoint_with(id), **self.body(NewCopy))
        return Response(CopySerializer(copy).data, 201 if created else 200)


class Report(RegistryView):
    write_role = "trainer"

    @extend_schema(request=NewHostReport, responses=CopySerializer)
    def post(self, request: Request, id: uuid.UUID, copy: uuid.UUID) -> Response:
        """Say what one host found when it hashed its shards of a node-local copy."""
        found = get_object_or_404(self.checkpoint_with(id).copies, id=copy)
        given = self.body(NewHostReport)
        copies.report_host(found, given["host"], parse_files(given["files"])[0])
        return Response(CopySerializer(found).data)


class Rotated(RegistryView):
    write_role = "trainer"

    @extend_schema(request=Rotation, responses=RotationReceipt)
    def post(self, request: Request, run: str) -> Response:
        """Say that the trainer removed a checkpoint on purpose."""
        found, given = self.find_run(run), self.body(Rotation)
        return Response({"deleted": copies.mark_rotated(found, **given) if found else 0})
