import uuid

from django.http import HttpRequest
from django.shortcuts import get_object_or_404

from frontend.pages import actor, button
from registry.models.loss import LossChange
from registry.telemetry import divergences


@button()
def accept_change(request: HttpRequest, pk: uuid.UUID) -> str:
    divergences.accept(get_object_or_404(LossChange, pk=pk), actor=actor(request))
    return "Accepted. It taints nothing now, and the loss's new level is the baseline."
