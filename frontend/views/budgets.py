from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.fleets import BudgetForm
from frontend.metrics import fleets_in_order
from frontend.pages import actor, form_page, page, posted, run_form
from kb.fleet import budgets
from kb.models.fleet import Fleet
from trainkeep.causes import CAUSES


@page()
def budget_list(request: HttpRequest, name: str | None = None) -> HttpResponseBase:
    fleets = fleets_in_order()
    fleet = get_object_or_404(fleets, name=name) if name else fleets.first()
    context: dict[str, Any] = {"title": "Budgets", "fleet": fleet, "fleets": fleets[:50]}
    if fleet:
        held = budgets.FleetBudgets(fleet)
        usual = held.for_cause("")
        own = {label: held.for_cause(cause) for cause, label in CAUSES.items()}
        context["rows"] = {"Any other cause": usual} | {
            label: seconds for label, seconds in own.items() if seconds != usual
        }
        context["form"] = BudgetForm()
        context["action"] = reverse("budget-set", args=[fleet.name])
    return render(request, "frontend/settings/budgets.html", context)


@form_page("admin")
def set_budget(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet = get_object_or_404(Fleet, name=name)

    def save(values: dict[str, Any]) -> None:
        budgets.set_budget(fleet, actor=actor(request), **values)
        messages.success(request, "The budget applies to faults from now on.")

    form, back = BudgetForm(**posted(request)), reverse("fleet-budgets", args=[name])
    return run_form(request, form, save, title="Set a budget", parent=name, back=back)
