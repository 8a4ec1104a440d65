"""Planning, conducting and scoring game days."""

import uuid

from django.db.models import QuerySet
from django.http import Http404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.exceptions import PermissionDenied
from rest_framework.request import Request
from rest_framework.response import Response

from kb.api.incident_serializers import IncidentSerializer
from kb.api.incident_view import IncidentView
from registry import game_days
from registry.models.game_day import GameDay, Scenario
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, Id, Name, Time


class NewGameDay(Body):
    id = Id(required=False)
    run = Name(help_text="The job that will be broken.")
    fleet = Name(required=False, help_text="For a throwaway run.")
    throwaway = serializers.BooleanField(
        required=False, help_text="The run is new and only for this: keep it out of the metrics."
    )
    title = serializers.CharField(max_length=200, required=False)
    notes = serializers.CharField(max_length=20_000, required=False, allow_blank=True)
    planned_for = Time(required=False)
    scenarios = serializers.ListField(
        child=serializers.ChoiceField(Scenario.Kind.choices),
        required=False,
        allow_empty=False,
        max_length=len(Scenario.Kind),
    )


class GameDayFilter(Body):
    fleet = Name(required=False)
    run = Name(required=False)


class FaultInjection(Body):
    node = Name()
    at = Time(required=False, help_text="When it was caused by hand. By default, now.")
    by_command = serializers.BooleanField(
        required=False, help_text="Have a worker run the configured command. For admins."
    )


class GameDayEnd(Body):
    weights_match = serializers.BooleanField(
        required=False, help_text="Whether the job ended as one that was never interrupted."
    )


class GameDayMark(Body):
    game_day = serializers.BooleanField(help_text="True keeps it out of the metrics.")


class ScenarioSerializer(serializers.ModelSerializer):
    problems = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Scenario
        exclude = ["id", "game_day"]


class GameDaySerializer(serializers.ModelSerializer):
    fleet = serializers.CharField(source="fleet.name")
    run = serializers.CharField(source="run.name")
    scenarios = ScenarioSerializer(many=True)

    class Meta:
        model = GameDay
        exclude = ["request_digest"]


def _all() -> QuerySet[GameDay]:
    return GameDay.objects.select_related("fleet", "run").prefetch_related("scenarios")


def _find(id: uuid.UUID) -> GameDay:
    if game_day := _all().filter(id=id).first():
        return game_day
    raise Http404(f"No game day has the id {id}.")


def _scenario(id: uuid.UUID, kind: str) -> Scenario:
    planned = {scenario.kind: scenario for scenario in _find(id).scenarios.all()}
    if kind not in planned:
        raise Http404(f"Its scenarios are: {', '.join(planned)}.")
    return planned[kind]


class GameDays(ApiView):
    ordering = ("-planned_for", "-id")

    @extend_schema(parameters=[GameDayFilter], responses=GameDaySerializer(many=True))
    def get(self, request: Request) -> Response:
        """Game days, latest first."""
        wanted = {f"{field}__name": name for field, name in self.query(GameDayFilter).items()}
        return self.page(_all().filter(**wanted), GameDaySerializer)

    @extend_schema(request=NewGameDay, responses={200: GameDaySerializer, 201: GameDaySerializer})
    def post(self, request: Request) -> Response:
        """Plan a game day, by default with all four scenarios."""
        game_day, new = game_days.plan_game_day(actor=self.actor, **self.body(NewGameDay))
        return Response(GameDaySerializer(game_day).data, status=201 if new else 200)


class OneGameDay(ApiView):
    @extend_schema(responses=GameDaySerializer)
    def get(self, request: Request, id: uuid.UUID) -> Response:
        return Response(GameDaySerializer(_find(id)).data)


class InjectScenario(ApiView):
    @extend_schema(request=FaultInjection, responses=ScenarioSerializer)
    def post(self, request: Request, id: uuid.UUID, kind: str) -> Response:
        """Start a scenario. The incidents that it causes stay out of the metrics."""
        body = self.body(FaultInjection)
        if body.get("by_command") and not request.user.has_role("admin"):  # type: ignore[union-attr]
            raise PermissionDenied("Only an admin may run an injection command.")
        scenario = game_days.inject(_scenario(id, kind), actor=self.actor, **body)
        return Response(ScenarioSerializer(scenario).data)


class ScoreScenario(ApiView):
    @extend_schema(request=None, responses=ScenarioSerializer)
    def post(self, request: Request, id: uuid.UUID, kind: str) -> Response:
        """End a scenario, and score its detection, recovery and rollback against the budgets."""
        return Response(ScenarioSerializer(game_days.score(_scenario(id, kind))).data)


class FinishGameDay(ApiView):
    @extend_schema(request=GameDayEnd, responses=GameDaySerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        """End the game day. It passes if every scenario that was injected did."""
        return Response(
            GameDaySerializer(game_days.finish(_find(id), **self.body(GameDayEnd))).data
        )


class CancelGameDay(ApiView):
    @extend_schema(request=None, responses=GameDaySerializer)
    def post(self, request: Request, id: uuid.UUID) -> Response:
        return Response(GameDaySerializer(game_days.cancel(_find(id))).data)


class MarkIncident(IncidentView):
    write_role = "oncall"

    @extend_schema(request=GameDayMark, responses=IncidentSerializer)
    def put(self, request: Request, id: uuid.UUID) -> Response:
        """Say that an incident was part of a game day, or that it was real."""
        marked = game_days.mark(self.incident(id), actor=self.actor, **self.body(GameDayMark))
        return self.answer(marked)
