"""What was built on a checkpoint."""

import uuid

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.api.lookups import RegistryView
from registry.history.descendants import descendants_of
from trainkeep_site.core import authority


class BranchSerializer(serializers.Serializer):
    run = serializers.CharField(source="run.name")
    link = serializers.CharField(help_text="`resumed` or `weights` from its parent, or `copy`.")
    parent_checkpoint = serializers.UUIDField(source="parent.id")
    parent_run = serializers.CharField(source="parent.run.name")
    parent_step = serializers.IntegerField(source="parent.step")
    checkpoints = serializers.IntegerField(help_text="How many of the run's descend from it.")
    tainted = serializers.IntegerField(help_text="How many of those are tainted.")


class NamedSerializer(serializers.Serializer):
    run = serializers.CharField(source="run.name")
    alias = serializers.CharField(source="name")
    checkpoint = serializers.UUIDField(source="checkpoint.id")
    step = serializers.IntegerField(source="checkpoint.step")
    safe = serializers.BooleanField(source="checkpoint.safe")


class DescendantsSerializer(serializers.Serializer):
    runs = BranchSerializer(many=True, help_text="Other runs, nearest first.")
    aliases = NamedSerializer(many=True, help_text="Those that name it or a descendant.")


class Descendants(RegistryView):
    @extend_schema(responses=DescendantsSerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        """The runs and aliases that were built on it, directly or through later checkpoints."""
        found = descendants_of(self.checkpoint_with(id))
        if (allowed := authority.current().runs) is not None:
            found.runs = [
                one for one in found.runs if {one.run.name, one.parent.run.name} <= allowed
            ]
            found.aliases = [one for one in found.aliases if one.run.name in allowed]
        return Response(DescendantsSerializer(found).data)
