import uuid
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.drawings.coverage import draw_coverage
from frontend.drawings.metric_charts import spare_policy
from frontend.forms.nodes import ReserveForm, SwapForm, SwapOutForm
from frontend.metrics import fleet_metrics
from frontend.pages import actor, form_page, page, posted, run_form
from frontend.paging import paginate
from frontend.periods import choose_period
from kb.fleet import nodes
from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident
from registry.reliability import pool, swaps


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


@form_page()
def reserve(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet = get_object_or_404(Fleet, name=name)

    def save(values: dict[str, Any]) -> None:
        nodes.reserve(fleet, values["nodes"], actor=actor(request))

    form, back = ReserveForm(**posted(request)), reverse("fleet-spares", args=[name])
    return run_form(request, form, save, title="Reserve spares", parent=name, back=back)


@form_page()
def rotate(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet = get_object_or_404(Fleet, name=name)

    def save(values: dict[str, Any]) -> None:
        swap, _ = swaps.rotate_spare(fleet, actor=actor(request), **values)
        messages.success(request, f"{swap.spare} is in service, and {swap.node} is a spare.")

    return run_form(
        request,
        SwapForm(**posted(request)),
        save,
        title="Rotate a spare",
        intro="A spare goes into service, and a working node becomes a spare in its place.",
        parent=name,
        back=reverse("fleet-spares", args=[name]),
        submit="Rotate",
        suggestions=_ready(fleet),
    )


@form_page()
def swap_in(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident.objects.select_related("fleet"), pk=pk)

    def save(values: dict[str, Any]) -> None:
        swap, _ = swaps.swap_in_spare(incident, actor=actor(request), **values)
        messages.success(request, f"{swap.spare} is in service for {swap.node}.")

    return run_form(
        request,
        SwapForm(**posted(request), initial={"node": request.GET.get("node")}),
        save,
        title="Swap in a spare",
        intro="The faulty node goes to repair, and the swap is recorded on the incident.",
        parent=incident.title,
        back=reverse("incident", args=[pk]),
        submit="Swap",
        suggestions=_ready(incident.fleet),
    )


@form_page()
def swap_out(request: HttpRequest, name: str) -> HttpResponseBase:
    node = get_object_or_404(Node, name=name)

    def save(values: dict[str, Any]) -> None:
        swap, _ = swaps.swap_out_node(node, actor=actor(request), **values)
        messages.success(request, f"{swap.spare} is in service for {swap.node}.")

    return run_form(
        request,
        SwapOutForm(**posted(request)),
        save,
        title=f"Swap a spare in for {name}",
        intro="It goes to repair, and counts as down until you put it back in service.",
        parent=name,
        back=reverse("node", args=[name]),
        submit="Swap",
        suggestions=_ready(node.fleet),
    )


def _ready(fleet: Fleet) -> list[tuple[str, str]]:
    spares = pool.spare_pool(fleet)["spares"]
    return [(spare["node"], "Ready") for spare in spares if spare["status"] == "ready"]
