from typing import Any

from django.dispatch import receiver

from registry.models.attempt import Attempt
from registry.signals import attempt_changed
from registry.telemetry import heartbeats, slowdown_incidents


@receiver(attempt_changed)
def close_what_telemetry_opened(attempt: Attempt, **_: Any) -> None:
    heartbeats.follow_attempt(attempt)
    slowdown_incidents.follow_attempt(attempt)
