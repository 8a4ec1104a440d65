"""Saying when a fleet was observed."""

from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import get_object_or_404
from django.urls import reverse

from frontend.forms.fleets import SpanForm
from frontend.pages import button, form_page, posted, run_form
from kb import spans
from kb.models.fleet import Fleet
from kb.models.span import ObservedSpan


@form_page()
def state_span(request: HttpRequest, name: str) -> HttpResponseBase:
    fleet = get_object_or_404(Fleet, name=name)

    def save(values: dict[str, Any]) -> None:
        spans.state_span(fleet, **values)

    return run_form(
        request,
        SpanForm(**posted(request)),
        save,
        title="Say when it was observed",
        intro="Give a time in which every fault was recorded. Its quiet days count in the MTBF.",
        parent=name,
        back=reverse("fleet-edit", args=[name]),
    )


@button()
def withdraw_span(request: HttpRequest, pk: int) -> str:
    spans.withdraw_span(get_object_or_404(ObservedSpan, pk=pk))
    return "That span is withdrawn."
