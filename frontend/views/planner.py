from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render

from frontend.drawings.coverage import draw_coverage
from frontend.drawings.plan_curves import ettr_by_interval, ettr_by_size
from frontend.formats import duration
from frontend.forms.planner import PlannerForm
from frontend.metrics import fleet_metrics
from frontend.pages import page, show_error
from frontend.periods import choose_period
from kb.models.fleet import Fleet
from registry.reliability.plan import plan_defaults, what_if
from trainkeep.reliability import DEFAULT_OBJECTIVE

_DURATIONS = ("node_mtbf", "save", "recovery", "repair", "time_limit", "requeue")
_UNSOURCED = {"gpus": 8192, "objective": f"{DEFAULT_OBJECTIVE * 100:g}"}


@page()
def planner(request: HttpRequest) -> HttpResponseBase:
    name = request.GET.get("fleet")
    fleet = get_object_or_404(Fleet, name=name) if name else None
    choice = choose_period(request, "fleet")
    history = fleet_metrics(fleet, "reliability", "ettr", period=choice.period) if fleet else {}
    defaults = plan_defaults(fleet, **history)
    typed = {name: _as_typed(name, value) for name, (value, _) in defaults.items()}
    form = PlannerForm({**_UNSOURCED, **typed, **request.GET.dict()})
    context: dict[str, Any] = {
        "form": form,
        "fleet": fleet,
        "choice": choice,
        "coverage": draw_coverage(history.get("reliability")),
        "fleets": Fleet.objects.order_by("name")[:20],
        "sources": [(form[name].label, typed[name], why) for name, (_, why) in defaults.items()],
    }
    if form.is_valid():
        try:
            plan = what_if(form.cleaned_data, {})
        except ValidationError as error:
            show_error(form, error)
        else:
            context.update(
                plan=plan, by_size=ettr_by_size(plan), by_interval=ettr_by_interval(plan)
            )
    return render(request, "frontend/planner.html", context)


def _as_typed(name: str, value: float) -> str:
    if name in _DURATIONS:
        return duration(value).replace(",", "")
    return f"{value * 100 if name == 'objective' else value:g}"
