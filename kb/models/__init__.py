"""Django finds the models through these imports."""

from kb.models import (
    alert,
    budget,
    evidence,
    fleet,
    incident,
    notification,
    run,
    runbook,
    signature,
)

__all__ = [
    "alert",
    "budget",
    "evidence",
    "fleet",
    "incident",
    "notification",
    "run",
    "runbook",
    "signature",
]
