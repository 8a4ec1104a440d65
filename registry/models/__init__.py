"""Django finds the models through these imports."""

from registry.models import (
    attempt,
    checkpoint,
    drill,
    game_day,
    policy,
    resume,
    snapshot,
    swap,
    taint,
    telemetry,
    verification,
)

__all__ = [
    "attempt",
    "checkpoint",
    "drill",
    "game_day",
    "policy",
    "resume",
    "snapshot",
    "swap",
    "taint",
    "telemetry",
    "verification",
]
