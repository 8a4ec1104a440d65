import uuid
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.game_days import GameDayForm, InjectionForm
from frontend.pages import actor, button, form_page, has_role, page, posted, run_form
from frontend.paging import paginate
from kb.models.incident import Incident
from kb.models.run import Run
from registry import game_days
from registry.game_days.claims import incidents_around
from registry.models.game_day import GameDay, Scenario


@page()
def game_day_list(request: HttpRequest) -> HttpResponseBase:
    rows = GameDay.objects.select_related("run", "fleet").order_by("-planned_for")
    return render(request, "frontend/game_days/list.html", {"page": paginate(request, rows)})


@page()
def game_day_page(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    game_day = get_object_or_404(GameDay.objects.select_related("run", "fleet"), pk=pk)
    context = {
        "game_day": game_day,
        "scenarios": game_day.scenarios.select_related("incident"),
        "incidents": incidents_around(game_day)[:100],
        "refresh": 5 if game_day.status == GameDay.Status.RUNNING else None,
    }
    return render(request, "frontend/game_days/detail.html", context)


@form_page()
def plan(request: HttpRequest) -> HttpResponseBase:
    def save(values: dict[str, Any]) -> str:
        game_day, _ = game_days.plan_game_day(actor=actor(request), **values)
        return reverse("game-day", args=[game_day.pk])

    return run_form(
        request,
        GameDayForm(**posted(request)),
        save,
        title="Plan a game day",
        parent="Game days",
        back=reverse("game-days"),
        submit="Plan it",
        suggestions=Run.objects.order_by("-id").values_list("name", "fleet__name")[:200],
    )


@form_page()
def inject(request: HttpRequest, pk: int) -> HttpResponseBase:
    scenario = get_object_or_404(Scenario.objects.select_related("game_day"), pk=pk)
    form = InjectionForm(**posted(request))
    if scenario.kind not in game_days.configured_commands() or not has_role(request, "admin"):
        del form.fields["by_command"]

    def save(values: dict[str, Any]) -> None:
        game_days.inject(scenario, actor=actor(request), **values)

    return run_form(
        request,
        form,
        save,
        title=str(scenario),
        intro="The clock starts with the fault. Score the scenario once the job is back.",
        parent=scenario.game_day.title,
        back=reverse("game-day", args=[scenario.game_day.pk]),
        submit="Start the clock",
    )


@button()
def score(request: HttpRequest, pk: int) -> str:
    return f"The scenario {game_days.score(get_object_or_404(Scenario, pk=pk)).status}."


@button()
def finish(request: HttpRequest, pk: uuid.UUID) -> str:
    return f"The game day {game_days.finish(get_object_or_404(GameDay, pk=pk)).status}."


@button()
def cancel(request: HttpRequest, pk: uuid.UUID) -> str:
    game_days.cancel(get_object_or_404(GameDay, pk=pk))
    return "The game day is cancelled. Incidents of scenarios that were not scored count as real."


@button()
def mark(request: HttpRequest, pk: uuid.UUID) -> str:
    game_days.mark(get_object_or_404(Incident, pk=pk), game_day=True, actor=actor(request))
    return "The incident is part of a game day, and stays out of the metrics."


@button()
def unmark(request: HttpRequest, pk: uuid.UUID) -> str:
    game_days.mark(get_object_or_404(Incident, pk=pk), game_day=False, actor=actor(request))
    return "The incident is a real one, and counts in the metrics."
