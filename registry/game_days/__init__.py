"""Game days: faults caused on purpose, and how well they were handled."""

from registry.game_days.claims import mark
from registry.game_days.conduct import (
    cancel,
    configured_commands,
    finish,
    inject,
    plan_game_day,
    score,
)

__all__ = ["cancel", "configured_commands", "finish", "inject", "mark", "plan_game_day", "score"]
