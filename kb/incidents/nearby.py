"""Which attempts a fault may have hit. Only the registry knows, so it is asked by a signal."""

import uuid
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Min
from django.dispatch import Signal

from kb.models.run import Run

# Arguments: run_id, attempt_id, nodes, at. A receiver returns a list of NearbyAttempt.
attempts_wanted = Signal()


@dataclass(frozen=True)
class NearbyAttempt:
    id: uuid.UUID
    run_id: int
    started_at: datetime
    nodes: frozenset[str]


def nearby_attempts(
    *, run_id: int | None, attempt_id: uuid.UUID | None, nodes: list[str], at: datetime
) -> list[NearbyAttempt]:
    """The named attempt, else the run's at that time, else those then on any of the nodes."""
    answers: list[Any] = attempts_wanted.send(
        None, run_id=run_id, attempt_id=attempt_id, nodes=nodes, at=at
    )
    return [attempt for _, answer in answers for attempt in answer]


def run_on(nodes: list[str], at: datetime) -> Run | None:
    """The run that was on these nodes at the time, if there was just one."""
    attempts = nearby_attempts(run_id=None, attempt_id=None, nodes=nodes, at=at) if nodes else []
    runs = {attempt.run_id for attempt in attempts}
    return Run.objects.get(id=runs.pop()) if len(runs) == 1 else None


def runs_by_node(nodes: list[str], at: datetime) -> dict[str, int]:
    """The id of the run that each of up to 1,000 nodes had at the time, if it had just one."""
    runs = defaultdict(set)
    for attempt in nearby_attempts(run_id=None, attempt_id=None, nodes=nodes, at=at):
        for name in attempt.nodes.intersection(nodes):
            runs[name].add(attempt.run_id)
    return {name: ids.pop() for name, ids in runs.items() if len(ids) == 1}


def run_of_attempt(attempt_id: uuid.UUID, named: str | None) -> Run | None:
    """The attempt's run, which has to be the `named` one. None while it is yet to be reported."""
    run = Run.objects.filter(attempts__id=attempt_id).first()
    if run and named not in (None, run.name):
        raise ValidationError({"attempt": f"This is not an attempt of {named}."})
    return run


def earliest_start(run: str | None, attempt_id: uuid.UUID | None) -> datetime | None:
    """When the attempt began, or else the run's first one."""
    runs = Run.objects.filter(**{"attempts__id": attempt_id} if attempt_id else {"name": run})
    return runs.aggregate(at=Min("attempts__started_at"))["at"]
