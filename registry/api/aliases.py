"""A run's aliases: what each gives now, setting them, and their history."""

from django.core.exceptions import ValidationError
from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from registry.aliases import editing
from registry.aliases.resolving import (
    Outcome,
    Resolution,
    aliases_of,
    find_alias,
    resolve,
    sound_copies,
)
from registry.api.checkpoint_serializers import CheckpointSerializer, FileSerializer
from registry.api.lookups import RegistryView
from registry.models.alias import Alias, AliasChange, Mode
from registry.resume.presence import first_present
from trainkeep_site.core.api.fields import Body, Id


class NewAlias(Body):
    checkpoint = Id(required=False, help_text="Sets it by hand.")
    metric = serializers.CharField(required=False, help_text="With `mode`, makes it follow a rule.")
    mode = serializers.ChoiceField(Mode.choices, required=False)


class AliasSerializer(serializers.Serializer):
    name = serializers.CharField(source="alias.name")
    kind = serializers.ChoiceField(Alias.Kind.choices, source="alias.kind")
    metric = serializers.CharField(source="alias.metric")
    mode = serializers.CharField(source="alias.mode")
    outcome = serializers.ChoiceField(list(Outcome))
    reason = serializers.CharField(
        help_text="Why it gives nothing, or why it passed over the one that its rule prefers."
    )
    target = serializers.UUIDField(
        source="target.id", allow_null=True, help_text="The checkpoint that it names, safe or not."
    )
    checkpoint = CheckpointSerializer(allow_null=True, help_text="Null unless it is safe.")


class ReadableSerializer(CheckpointSerializer):
    files = FileSerializer(many=True, source="manifest.files")
    sound_copies = serializers.ListField(child=serializers.CharField(), help_text="`uri` first.")

    class Meta(CheckpointSerializer.Meta):
        fields = [*CheckpointSerializer.Meta.fields, "files", "sound_copies"]


class AliasDetail(AliasSerializer):
    checkpoint = ReadableSerializer(
        allow_null=True, help_text="Null unless it is safe. Its `uri` is the copy to read."
    )
    bases = ReadableSerializer(many=True, help_text="What it builds on, oldest first.")


class AliasListSerializer(serializers.Serializer):
    results = AliasSerializer(many=True)
    next = serializers.CharField(allow_null=True)


class AliasChangeSerializer(serializers.ModelSerializer):
    step = serializers.IntegerField(source="checkpoint.step", allow_null=True)

    class Meta:
        model = AliasChange
        fields = ["at", "actor", "checkpoint", "step", "text"]


def _locate(found: Resolution) -> Resolution:
    """Give each checkpoint to be read the location of a sound copy."""
    for checkpoint in [found.checkpoint, *found.bases] if found.checkpoint else ():
        copies = sound_copies(checkpoint)
        checkpoint.uri = first_present(copies).uri if copies else checkpoint.uri
        uris = dict.fromkeys([checkpoint.uri, *(copy.uri for copy in copies)])
        checkpoint.sound_copies = list(uris)  # type: ignore[attr-defined]
    return found


class Aliases(RegistryView):
    @extend_schema(operation_id="runs_aliases_list", responses=AliasListSerializer)
    def get(self, request: Request, run: str) -> Response:
        """Every alias of the run, the built-in ones included, with what each gives."""
        found = [_locate(resolve(alias)) for alias in aliases_of(self.run_named(run))]
        return Response(AliasListSerializer({"results": found, "next": None}).data)


class OneAlias(RegistryView):
    # Every node of a job that starts from an alias may ask at once, with one token.
    throttle_classes = ()

    @extend_schema(responses=AliasDetail)
    def get(self, request: Request, run: str, alias: str) -> Response:
        """The safe checkpoint that the alias gives, or null and the reason."""
        return Response(AliasDetail(_locate(resolve(self._alias(run, alias)))).data)

    @extend_schema(request=NewAlias, responses=AliasDetail)
    def put(self, request: Request, run: str, alias: str) -> Response:
        """Set it to a checkpoint, or make it follow a metric."""
        self.require_run(run)
        given = self.body(NewAlias)
        if given.keys() == {"checkpoint"}:
            chosen = self.checkpoint_in_body(given["checkpoint"])
            found = editing.point_at(run, alias, chosen, actor=self.actor)
        elif given.keys() == {"metric", "mode"}:
            found = editing.follow_metric(run, alias, actor=self.actor, **given)
        else:
            lacking = {"metric", "mode"} - given.keys() if "checkpoint" not in given else set()
            field = lacking.pop() if len(lacking) == 1 else "checkpoint"
            raise ValidationError({field: "Give either checkpoint, or both metric and mode."})
        return Response(AliasDetail(_locate(found)).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, run: str, alias: str) -> Response:
        """Remove it. Its history stays."""
        editing.remove_alias(run, self._alias(run, alias).name, actor=self.actor)
        return Response(status=204)

    def _alias(self, run: str, name: str) -> Alias:
        if alias := find_alias(self.run_named(run), name):
            return alias
        raise Http404(f"The run {run} has no alias {name}.")


class AliasHistory(RegistryView):
    @extend_schema(responses=AliasChangeSerializer(many=True))
    def get(self, request: Request, run: str, alias: str) -> Response:
        """Every change of the alias, newest first, also after it was removed."""
        changes = self.run_named(run).alias_changes.filter(alias=alias.replace("\0", " "))
        return self.page(changes.select_related("checkpoint"), AliasChangeSerializer)
