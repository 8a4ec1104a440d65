"""Who has an incident in hand, and taking back a comment or an attachment."""

import uuid
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404
from django.urls import reverse

from frontend.forms.incidents import OwnerForm
from frontend.pages import actor, button, form_page, posted, run_form
from kb import assignments, retractions
from kb.models.evidence import Evidence
from kb.models.incident import Incident, TimelineEntry


@button()
def acknowledge(request: HttpRequest, pk: uuid.UUID) -> str:
    incident = get_object_or_404(Incident, pk=pk)
    assignment, is_new = assignments.acknowledge(incident, actor=actor(request))
    return "Acknowledged." if is_new else f"{assignment.acknowledged_by} already acknowledged it."


@form_page()
def assign(request: HttpRequest, pk: uuid.UUID) -> HttpResponseBase:
    incident = get_object_or_404(Incident, pk=pk)
    assignment = getattr(incident, "assignment", None)

    def save(values: dict[str, Any]) -> None:
        assignments.assign(incident, values["owner"], actor=actor(request))

    form = OwnerForm(assignment.owner if assignment else "", **posted(request))
    back = reverse("incident", args=[pk])
    return run_form(request, form, save, title="Choose an owner", parent=incident.title, back=back)


@button("trainer")
def remove_comment(request: HttpRequest, pk: uuid.UUID) -> str:
    retractions.remove_comment(get_object_or_404(TimelineEntry, pk=pk), caller=request.user)
    return "The comment is removed."


@button("trainer")
def remove_evidence(request: HttpRequest, pk: uuid.UUID) -> str:
    retractions.remove_evidence(get_object_or_404(Evidence, pk=pk), caller=request.user)
    return "The evidence is removed. The timeline keeps its title and digest."
