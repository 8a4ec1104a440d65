"""How long each phase of an incident may take, and how long it took."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.incident import Incident
from trainkeep.causes import CAUSES, GPU_CAUSES
from trainkeep.reliability import spoken_duration
from trainkeep_site.accounts import audit

# Each phase, and the time that ends it.
PHASE_ENDS = {
    "detect": "detected_at",
    "localize": "localized_at",
    "restart": "restarted_at",
    "recover": "recovered_at",
}
TIMES = ("occurred_at", *PHASE_ENDS.values())
# In an incident's details: the job had recovered by this time, but nobody knows how long before.
RECOVERED_BY = "recovered_no_later_than"
DEFAULT_SECONDS = {"detect": 300.0, "localize": 300.0, "restart": 300.0, "recover": 600.0}
GPU_DETECT_SECONDS = 60.0
# The budgets that causes have of their own from the start, by (phase, cause).
_OWN_DEFAULTS = {("detect", cause): GPU_DETECT_SECONDS for cause in GPU_CAUSES}


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float | None
    budget_seconds: float | None
    over: bool

    def in_words(self, spoken: Callable[[float], str] = spoken_duration) -> tuple[str, str]:
        """Its length and its budget. An overrun that rounding would hide is given in seconds."""
        took, budget = (
            "" if one is None else spoken(one) for one in (self.seconds, self.budget_seconds)
        )
        if self.over and took == budget and self.seconds and self.budget_seconds:
            took = f"{budget} + {math.ceil(self.seconds - self.budget_seconds):,} s"
        return took, budget


class FleetBudgets:
    """A fleet's budgets through time, read with one query."""

    def __init__(self, fleet: Fleet) -> None:
        self._rows = list(fleet.budgets.order_by("since", "id"))

    def chosen(self, at: datetime | None = None) -> dict[tuple[str, str], float]:
        """What operators had set at a time, by (phase, cause). A blank cause stands for all."""
        at = at or timezone.now()
        latest = {(row.phase, row.cause): row.seconds for row in self._rows if row.since <= at}
        return {key: seconds for key, seconds in latest.items() if seconds is not None}

    def for_cause(self, cause: str, at: datetime | None = None) -> dict[str, float]:
        """Seconds by phase: the cause's own budget, else the fleet's, else the default."""
        chosen = _OWN_DEFAULTS | self.chosen(at)
        return {
            phase: chosen.get((phase, cause), chosen.get((phase, ""), default))
            for phase, default in DEFAULT_SECONDS.items()
        }


@transaction.atomic
def set_budget(
    fleet: Fleet, *, phase: str, cause: str = "", seconds: float | None, actor: str
) -> None:
    """Set a budget for faults that occur from now on. None goes back to the default."""
    if phase not in PHASE_ENDS:
        raise ValidationError({"phase": f"The phases are: {', '.join(PHASE_ENDS)}."})
    if cause and cause not in CAUSES:
        raise ValidationError({"cause": f"The causes are: {', '.join(CAUSES)}."})
    if seconds is not None and not (math.isfinite(seconds) and 1 <= seconds <= 365 * 86_400):
        raise ValidationError({"seconds": "A budget lies between one second and one year."})
    before = FleetBudgets(fleet)
    if before.chosen().get((phase, cause)) != seconds:
        now = timezone.now()
        fleet.budgets.create(phase=phase, cause=cause, seconds=seconds, since=now, actor=actor)
        audit.record(
            actor,
            "budget.set",
            fleet.name,
            phase=phase,
            cause=cause or "any without its own",
            old_seconds=before.for_cause(cause)[phase],
            new_seconds=FleetBudgets(fleet).for_cause(cause)[phase],
        )


def phases(incident: Incident) -> list[Phase]:
    """The four phases, without a query. One whose end is not known has no length.

    A phase begins at the last time that is known, so a skipped stamp hides no time.
    Planned and manual stops have no budgets.
    """
    found, began = [], incident.occurred_at
    for name, field in PHASE_ENDS.items():
        ended = getattr(incident, field)
        is_timed = ended and not (name == "recover" and _is_only_a_bound(incident, ended))
        seconds = (ended - began).total_seconds() if is_timed else None
        budget = incident.budgets.get(name) if incident.kind == Incident.Kind.UNPLANNED else None
        over = seconds is not None and budget is not None and seconds > budget
        found.append(Phase(name, seconds, budget, over))
        began = ended or began
    return found


def _is_only_a_bound(incident: Incident, recovered_at: datetime) -> bool:
    """It is no longer one once somebody has corrected the time."""
    return bool(incident.details.get(RECOVERED_BY) == recovered_at.astimezone(UTC).isoformat())


def running_phase(incident: Incident, now: datetime | None = None) -> Phase | None:
    """The phase that an open incident is in, with its length so far."""
    if incident.status != Incident.Status.OPEN or incident.leaves_job_running:
        return None
    last = max(index for index, field in enumerate(TIMES) if getattr(incident, field))
    if last == len(PHASE_ENDS):
        return None
    # An incident that is on record has been detected, whether or not that was stamped.
    phase = phases(incident)[max(last, 1)]
    began = (
        getattr(incident, TIMES[last]) if last else max(incident.occurred_at, incident.created_at)
    )
    now = now or timezone.now()
    if incident.occurred_at > now:
        # A clock that runs ahead must not hold off the pager.
        began = incident.created_at
    seconds = max(0.0, (now - began).total_seconds())
    budget = phase.budget_seconds
    return Phase(phase.name, seconds, budget, budget is not None and seconds > budget)
