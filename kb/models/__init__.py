"""Django finds the models through these imports."""

from kb.models import (
    alert,
    assignment,
    budget,
    evidence,
    fleet,
    imports,
    incident,
    notification,
    run,
    runbook,
    signature,
    span,
)

__all__ = [
    "alert",
    "assignment",
    "budget",
    "evidence",
    "fleet",
    "imports",
    "incident",
    "notification",
    "run",
    "runbook",
    "signature",
    "span",
]
