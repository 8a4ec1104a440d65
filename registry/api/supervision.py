"""What `trainkeep supervise` asks for and reports."""

from dataclasses import asdict

from django.db.models import Q
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.fleet import inventory
from kb.incidents import find_incident
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from registry.api.lookups import RegistryView
from registry.supervision.decisions import record_decision
from registry.supervision.standing import standing_of
from trainkeep_site.core import authority
from trainkeep_site.core.api.fields import Body, Hosts, Id, Name, Text, Time
from trainkeep_site.core.names import check_name


def _names(help_text: str = "") -> serializers.ListField:
    return serializers.ListField(child=serializers.CharField(), help_text=help_text)


class StandingFilter(Body):
    attempt = Id(required=False)
    node = Name(required=False, help_text="One of the job's nodes, to find a new run's fleet.")


class ConcernSerializer(serializers.Serializer):
    incident = serializers.UUIDField()
    title = serializers.CharField()
    cause = serializers.CharField()
    nodes = _names("Those of its nodes that the attempt runs on.")
    is_of_another_run = serializers.BooleanField()
    waits_for_person = serializers.BooleanField()
    ranks = serializers.ListField(child=serializers.IntegerField())
    lost_share = serializers.FloatField()
    from_first_steps = serializers.BooleanField()


class StandingSerializer(serializers.Serializer):
    quarantined = _names("A start on these is refused.")
    barred = _names("These are in repair or retired.")
    suspect = _names()
    may_exclude = serializers.IntegerField()
    deadlines = serializers.DictField(child=serializers.FloatField())
    saved_step = serializers.IntegerField(allow_null=True)
    taint = ConcernSerializer(allow_null=True)
    slow = ConcernSerializer(many=True)


class NewDecision(Body):
    id = Id()
    text = Text(required=True, allow_blank=False)
    at = Time(required=False)
    attempt = Id(required=False)
    incident = Id(required=False, help_text="By default, those of the attempt's stop.")
    remedy = serializers.ChoiceField(Incident.Remedy.values, required=False)
    exclude = Hosts(required=False, help_text="Nodes of the incident to keep out of service.")
    release = Hosts(required=False, help_text="Nodes that only seemed slow.")
    page = serializers.BooleanField(required=False)
    fleet = Name(required=False, help_text="For a run that is new.")


class DecisionReceipt(serializers.Serializer):
    id = serializers.UUIDField()


class RunStanding(RegistryView):
    @extend_schema(parameters=[StandingFilter], responses=StandingSerializer)
    def get(self, request: Request, run: str) -> Response:
        """Which nodes the run should keep off, and whether its attempt has to stop."""
        found, query = self.find_run(check_name(run, "run")), self.query(StandingFilter)
        fleet = found.fleet if found else inventory.known_fleet([query.get("node", "")])
        attempt = found.attempts.filter(Q(id=query.get("attempt"))).first() if found else None
        standing = standing_of(run, fleet or Fleet(pk=0), attempt)
        return Response(StandingSerializer(asdict(standing)).data)


class Decisions(RegistryView):
    write_role = "trainer"

    @extend_schema(request=NewDecision, responses={200: DecisionReceipt, 201: DecisionReceipt})
    def post(self, request: Request, run: str) -> Response:
        """Record what a supervisor did, and why."""
        self.require_run(check_name(run, "run"))
        given = self.body(NewDecision)
        for field in ("exclude", "release"):
            given[field] = inventory.node_names(given.get(field, []), field)
        fleet = given.pop("fleet", None)
        found = self.find_run(run) or inventory.ensure_run(run, inventory.ensure_fleet(fleet))
        given["attempt"] = found.attempts.filter(Q(id=given.get("attempt"))).first()
        incident = find_incident(given["incident"]) if "incident" in given else None
        is_visible = authority.current().runs is None or (incident and incident.run == found)
        given["incident"] = incident if is_visible else None
        given["at"] = min(given.get("at", now := timezone.now()), now)
        is_new = record_decision(found, actor=self.actor, **given)
        return Response({"id": given["id"]}, 201 if is_new else 200)
