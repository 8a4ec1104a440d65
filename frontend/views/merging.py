"""Making one incident of two, and two of one."""

import uuid
from datetime import timedelta
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse

from frontend.forms.incidents import MergeForm, SplitForm
from frontend.pages import actor, button, form_page, posted, run_form
from kb import incidents
from kb.fleet.budgets import TIMES
from kb.incidents.rules import WINDOW
from kb.incidents.storing import as_json, values_of
from kb.models.incident import Incident
from trainkeep.causes import CAUSES

_NEAR = timedelta(hours=3)
_COMPARED = ("title", "cause", "kind", "run", "nodes", *TIMES, *WINDOW)
_COMPARED += ("root_cause", "remedy", "recovery_action")


@form_page()
def merge(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident, pk=pk)
    at, form = incident.occurred_at, MergeForm(**posted(request))
    near = incidents.list_incidents(since=at - _NEAR, until=at + _NEAR)
    page: dict[str, Any] = {"parent": incident.title, "back": reverse("incident", args=[pk])}

    def save(values: dict[str, Any]) -> str | HttpResponseBase:
        into = values["into"]
        # An edit to either since the result was shown has it shown again.
        shown = f"{into.pk}:{into.version}:{incident.version}"
        if request.POST.get("shown") == shown or incident.merged_into_id == into.pk:
            kept = incidents.merge_incidents(incident, into=into, actor=actor(request))
            return reverse("incident", args=[kept.pk])
        columns = [_column(incident), _column(into)]
        with incidents.previewed_merge(incident, into=into, actor=actor(request)) as merged:
            columns.append(_column(merged))
        rows = [(name, [one[name] for one in columns]) for name in columns[0]]
        context = {"into": into, "shown": shown, "rows": [row for row in rows if any(row[1])]}
        context["title"] = "The result of the merge"
        return render(request, "frontend/incidents/merge_preview.html", page | context)

    return run_form(
        request,
        form,
        save,
        title="Merge into another incident",
        intro="The other incident gets this one's times, nodes, evidence, comments and taint.",
        submit="Show the result",
        suggestions=near.exclude(pk=pk).values_list("id", "title")[:30],
        **page,
    )


@button()
def unmerge(request: HttpRequest, pk: uuid.UUID) -> str:
    incidents.undo_merge(get_object_or_404(Incident, pk=pk), actor=actor(request))
    return "They are two incidents again."


@form_page()
def split(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident, pk=pk)

    def save(values: dict[str, Any]) -> str:
        part, _ = incidents.split_incident(incident, actor=actor(request), **values)
        return reverse("incident", args=[part.pk])

    return run_form(
        request,
        SplitForm(**posted(request)),
        save,
        title="Split nodes off",
        intro="They get an incident of their own, with their alerts, and are not grouped again.",
        parent=incident.title,
        back=reverse("incident", args=[pk]),
        submit="Split",
    )


def _column(incident: Incident) -> dict[str, Any]:
    values = values_of(incident)
    column = {name: as_json(values[name]) for name in _COMPARED}
    return column | {
        "cause": CAUSES[incident.cause],
        "remedy": incident.get_remedy_display(),
        "tainted_checkpoints": incident.taints.count(),
    }
