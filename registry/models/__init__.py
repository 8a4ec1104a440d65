"""Django finds the models through these imports."""

from registry.models import (
    alias,
    attempt,
    checkpoint,
    drill,
    game_day,
    loss,
    policy,
    resume,
    slurm,
    snapshot,
    storage,
    swap,
    taint,
    telemetry,
    verification,
)

__all__ = [
    "alias",
    "attempt",
    "checkpoint",
    "drill",
    "game_day",
    "loss",
    "policy",
    "resume",
    "slurm",
    "snapshot",
    "storage",
    "swap",
    "taint",
    "telemetry",
    "verification",
]
