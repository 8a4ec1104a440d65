"""Serializers for incidents in requests and responses."""

from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from kb.fleet.budgets import phases
from kb.fleet.named_nodes import named_nodes, nodes_by_incident
from kb.fleet.placement import shared_by
from kb.incidents import warnings_for
from kb.incidents.rules import MAX_TITLE_LENGTH
from kb.models.incident import Incident, TimelineEntry
from kb.search.fulltext import MAX_QUERY_LENGTH
from trainkeep.causes import CAUSES
from trainkeep_site.core.api.fields import (
    Body,
    Document,
    Hosts,
    Id,
    LogText,
    Name,
    Step,
    Text,
    Time,
    Until,
)

_OPTIONAL: dict[str, Any] = {"required": False, "allow_null": True}
REPORTED_SOURCES = ["manual", "api", "crash", "guard", "alert"]


class IncidentFields(Body):
    title = serializers.CharField(max_length=MAX_TITLE_LENGTH)
    cause = serializers.ChoiceField(list(CAUSES), required=False)
    kind = serializers.ChoiceField(Incident.Kind.values, required=False)
    run = Name(**_OPTIONAL)
    attempt = Id(source="attempt_id", **_OPTIONAL)
    step = Step(**_OPTIONAL)
    nodes = Hosts(required=False)
    occurred_at = Time(required=False)
    detected_at = Time(**_OPTIONAL)
    localized_at = Time(**_OPTIONAL)
    restarted_at = Time(**_OPTIONAL)
    recovered_at = Time(**_OPTIONAL)
    suspect_since = Time(**_OPTIONAL)
    suspect_until = Time(**_OPTIONAL)
    taints_nothing = serializers.BooleanField(
        required=False, help_text="Keep an `sdc` or `numerics` incident on record, with no taint."
    )
    root_cause = Text()
    recovery_action = Text()
    remedy = serializers.ChoiceField(Incident.Remedy.values, required=False, allow_blank=True)
    timeout_only = serializers.BooleanField(required=False)
    details = Document(required=False)


class NewIncident(IncidentFields):
    id = Id(required=False)
    fleet = Name(required=False)
    source = serializers.ChoiceField(REPORTED_SOURCES, required=False)  # type: ignore[assignment]
    log = LogText(**_OPTIONAL)
    game_day = serializers.BooleanField(required=False)


class IncidentEdit(IncidentFields):
    version = serializers.IntegerField(
        min_value=1,
        max_value=2**31 - 1,
        required=False,
        help_text="The version that the edit is based on. A field changed since then gets 409.",
    )


class IncidentFilter(Body):
    q = Text(max_length=MAX_QUERY_LENGTH)
    status = serializers.ChoiceField([*Incident.Status.values, "all"], required=False)
    run = Name(required=False)
    fleet = Name(required=False)
    node = Text(max_length=8_000, help_text="A name or a host list.")
    cause = serializers.ChoiceField(list(CAUSES), required=False)
    kind = serializers.ChoiceField(Incident.Kind.values, required=False)
    source = serializers.ChoiceField(Incident.Source.values, required=False)  # type: ignore[assignment]
    timeout_only = serializers.BooleanField(required=False)
    merged_into = Id(required=False, help_text="Those that were merged into this one.")
    since = Time(required=False)
    until = Until(required=False)


class PhaseSerializer(serializers.Serializer):
    name = serializers.CharField()
    seconds = serializers.FloatField(allow_null=True)
    budget_seconds = serializers.FloatField(allow_null=True)
    over = serializers.BooleanField()


class IncidentList(serializers.ListSerializer):
    def to_representation(self, data: Any) -> Any:
        self.nodes = nodes_by_incident(data)
        return super().to_representation(data)


class IncidentSerializer(serializers.ModelSerializer):
    run = serializers.StringRelatedField(allow_null=True)  # type: ignore[var-annotated]
    fleet = serializers.StringRelatedField()  # type: ignore[var-annotated]
    attempt = serializers.UUIDField(source="attempt_id", allow_null=True)
    merged_into = serializers.UUIDField(source="merged_into_id", allow_null=True)
    nodes = serializers.SerializerMethodField()
    nodes_share = serializers.SerializerMethodField()
    cleared_nodes = serializers.SerializerMethodField()
    limited_to_runs = serializers.ListField(child=serializers.CharField(), allow_null=True)
    owner = serializers.CharField(source="assignment.owner", allow_null=True)
    acknowledged_at = serializers.DateTimeField(
        source="assignment.acknowledged_at", allow_null=True
    )
    acknowledged_by = serializers.CharField(source="assignment.acknowledged_by", allow_null=True)
    phases = serializers.SerializerMethodField()
    warnings = serializers.SerializerMethodField()

    class Meta:
        model = Incident
        exclude = ["request_digest", "attempt_id", "budgets"]
        list_serializer_class = IncidentList

    def to_representation(self, incident: Incident) -> Any:
        of_page = getattr(self.parent, "nodes", None)
        self._nodes = named_nodes(incident) if of_page is None else of_page[incident.id]
        return super().to_representation(incident)

    def get_nodes(self, incident: Incident) -> list[str]:
        return sorted(node.name for node in self._nodes)

    @extend_schema_field(serializers.DictField(child=serializers.DateTimeField()))
    def get_cleared_nodes(self, incident: Incident) -> dict[str, Any]:
        return {node.name: node.cleared_at for node in self._nodes if node.cleared_at}

    @extend_schema_field(PhaseSerializer(many=True))
    def get_phases(self, incident: Incident) -> Any:
        return [vars(phase) for phase in phases(incident)]

    def get_warnings(self, incident: Incident) -> list[str]:
        made = sorted(node.name for node in self._nodes if node.made_node)
        return warnings_for(incident, new_nodes=made)

    def get_nodes_share(self, incident: Incident) -> dict[str, str]:
        return shared_by(self._nodes)


class TimelineEntrySerializer(serializers.ModelSerializer):
    class Meta:
        model = TimelineEntry
        fields = ["id", "incident", "kind", "at", "actor", "text", "changes", "version"]
