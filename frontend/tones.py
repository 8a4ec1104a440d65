"""How each state is shown: a colour, and a shape for those who cannot rely on colour."""

SHAPES = {"good": "✓", "bad": "✕", "warn": "▲", "busy": "◔", "info": "◆", "quiet": "○"}

_STATES = {
    "good": "verified passed resolved completed in_service active done ready sent live matched",
    "bad": "corrupt missing failed open quarantined error over drill_failed lost unsafe mismatch",
    "warn": "tainted unreachable inconclusive suspect warning overdue "
    "stale unchecked held undecided base_unusable partial",
    "busy": "pending queued running in_repair",
    "info": "spare info pinned planned changed",
}
_TONES = {state: tone for tone, states in _STATES.items() for state in states.split()}


def tone_of(state: object) -> str:
    return _TONES.get(str(state), "quiet")
