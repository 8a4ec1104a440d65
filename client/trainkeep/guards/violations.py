"""Responds to a guard violation: files an incident and, if the job stops, arranges a rollback."""

import logging
import time
from pathlib import Path
from typing import Any

from trainkeep.api.client import timestamp
from trainkeep.api.disk import read_record, write_record
from trainkeep.api.errors import GuardTripped, ResumeError
from trainkeep.api.run_context import RunContext
from trainkeep.distributed.team import Team
from trainkeep.guards.judging import Guards, Violation
from trainkeep.guards.rises import Rises

logger = logging.getLogger("trainkeep")

# An unarmed job may violate a guard at every step, so each guard reports at most this often.
_REMINDER_SECONDS = 600


def trips_path(context: RunContext) -> Path:
    return context.home / "trips.json"


def earlier_violations(context: RunContext, limits: Guards, *, armed: bool) -> list[dict[str, Any]]:
    """The trips that have stopped the run so far. Refuses to start a job that was halted."""
    path = trips_path(context)
    violations = (read_record(path) or {"trips": []})["trips"]
    last = violations[-1] if violations else {}
    if limits.on_repeat == "halt" and last.get("halted") and (armed or last.get("stops")):
        raise ResumeError(
            f"Run {context.run} is halted: its guards tripped twice at step "
            f"{violations[-1]['step']}, which points to the data. Fix that and delete "
            f"{path}, or go on without those batches with Guards(on_repeat='skip')."
        )
    return violations


class Responder:
    """Every rank calls it with the same violations; rank 0 reports them."""

    def __init__(
        self,
        context: RunContext,
        ranks: Team,
        limits: Guards,
        earlier: list[dict[str, Any]],
        *,
        armed: bool,
    ) -> None:
        self._context = context
        self._ranks = ranks
        self._limits = limits
        self._earlier = earlier
        self.armed = armed
        self._tainted_since: list[float] = []
        self._reported: dict[str, tuple[str, float]] = {}
        self.skipped_steps: dict[int, str] = {
            step: violation["incident"]
            for violation in earlier
            if violation["repeat"] and limits.on_repeat == "skip"
            for step in range(violation["step"], violation["step"] + violation["length"])
        }

    def rises(self, step: int) -> Rises:
        """What answers the divergences of an attempt that starts after `step`."""
        return Rises(self._context, self._ranks, step, self._tainted_since, armed=self.armed)

    def note_skip(self, step: int) -> None:
        if self._ranks.is_first:
            text = f"The update of step {step} was skipped: its batches tripped a guard twice."
            logger.warning("%s", text)
            self._context.reporter.comment(self.skipped_steps[step], text)

    def respond(self, violation: Violation, occurred_at: float, suspect_since: float) -> None:
        if not (self.armed or violation.stops):
            if self._ranks.is_first:
                self._report_only(violation, occurred_at, suspect_since)
            return
        first = next((each for each in self._earlier if each["step"] == violation.step), None)
        repeat = (
            first
            if violation.cause == "numerics" and violation.guard != "weights_not_finite"
            else None
        )
        halted = bool(repeat) and self._limits.on_repeat == "halt"
        title = violation.message
        if repeat:
            title += ", as before the rollback: the cause is the data, not the hardware"
        # Nobody raises before the incident is on disk: the launcher kills all at the first exit.
        self._ranks.on_first(
            lambda: self._roll_back(violation, title, occurred_at, suspect_since, repeat, halted)
        )
        if halted:
            message = f"{title}. The run is halted until a person has investigated."
            raise GuardTripped(message, violation.cause, is_halted=True)
        skipping = ", and skips those batches" if repeat else ""
        odd = sorted({self._ranks.nodes[rank] for rank in violation.ranks})
        message = f"{title}. The next start rolls back{skipping}."
        raise GuardTripped(message, violation.cause, odd if violation.cause == "sdc" else ())

    def _report_only(self, violation: Violation, occurred_at: float, suspect_since: float) -> None:
        incident, when = self._reported.get(violation.guard, (None, float("-inf")))
        if time.monotonic() - when < _REMINDER_SECONDS:
            return
        logger.warning("%s. The guards are not armed, so training goes on.", violation.message)
        if incident:
            self._context.reporter.comment(incident, f"{violation.message}.")
        elif violation.cause == "sdc":  # No matter of judgement: the weights are wrong.
            incident = self._file(violation, violation.message, occurred_at, suspect_since, {})
        else:
            incident = self._file(
                violation, violation.message, occurred_at, None, {}, taints_nothing=True
            )
        self._reported[violation.guard] = (incident, time.monotonic())

    def _roll_back(
        self,
        violation: Violation,
        title: str,
        occurred_at: float,
        suspect_since: float,
        repeat: dict[str, Any] | None,
        halted: bool,
    ) -> None:
        details = (
            {"verdict": "data", "repeats": repeat["incident"], "halted": halted} if repeat else {}
        )
        since = suspect_since if violation.cause != "dataloader" else None
        incident = self._file(violation, title, occurred_at, since, details)
        if repeat:
            text = (
                f"Step {violation.step} tripped a guard again after the rollback, "
                "so the cause is the data."
            )
            self._context.reporter.comment(repeat["incident"], text)
        if violation.cause == "numerics":
            entry = {"step": violation.step, "length": violation.length, "incident": incident}
            entry.update(guard=violation.guard, repeat=bool(repeat), halted=halted)
            entry.update(stops=violation.stops)
            write_record(trips_path(self._context), {"trips": [*self._earlier, entry]})

    def _file(
        self,
        violation: Violation,
        title: str,
        occurred_at: float,
        taint_since: float | None,
        details: dict[str, Any],
        **fields: Any,
    ) -> str:
        nodes = list(dict.fromkeys(self._ranks.nodes[rank] for rank in violation.ranks))
        # The server takes "armed" to say that the job has stopped.
        details = {"guard": violation.guard, "armed": self.armed or violation.stops, **details}
        if 0 < len(violation.ranks) < self._ranks.size:
            details.update(ranks=violation.ranks[:100], hosts=nodes[:100])
        if taint_since is not None:
            # Vital: a registry that has not received the incident would offer a tainted checkpoint.
            fields.update(suspect_since=timestamp(taint_since), is_vital=True)
            self._tainted_since.append(taint_since)
            self._context.offline_index.taint_since(taint_since)
        return self._context.reporter.file_incident(
            title,
            cause=violation.cause,
            source="guard",
            step=violation.step,
            # A NaN shows where a fault surfaced, which need not be where it lies.
            nodes=nodes if violation.cause == "sdc" else None,
            occurred_at=timestamp(occurred_at),
            details=details,
            **fields,
        )
