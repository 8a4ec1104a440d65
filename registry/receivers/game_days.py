"""Marks the incidents of a game day as they are filed."""

from typing import Any

from django.dispatch import receiver

from kb.models.incident import Incident
from kb.signals import incident_changed
from registry.game_days.claims import claim_if_caused


@receiver(incident_changed)
def _incident(incident: Incident, **_: Any) -> None:
    if not incident.game_day:
        claim_if_caused(incident)
