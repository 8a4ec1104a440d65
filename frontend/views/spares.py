import uuid
from typing import Any

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.db import transaction
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.drawings.metric_charts import spare_policy
from frontend.forms.fleets import ReserveForm, SwapForm
from frontend.metrics import fleet_metrics
from frontend.pages import actor, form_page, page, posted, run_form
from frontend.paging import paginate
from kb.fleet import inventory, nodes
from kb.models.fleet import Fleet, Node
from kb.models.incident import Incident
from registry.reliability import pool, swaps
from trainkeep_site.core.locks import lock_history

_MOST_RESERVED_AT_ONCE = 500


@page()
def spares_page(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet = get_object_or_404(Fleet, name=name)
    spares = fleet_metrics(fleet, "spares").get("spares")
    kept = pool.spare_pool(fleet, spares and spares["idle_needed"])
    context = {
        "fleet": fleet,
        "spares": spares,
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

    @transaction.atomic
    def save(values: dict[str, Any]) -> None:
        if len(values["nodes"]) > _MOST_RESERVED_AT_ONCE:
            raise ValidationError({"nodes": f"Reserve at most {_MOST_RESERVED_AT_ONCE} at once."})
        lock_history()
        for node in inventory.ensure_own_nodes(values["nodes"], fleet):
            nodes.set_state(node, Node.State.SPARE, actor=actor(request), reason="Reserved.")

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


def _ready(fleet: Fleet) -> list[tuple[str, str]]:
    spares = pool.spare_pool(fleet)["spares"]
    return [(spare["node"], "Ready") for spare in spares if spare["status"] == "ready"]
