"""Logging an incident, and correcting one."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.db import transaction
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.utils import timezone

from frontend import conflicts
from frontend.forms.fields import TypedTime
from frontend.forms.incidents import EditIncidentForm, NewIncidentForm
from frontend.pages import actor, form_page, page, posted, run_form
from kb import incidents
from kb.fleet.budgets import TIMES
from kb.incidents.clocks import is_ahead
from kb.incidents.logs import read_log
from kb.incidents.nearby import run_on
from kb.incidents.storing import values_of
from kb.models.incident import Incident
from kb.models.run import Run
from kb.runbooks import runbook_for
from kb.search.similar import find_similar
from kb.signatures import diagnose_uploads
from trainkeep import hostlist
from trainkeep.causes import CAUSES
from trainkeep.diagnose import Diagnosis

_CHANGED_MEANWHILE = "Someone changed this meanwhile. Choose what to keep, and save again."
_TEMPLATE = "frontend/incidents/entry.html"


@form_page("trainer")
def new_incident(request: HttpRequest) -> HttpResponseBase:
    initial = {name: request.GET.get(name, "") for name in ("run", "nodes")}
    form = NewIncidentForm(**posted(request), initial=initial)

    def save(values: dict[str, Any]) -> str:
        zone = values["log_zone"]
        logs = [(name, read_log(text, zone)) for name, text in form.logs() if text.strip()]
        fields = form.stated()
        if len(logs) == 1:
            fields["log"] = logs.pop()[1]
        with (
            form.in_its_own_words(),
            _warning_of_new_run(request, fields["run"]),
            transaction.atomic(),
        ):
            incident, _ = incidents.create_incident(
                actor=actor(request), source=Incident.Source.MANUAL, **fields
            )
            for name, log in logs:
                incidents.add_log(
                    incident, log, title=name, actor=actor(request), left_empty=fields["left_empty"]
                )
        return reverse("incident", args=[incident.pk])

    return run_form(
        request,
        form,
        save,
        title="Log an incident",
        back=reverse("incidents"),
        submit="Log it",
        template=_TEMPLATE,
        runs=_recent_runs(),
    )


@page("trainer", ("POST",))
def suggestions(request: HttpRequest) -> HttpResponseBase:
    """What stands beside the form as it is filled in. Nothing is stored."""
    form = NewIncidentForm(**posted(request))
    form.is_valid()
    typed, found = form.cleaned_data, None
    problems = [
        str(one) for name in ("log", "log_encoding", "log_zone") for one in form[name].errors
    ]
    try:
        found = diagnose_uploads(logs, typed.get("log_zone")) if (logs := form.logs()) else None
    except ValidationError as error:
        problems = error.messages
    fill = _fields_from(found) if found else {}
    if found and any(is_ahead(at) for at in (found.occurred_at, found.detected_at) if at):
        problems.append(
            f"Read in {typed.get('log_zone')}, the log's times lie in the future. Correct its zone."
        )
        fill = {name: value for name, value in fill.items() if name not in TIMES}
    stated = typed.get("cause", "unknown")
    is_chosen = stated != "unknown" or "cause" in typed.get("typed", "").split()
    cause = stated if is_chosen else fill.get("cause", stated)
    lines = [shown.text for shown in found.evidence[:2]] if found else []
    context = {
        "diagnosis": found,
        "advice": found.advice if found and (cause == found.cause or not is_chosen) else "",
        "problems": problems,
        "fill": json.dumps(fill),
        "similar": find_similar(
            text="\n".join([typed.get("title") or fill.get("title", ""), *lines]),
            cause=cause,
            signature=(found and found.signature) or "",
            nodes=typed.get("nodes") or ([fill["nodes"]] if "nodes" in fill else []),
            limit=3,
        ),
        "runbook": runbook_for(cause)
        if cause != "unknown" or ("cause" in fill and not is_chosen)
        else None,
    }
    return render(request, "frontend/incidents/suggestions.html", context)


def _fields_from(found: Diagnosis) -> dict[str, Any]:
    if found.cause not in CAUSES:
        return {}
    run = run_on([found.node] if found.node else [], found.occurred_at or timezone.now())
    fields = {
        "title": found.title,
        "cause": found.cause,
        "nodes": found.sure and found.node,
        "run": run and run.name,
        "occurred_at": TypedTime().prepare_value(found.occurred_at),
        "detected_at": TypedTime().prepare_value(found.detected_at),
        "timeout_only": found.timeout_only,
    }
    return {name: value for name, value in fields.items() if value}


@form_page()
def edit_incident(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident, pk=pk)
    initial: dict[str, Any] = values_of(incident) | {"version": incident.version}
    initial["nodes"] = hostlist.compress(initial["nodes"])
    fields = EditIncidentForm.base_fields
    shown = {name: fields[name].prepare_value(initial[name]) for name in fields.keys() & initial}
    data = conflicts.settled(request.POST, shown) if request.method == "POST" else None
    form = EditIncidentForm(data=data, initial=initial)

    def save(values: dict[str, Any]) -> None:
        changes = form.changes()
        try:
            with form.in_its_own_words(), _warning_of_new_run(request, changes.get("run")):
                incidents.update_incident(incident, actor=actor(request), **changes)
        except incidents.EditConflict as conflict:
            conflicts.offer(form, {name: shown[name] for name in conflict.theirs}, conflict.version)
            raise ValidationError(dict.fromkeys(conflict.theirs, _CHANGED_MEANWHILE)) from conflict

    return run_form(
        request,
        form,
        save,
        title="Edit the incident",
        back=reverse("incident", args=[pk]),
        template=_TEMPLATE,
        incident=incident,
        runs=_recent_runs(),
    )


def _recent_runs() -> list[str]:
    return list(Run.objects.order_by("-id").values_list("name", flat=True)[:200])


@contextmanager
def _warning_of_new_run(request: HttpRequest, name: str | None) -> Iterator[None]:
    """Warn when a run name is new.

    A mistyped name would create a new run, and taint none of the real run's checkpoints.
    """
    new = name and not Run.objects.filter(name=name).exists()
    yield
    if new:
        messages.warning(request, f"No run was named “{name}” until now. Check the spelling.")
