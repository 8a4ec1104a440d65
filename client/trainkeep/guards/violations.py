"""What follows from a guard's trip: an incident, and for an armed job a rollback."""

import logging
import time
from typing import Any

from trainkeep.api.client import timestamp
from trainkeep.api.disk import read_record, write_record
from trainkeep.api.errors import GuardTripped, ResumeError
from trainkeep.api.run_context import Link
from trainkeep.distributed.ranks import Ranks
from trainkeep.guards.judging import Guards, Trip

logger = logging.getLogger("trainkeep")

# A job that only reports may trip at every step. Each guard then speaks up this rarely.
_REMINDER_SECONDS = 600


def earlier_trips(link: Link, limits: Guards, *, armed: bool) -> list[dict[str, Any]]:
    """The run's armed trips so far. Refuses to start a job that was halted."""
    path = link.home / "trips.json"
    trips = (read_record(path) or {"trips": []})["trips"]
    if armed and limits.on_repeat == "halt" and trips and trips[-1]["halted"]:
        raise ResumeError(
            f"Run {link.run} is halted: its guards tripped twice at step {trips[-1]['step']}, "
            f"which points to the data. Mend that and delete {path}, or go on without those "
            "batches with Guards(on_repeat='skip')."
        )
    return trips


class Responder:
    """Every rank calls it with the same trips; rank 0 does the telling."""

    def __init__(
        self,
        link: Link,
        ranks: Ranks,
        limits: Guards,
        earlier: list[dict[str, Any]],
        *,
        armed: bool,
    ) -> None:
        self._link = link
        self._ranks = ranks
        self._limits = limits
        self._earlier = earlier
        self._armed = armed
        self._reported: dict[str, tuple[str, float]] = {}
        self.skipped_steps: dict[int, str] = {
            step: trip["incident"]
            for trip in earlier
            if trip["repeat"] and limits.on_repeat == "skip"
            for step in range(trip["step"], trip["step"] + trip["length"])
        }

    def note_skip(self, step: int) -> None:
        if self._ranks.is_first:
            text = f"The update of step {step} was skipped: its batches tripped a guard twice."
            logger.warning("%s", text)
            self._link.reporter.comment(self.skipped_steps[step], text)

    def respond(self, trip: Trip, occurred_at: float, suspect_since: float) -> None:
        if not self._armed:
            if self._ranks.is_first:
                self._report_only(trip, occurred_at, suspect_since)
            return
        first = next((each for each in self._earlier if each["step"] == trip.step), None)
        repeat = first if trip.cause == "numerics" and trip.guard != "weights_not_finite" else None
        halted = bool(repeat) and self._limits.on_repeat == "halt"
        title = trip.message
        if repeat:
            title += ", as before the rollback: the cause is the data, not the hardware"
        # Nobody raises before the incident is on disk: the launcher kills all at the first exit.
        self._ranks.on_first(
            lambda: self._roll_back(trip, title, occurred_at, suspect_since, repeat, halted)
        )
        if halted:
            raise GuardTripped(f"{title}. The run is halted until a person has looked.")
        skipping = ", and skips those batches" if repeat else ""
        raise GuardTripped(f"{title}. The next start rolls back{skipping}.")

    def _report_only(self, trip: Trip, occurred_at: float, suspect_since: float) -> None:
        incident, when = self._reported.get(trip.guard, (None, float("-inf")))
        if time.monotonic() - when < _REMINDER_SECONDS:
            return
        logger.warning("%s. The guards are not armed, so training goes on.", trip.message)
        if incident:
            self._link.reporter.comment(incident, f"{trip.message}.")
        elif trip.cause == "sdc":  # No matter of judgement: the weights are wrong.
            incident = self._file(trip, trip.message, occurred_at, suspect_since, {})
        else:
            incident = self._file(trip, trip.message, occurred_at, None, {}, taints_nothing=True)
        self._reported[trip.guard] = (incident, time.monotonic())

    def _roll_back(
        self,
        trip: Trip,
        title: str,
        occurred_at: float,
        suspect_since: float,
        repeat: dict[str, Any] | None,
        halted: bool,
    ) -> None:
        details = (
            {"verdict": "data", "repeats": repeat["incident"], "halted": halted} if repeat else {}
        )
        since = suspect_since if trip.cause != "dataloader" else None
        incident = self._file(trip, title, occurred_at, since, details)
        if repeat:
            text = f"Step {trip.step} tripped a guard again after the rollback: it is the data."
            self._link.reporter.comment(repeat["incident"], text)
        if trip.cause == "numerics":
            entry = {"step": trip.step, "length": trip.length, "incident": incident}
            entry.update(guard=trip.guard, repeat=bool(repeat), halted=halted)
            write_record(self._link.home / "trips.json", {"trips": [*self._earlier, entry]})

    def _file(
        self,
        trip: Trip,
        title: str,
        occurred_at: float,
        taint_since: float | None,
        details: dict[str, Any],
        **fields: Any,
    ) -> str:
        nodes = list(dict.fromkeys(self._ranks.nodes[rank] for rank in trip.ranks))
        details = {"guard": trip.guard, "armed": self._armed, **details}
        if 0 < len(trip.ranks) < self._ranks.size:
            details.update(ranks=trip.ranks[:100], hosts=nodes[:100])
        if taint_since is not None:
            # Vital: a registry that has not heard of it would offer a tainted checkpoint.
            fields.update(suspect_since=timestamp(taint_since), is_vital=True)
            self._link.journal.taint_since(taint_since)
        return self._link.reporter.file_incident(
            title,
            cause=trip.cause,
            source="guard",
            step=trip.step,
            # A NaN shows where a fault surfaced, which need not be where it lies.
            nodes=nodes if trip.cause == "sdc" else None,
            occurred_at=timestamp(occurred_at),
            details=details,
            **fields,
        )
