"""Moves and clean-up: relocating a run's files, archiving it, and the bytes that runs hold."""

import uuid

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.models.run import Run
from registry.api.checkpoint_serializers import Uri
from registry.api.lookups import RegistryView
from registry.api.runs import RunSerializer
from registry.models.storage import Relocation
from registry.retention import planning, usage
from registry.runs import deleting, relocating
from registry.runs.archiving import archive
from registry.runs.waking import unarchive
from trainkeep_site.core.api.fields import Body, Id


class NewRelocation(Body):
    id = Id(required=False)
    old_prefix = Uri()
    new_prefix = Uri()


class RelocationSerializer(serializers.ModelSerializer):
    progress = serializers.SerializerMethodField(help_text="Null unless a worker is checking.")

    class Meta:
        model = Relocation
        fields = [
            "id", "old_prefix", "new_prefix", "status", "progress", "summary", "moved",
            "created_by", "created_at", "finished_at",
        ]  # fmt: skip

    def get_progress(self, relocation: Relocation) -> float | None:
        return relocating.progress_of(relocation)


class UsageSerializer(serializers.Serializer):
    run = serializers.CharField(source="run.name")
    bytes = serializers.IntegerField()
    bytes_by_tier = serializers.DictField(child=serializers.IntegerField())
    copies = serializers.IntegerField()
    unmeasured = serializers.IntegerField(help_text="Copies whose size is not known yet.")
    freeable_bytes = serializers.IntegerField(help_text="What the retention plan would free.")
    planned_at = serializers.DateTimeField(allow_null=True, help_text="When that was worked out.")


class UsageListSerializer(serializers.Serializer):
    results = UsageSerializer(many=True)
    next = serializers.CharField(allow_null=True)


class DeletionPreview(serializers.Serializer):
    attempts = serializers.IntegerField()
    checkpoints = serializers.IntegerField()
    pinned = serializers.IntegerField()
    drills = serializers.IntegerField()
    aliases = serializers.ListField(child=serializers.CharField())
    incidents = serializers.IntegerField(help_text="They stay, without their run.")
    bytes = serializers.IntegerField()
    removable_copies = serializers.IntegerField(help_text="With `files=true`, their files go.")
    other_copies = serializers.IntegerField(help_text="On nodes, never read or changed. They stay.")
    refusals = serializers.ListField(child=serializers.CharField(), help_text="Empty if it can go.")


class Relocations(RegistryView):
    @extend_schema(
        request=NewRelocation, responses={200: RelocationSerializer, 202: RelocationSerializer}
    )
    def post(self, request: Request, run: str) -> Response:
        """Report that files were moved. Nothing changes until a worker has checked all digests."""
        relocation, created = relocating.request_relocation(
            self.run_named(run), actor=self.actor, **self.body(NewRelocation)
        )
        return Response(RelocationSerializer(relocation).data, 202 if created else 200)


class OneRelocation(RegistryView):
    @extend_schema(responses=RelocationSerializer)
    def get(self, request: Request, run: str, id: uuid.UUID) -> Response:
        relocation = get_object_or_404(self.run_named(run).relocations, id=id)
        return Response(RelocationSerializer(relocation).data)


class Archive(RegistryView):
    @extend_schema(request=None, responses=RunSerializer)
    def put(self, request: Request, run: str) -> Response:
        """End the run's drills, scrubs and alerts. Its records and files stay."""
        archive(found := self.run_named(run), actor=self.actor)
        return Response(RunSerializer(found).data)

    @extend_schema(responses={200: RunSerializer})
    def delete(self, request: Request, run: str) -> Response:
        """Take the run out of the archive."""
        unarchive(found := self.run_named(run), actor=self.actor)
        return Response(RunSerializer(found).data)


class Deletion(RegistryView):
    @extend_schema(responses=DeletionPreview)
    def get(self, request: Request, run: str) -> Response:
        """What deleting the run would remove, and what stands in the way."""
        return Response(DeletionPreview(deleting.preview(self.run_named(run))).data)


class Storage(RegistryView):
    @extend_schema(operation_id="storage_list", responses=UsageListSerializer)
    def get(self, request: Request) -> Response:
        """The bytes that each run holds, the largest first."""
        usages = usage.usage_by_run(self.visible(Run.objects.all(), "name"))
        return Response(UsageListSerializer({"results": usages, "next": None}).data)


class RunStorage(RegistryView):
    @extend_schema(responses=UsageSerializer)
    def get(self, request: Request, run: str) -> Response:
        """The bytes that the run holds, and what its plan would free now."""
        found = self.run_named(run)
        return Response(UsageSerializer(usage.usage_of(found, planning.plan(found).delete)).data)
