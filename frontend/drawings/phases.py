"""An incident's phases as bars, each to the scale of its own budget."""

from dataclasses import dataclass
from datetime import datetime

from frontend import formats
from kb.fleet.budgets import PHASE_ENDS, Phase, phases, running_phase
from kb.models.incident import Incident

# Where every budget's mark stands. On one scale, a phase of days would flatten the others.
_BUDGET_AT = 40


@dataclass(frozen=True)
class PhaseBar:
    phase: Phase
    running: bool
    # The time that ends the phase: its field, and its value once it is stamped.
    field: str
    ended_at: datetime | None
    can_stamp: bool
    width: float
    budget_at: float

    @property
    def took(self) -> str:
        return self.phase.in_words(formats.duration)[0] or formats.NOTHING

    @property
    def done(self) -> str:
        return self.field.removesuffix("_at")


def draw_phases(incident: Incident) -> list[PhaseBar]:
    running = running_phase(incident)
    shown = [running if running and running.name == one.name else one for one in phases(incident)]
    longest = max(one.seconds or 0 for one in shown) or 1
    ends = [getattr(incident, field) for field in PHASE_ENDS.values()]
    return [
        PhaseBar(
            phase=phase,
            running=phase is running,
            field=PHASE_ENDS[phase.name],
            ended_at=ends[index],
            can_stamp=incident.status == Incident.Status.OPEN and not any(ends[index:]),
            width=_width(phase, longest),
            budget_at=_BUDGET_AT if phase.budget_seconds else 0,
        )
        for index, phase in enumerate(shown)
    ]


def _width(phase: Phase, longest: float) -> float:
    whole = phase.budget_seconds * 100 / _BUDGET_AT if phase.budget_seconds else longest
    return round(100 * min((phase.seconds or 0) / whole, 1), 2)
