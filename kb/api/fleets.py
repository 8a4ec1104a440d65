"""Fleets: their size through time, price, objective and budgets."""

from typing import Any

from django.db import transaction
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.lookups import fleet_named
from kb.fleet import fleets
from kb.fleet.budgets import PHASE_ENDS, FleetBudgets, set_budget
from kb.fleet.inventory import ensure_fleet
from kb.models.fleet import Fleet, FleetSize
from trainkeep.causes import CAUSES
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Number, Time
from trainkeep_site.core.locks import lock_history


class FleetEdit(Body):
    gpus_per_node = serializers.IntegerField()
    ettr_objective = Number()
    price_per_gpu_hour = Number(allow_null=True)
    currency = serializers.CharField()


class NewSize(Body):
    nodes = serializers.IntegerField(allow_null=True, help_text="Null withdraws an entry.")
    since = Time(required=False)


class NewBudget(Body):
    phase = serializers.ChoiceField(list(PHASE_ENDS))
    cause = serializers.ChoiceField(list(CAUSES), required=False, help_text="By default, all.")
    seconds = Number(allow_null=True, help_text="Null goes back to the default.")


class SizeSerializer(serializers.ModelSerializer):
    class Meta:
        model = FleetSize
        fields = ["since", "nodes"]


class FleetSerializer(serializers.ModelSerializer):
    sizes = serializers.SerializerMethodField()

    class Meta:
        model = Fleet
        exclude = ["id"]

    @extend_schema_field(SizeSerializer(many=True))
    def get_sizes(self, fleet: Fleet) -> Any:
        return SizeSerializer(
            sorted(fleet.sizes.all(), key=lambda size: size.since), many=True
        ).data


class BudgetsSerializer(serializers.Serializer):
    budgets = serializers.DictField(
        child=serializers.DictField(child=serializers.FloatField()),
        help_text="The seconds now allowed, by cause and then by phase.",
    )


class Fleets(ApiView):
    ordering = ("name",)

    @extend_schema(responses=FleetSerializer(many=True))
    def get(self, request: Request) -> Response:
        return self.page(Fleet.objects.prefetch_related("sizes"), FleetSerializer)


class OneFleet(ApiView):
    @extend_schema(responses=FleetSerializer)
    def get(self, request: Request, fleet: str) -> Response:
        return Response(FleetSerializer(fleet_named(fleet)).data)

    @extend_schema(request=FleetEdit, responses=FleetSerializer)
    def patch(self, request: Request, fleet: str) -> Response:
        changes = self.body(FleetEdit, partial=True)
        with transaction.atomic():
            return Response(FleetSerializer(fleets.update_fleet(_ensured(fleet), **changes)).data)


class Sizes(ApiView):
    @extend_schema(request=NewSize, responses=FleetSerializer)
    def post(self, request: Request, fleet: str) -> Response:
        """Say how many nodes the fleet has from a time on, those that never failed included."""
        body = self.body(NewSize)
        with transaction.atomic():
            found = _ensured(fleet)
            fleets.set_size(found, **body)
        return Response(FleetSerializer(found).data)


class Budgets(ApiView):
    write_role = "admin"

    @extend_schema(responses=BudgetsSerializer)
    def get(self, request: Request, fleet: str) -> Response:
        return _budgets(fleet_named(fleet))

    @extend_schema(request=NewBudget, responses=BudgetsSerializer)
    def post(self, request: Request, fleet: str) -> Response:
        """Set one budget, for faults that occur from now on."""
        body = self.body(NewBudget)
        with transaction.atomic():
            found = _ensured(fleet)
            set_budget(found, actor=self.actor, **body)
        return _budgets(found)


def _budgets(fleet: Fleet) -> Response:
    budgets = FleetBudgets(fleet)
    return Response({"budgets": {cause: budgets.for_cause(cause) for cause in CAUSES}})


def _ensured(name: str) -> Fleet:
    lock_history()
    return ensure_fleet(name)
