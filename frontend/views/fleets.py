"""A fleet's settings, and its metrics."""

from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.utils import timezone

from frontend.drawings import metric_charts
from frontend.drawings.coverage import draw_coverage
from frontend.drawings.node_map import draw_nodes
from frontend.forms.fleets import FleetForm
from frontend.forms.nodes import NewFleetForm
from frontend.metrics import fleet_metrics, fleets_in_order, with_metrics
from frontend.pages import button, form_page, page, posted, run_form
from frontend.paging import paginate
from frontend.periods import choose_period
from kb.fleet import fleets, inventory
from kb.models.fleet import Fleet, FleetSize
from registry.reliability.periods import month_of
from registry.reliability.report.writing import dates
from trainkeep_site.core.locks import lock_history


@page()
def fleet_list(request: HttpRequest) -> HttpResponseBase:
    listed = paginate(request, fleets_in_order(), 20)
    choice = choose_period(request)
    rows = with_metrics(listed.rows, "reliability", "ettr", period=choice.period)
    for row in rows:
        row["coverage"] = draw_coverage(row.get("reliability"))
    last_month = month_of(timezone.now(), back=1).query["month"]
    context = {"page": listed, "rows": rows, "choice": choice, "last_month": last_month}
    return render(request, "frontend/fleets/list.html", context)


@page()
def failures(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet, choice = get_object_or_404(Fleet, name=name), choose_period(request)
    context = fleet_metrics(fleet, "reliability", period=choice.period)
    faults = fleet_metrics(fleet, "nodes").get("nodes", {})
    context.update(fleet=fleet, choice=choice, map=draw_nodes(fleet, faults))
    if reliability := context.get("reliability"):
        context["coverage"] = draw_coverage(reliability)
        context["pareto"] = metric_charts.pareto(reliability)
        context["trend"] = metric_charts.mtbf_over_time(reliability)
    return render(request, "frontend/fleets/failures.html", context)


@page()
def losses(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet, choice = get_object_or_404(Fleet, name=name), choose_period(request)
    context: dict[str, Any] = {"fleet": fleet, "choice": choice}
    context |= fleet_metrics(fleet, "ettr", period=choice.period)
    if ettr := context.get("ettr"):
        context["dates"] = ettr["since"] and dates(ettr)
        context.update(daily=metric_charts.daily_ettr(ettr), losses=metric_charts.losses(ettr))
    return render(request, "frontend/fleets/losses.html", context)


@page()
def audit(request: HttpRequest, name: str | None = None) -> HttpResponseBase:
    choices = list(fleets_in_order()[:20])
    fleet = get_object_or_404(Fleet, name=name) if name else next(iter(choices), None)
    choice = choose_period(request)
    context: dict[str, Any] = {"fleet": fleet, "fleets": choices, "choice": choice}
    if fleet and (found := fleet_metrics(fleet, "audit", period=choice.period).get("audit")):
        context.update(
            audit=found, dates=dates(found), page=paginate(request, found["findings"], 25)
        )
    return render(request, "frontend/fleets/audit.html", context)


@form_page()
def new_fleet(request: HttpRequest) -> HttpResponseBase:
    @transaction.atomic
    def save(values: dict[str, Any]) -> str:
        lock_history()
        if Fleet.objects.filter(name=values["fleet"]).exists():
            raise ValidationError({"fleet": "A fleet has this name already."})
        fleet = inventory.ensure_fleet(values["fleet"])
        if values["nodes"]:
            fleets.set_size(fleet, len(inventory.ensure_own_nodes(values["nodes"], fleet)))
        return reverse("fleet", args=[fleet.name])

    form, back = NewFleetForm(**posted(request)), reverse("fleets")
    return run_form(request, form, save, title="Add a fleet", parent="Fleets", back=back)


@form_page()
def edit_fleet(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet = get_object_or_404(Fleet, name=name)
    initial = {**vars(fleet), "ettr_objective": round(fleet.ettr_objective * 100, 4)}

    @transaction.atomic
    def save(values: dict[str, Any]) -> None:
        nodes, since = values.pop("nodes"), values.pop("since")
        fleets.update_fleet(fleet, **values)
        if nodes is not None:
            fleets.set_size(fleet, nodes, since)
        elif since:
            raise ValidationError({"nodes": "Give the fleet's size from that time on."})

    return run_form(
        request,
        FleetForm(**posted(request), initial=initial),
        save,
        title="Fleet settings",
        parent=fleet.name,
        back=reverse("fleet", args=[name]),
        template="frontend/fleets/edit.html",
        fleet=fleet,
        sizes=fleet.sizes.order_by("-since")[:50],
        spans=fleet.spans.order_by("-since")[:50],
    )


@button()
def withdraw_size(request: HttpRequest, pk: int) -> str:
    size = get_object_or_404(FleetSize, pk=pk)
    fleets.set_size(size.fleet, None, size.since)
    return "That size is withdrawn."
