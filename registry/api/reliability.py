"""MTBF, spares, ETTR, checkpoint intervals, plans and audits."""

from collections.abc import Callable
from typing import Any

from drf_spectacular.plumbing import resolve_type_hint
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.lookups import fleet_named, node_named
from registry.api.lookups import RegistryView
from registry.reliability import schemas, snapshots
from registry.reliability.ettr import run_ettr
from registry.reliability.periods import read_period
from registry.reliability.plan import plan_defaults, what_if
from registry.reliability.pool import spare_pool
from trainkeep.times import TimeError, parse_duration
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Name, Number, Time, Until


class Window(Body):
    month = serializers.CharField(required=False, help_text="Such as 2025-01, in UTC.")
    quarter = serializers.CharField(required=False, help_text="Such as 2025-Q1, in UTC.")
    since = Time(required=False, help_text="By default, the start of the recorded history.")
    until = Until(required=False, help_text="By default, its end. A date alone includes its day.")

    def to_internal_value(self, data: Any) -> Any:
        if isinstance(data, dict):
            data = {key: value for key, value in data.items() if value}
        return super().to_internal_value(data)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        period = read_period(**attrs)
        return {"since": period.since, "until": period.until}


class Duration(serializers.CharField):
    def __init__(self, meaning: str) -> None:
        super().__init__(required=False, help_text=f"{meaning}: seconds, or such as 30s or 42d.")

    def to_internal_value(self, data: Any) -> Any:
        try:
            return parse_duration(super().to_internal_value(data))
        except TimeError as error:
            raise serializers.ValidationError(str(error)) from error


class Question(Body):
    gpus = serializers.IntegerField(min_value=1)
    fleet = Name(
        required=False, help_text="Take the inputs that are left out from this fleet's history."
    )
    gpus_per_node = serializers.IntegerField(min_value=1, required=False)
    node_mtbf = Duration("Mean time between one node's failures")
    save = Duration("How long a checkpoint blocks training")  # type: ignore[assignment]
    recovery = Duration("From a failure to training again")
    repair = Duration("Mean time for which a failed node stays out")
    interval = Duration("Training time between checkpoints, by default Daly's")
    time_limit = Duration("How long one allocation lasts")
    requeue = Duration("How long a job with no spare left waits for new nodes")
    objective = Number(min_value=0, max_value=1, required=False)


def answers(shape: type, query: type[Body] | None = None) -> Callable[..., Any]:
    return extend_schema(
        parameters=[query] if query else [], responses={200: resolve_type_hint(shape)}
    )


class FleetReliability(ApiView):
    @answers(schemas.Reliability, Window)
    def get(self, request: Request, fleet: str) -> Response:
        """MTBF with 95% intervals, repair times and nodes down: by cause, over time and by node."""
        return Response(snapshots.current_reliability(fleet_named(fleet), **self.query(Window)))


class FleetSpares(ApiView):
    @answers(schemas.SparesWithPool, Window)
    def get(self, request: Request, fleet: str) -> Response:
        """The fixed reserve, the daily advice with its walk-forward backtest, and the pool."""
        found = fleet_named(fleet)
        window = self.query(Window)
        advice = snapshots.current_spares(found, **window)
        # The pool is today's, so it is held to today's need whatever the window.
        today = snapshots.current_spares(found) if any(window.values()) else advice
        return Response({**advice, "pool": spare_pool(found, today["idle_needed"])})


class FleetEttr(ApiView):
    @answers(schemas.FleetEttr, Window)
    def get(self, request: Request, fleet: str) -> Response:
        """The ETTR of the fleet's runs, weighted by their GPUs, and where the rest went."""
        return Response(snapshots.current_ettr(fleet_named(fleet), **self.query(Window)))


class FleetAudit(ApiView):
    @answers(schemas.Audit, Window)
    def get(self, request: Request, fleet: str) -> Response:
        """Where the fleet and its recent runs fall short of good practice, best advice first."""
        return Response(snapshots.current_audit(fleet_named(fleet), **self.query(Window)))


class NodeReliability(ApiView):
    @answers(schemas.NodeReliability, Window)
    def get(self, request: Request, node: str) -> Response:
        """One node's faults, MTBF and repair times."""
        return Response(snapshots.current_node(node_named(node), **self.query(Window)))


class RunEttr(RegistryView):
    @answers(schemas.RunEttr, Window)
    def get(self, request: Request, run: str) -> Response:
        """The run's ETTR, and where each second of its wall time went."""
        return Response(run_ettr(self.run_named(run), **self.query(Window)))


class RunInterval(RegistryView):
    @answers(schemas.IntervalAdvice)
    def get(self, request: Request, run: str) -> Response:
        """Young's and Daly's checkpoint intervals for each tier, beside the one in use."""
        return Response(snapshots.current_interval(self.run_named(run)))


class RunAudit(RegistryView):
    @answers(schemas.Audit)
    def get(self, request: Request, run: str) -> Response:
        """Where the run falls short of good practice, best advice first."""
        return Response(snapshots.current_run_audit(self.run_named(run)))


class Plan(ApiView):
    @answers(schemas.Plan, Question)
    def get(self, request: Request) -> Response:
        """Job MTBF, availability, ETTR, interval and spares for a job of a given size."""
        given, defaults = self.query(Question), plan_defaults()
        if "fleet" in given:
            fleet = fleet_named(given.pop("fleet"))
            history = snapshots.current_reliability(fleet), snapshots.current_ettr(fleet)
            defaults = plan_defaults(fleet, *history)
        return Response(what_if(given, defaults))
