from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render

from frontend.drawings.coverage import draw_coverage
from frontend.drawings.metric_charts import spare_policy
from frontend.metrics import fleet_metrics
from frontend.pages import page
from frontend.paging import paginate
from frontend.periods import choose_period
from kb.models.fleet import Fleet
from registry.reliability import pool


@page()
def spares_page(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet = get_object_or_404(Fleet, name=name)
    choice = choose_period(request)
    spares = today = fleet_metrics(fleet, "spares").get("spares")
    if choice.period:
        spares = fleet_metrics(fleet, "spares", period=choice.period)["spares"]
    idle_needed = today and today["idle_needed"]
    kept = pool.spare_pool(fleet, idle_needed)
    context = {
        "fleet": fleet,
        "spares": spares,
        "choice": choice,
        "coverage": draw_coverage(spares),
        "idle_needed": idle_needed,
        "pool": kept,
        "page": paginate(request, kept["spares"], 25),
    }
    if spares and spares["backtest"]:
        asked = request.GET.get("policy")
        drawn = max(spares["backtest"], key=lambda row: (row["policy"] == asked, row["default"]))
        context.update(drawn=drawn, backtest=spare_policy(spares, drawn))
    return render(request, "frontend/fleets/spares.html", context)
