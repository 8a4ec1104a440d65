"""Answers a divergence: taints from its onset, lifts that again, and rolls back once at most."""

import logging
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainkeep.api.client import route, timestamp
from trainkeep.api.disk import UnreadableRecord, read_record, write_record
from trainkeep.api.errors import GuardTripped
from trainkeep.api.run_context import RunContext
from trainkeep.distributed.team import Team
from trainkeep.divergence import Change
from trainkeep.errors import TrainkeepError

logger = logging.getLogger("trainkeep")

# Two rises this close together, in two attempts, are the same one.
_NEAR_STEPS = 50
# A script may announce a change this long after the loss has shown it.
_LATE_STEPS = 100
_REQUEST_SECONDS = 5.0
_ENDINGS = {
    "came_back": "The loss has come back",
    "settled": "The loss has fallen steadily since it rose, and that is its new baseline",
    "announced": "The script has announced the change of the loss",
    "accepted": "A person has accepted the loss's new level",
}


class Rises:
    """Every rank calls it with the same changes. Rank 0 keeps the record, and reports."""

    def __init__(
        self,
        context: RunContext,
        ranks: Team,
        first_step: int,
        other_taint: list[float],
        *,
        armed: bool,
    ) -> None:
        """`other_taint` has the times from which the other guards taint this attempt."""
        self._context, self._ranks, self._armed = context, ranks, armed
        self._first_step, self._other_taint = first_step, other_taint
        self._path = context.home / "rises.json"
        self._route = route("runs", context.run, "loss-changes")
        self._lock = threading.Lock()
        # By id: the `onset_step`, the `step` at which it was found, and its `outcome`.
        self._known: dict[str, dict[str, Any]] = {}
        self._has_heard = False
        self._open: str | None = None
        self._open_onset, self._open_since = 0, 0.0
        if ranks.is_first:
            with suppress(UnreadableRecord, OSError):
                self._known = read_record(self._path) or {}
            if self._unanswered():
                self.listen(first_step)

    @property
    def is_accepted(self) -> bool:
        """On rank 0: whether a person has accepted the rise that is going on."""
        return self._known.get(self._open or "", {}).get("outcome") == "accepted"

    def listen(self, step: int) -> None:
        """On rank 0, from any thread: learn of rises that were accepted, or that it never saw."""
        is_ahead = any(each["step"] + _NEAR_STEPS >= step for each in self._unanswered())
        client = self._context.client
        if client is None or (self._has_heard and not self._open and not is_ahead):
            return
        with suppress(TrainkeepError, OSError):
            answer = client.with_timeout(_REQUEST_SECONDS).get(self._route, kind="divergence")
            self._has_heard = True
            for each in answer["results"]:
                if each["id"] not in self._known:
                    facts = {name: each[name] for name in ("onset_step", "step", "outcome")}
                    self._note(each["id"], **facts)
                elif each["outcome"] == "accepted" != self._known[each["id"]]["outcome"]:
                    self._note(each["id"], outcome="accepted")

    def follow(self, change: Change, step: int, end_of: Callable[[int], float]) -> bool:
        """Answer a rise or its end. Returns False if the loss is to be the new baseline instead."""
        if change.kind == "diverged":
            return self.begin(change, step, end_of(change.onset), end_of(change.onset - 1))
        self.end(change.kind, step)
        return True

    def begin(self, change: Change, step: int, occurred_at: float, suspect_since: float) -> bool:
        """Answer a divergence. Returns False if its level is to be the new baseline instead."""
        title = (
            f"The loss has diverged since step {change.onset}: "
            f"it is {change.level:.4g}, up from {change.baseline:.4g}"
        )
        facts = {"title": title, "onset_step": change.onset, "step": step}
        # Nobody raises before the report is on disk: the launcher kills all at the first exit.
        self._open = self._ranks.on_first(lambda: self._file(facts, occurred_at, suspect_since))
        self._open_onset, self._open_since = change.onset, suspect_since
        if self._open and self._armed:
            raise GuardTripped(f"{title}. The next start rolls back.")
        return self._open is not None

    def end(self, outcome: str, step: int) -> None:
        """The rise that is going on is over, and its taint lifts."""
        rise, self._open = self._open, None
        if rise is None or not self._ranks.is_first:
            return
        logger.warning("%s, at step %d. The rise taints nothing now.", _ENDINGS[outcome], step)
        self._note(rise, outcome=outcome)
        if outcome != "accepted":
            path = route("runs", self._context.run, "loss-changes", rise, "end")
            self._context.reporter.send(
                "POST", path, outcome=outcome, step=step, ended_at=timestamp()
            )
        index = self._context.offline_index
        index.lift_since(self._open_since)
        if self._other_taint:
            index.taint_since(min(self._other_taint))

    def announce(self, step: int, reason: str) -> bool:
        """Record a change that the script means. Returns False if it sets no new baseline."""
        if self._ranks.is_first:
            self._send(str(uuid.uuid4()), kind="announced", title=reason, step=step)
        if self._open and step - self._open_onset > _LATE_STEPS:
            if self._ranks.is_first:
                logger.warning("The loss diverged long before this change, so its taint stands.")
            return False
        self.end("announced", step)
        return True

    def _file(self, facts: dict[str, Any], occurred_at: float, suspect_since: float) -> str | None:
        """Return the id of a rise that taints."""
        steps = {"onset_step": facts["onset_step"], "step": facts["step"]}
        same = {key: each for key, each in self._known.copy().items() if self._is_same(each, steps)}
        for key, each in same.items():
            if each["outcome"] in ("accepted", "repeated"):
                self._note(key, step=max(each["step"], steps["step"]))
                return None
        rise, facts = str(uuid.uuid4()), {**facts, "occurred_at": timestamp(occurred_at)}
        if any(not each["outcome"] for each in same.values()):
            facts["title"] += ", as before the rollback"
            logger.warning("%s. Another would not help, so training goes on.", facts["title"])
            self._note(rise, outcome="repeated", **steps)
            self._send(rise, kind="divergence", is_repeat=True, **facts)
            return None
        if not self._armed:
            logger.warning("%s. Training goes on, and what it saves is tainted.", facts["title"])
        self._context.offline_index.taint_since(suspect_since)
        facts.update(suspect_since=timestamp(suspect_since), has_stopped=self._armed)
        # Vital: a registry that has not received it would offer a tainted checkpoint.
        self._send(rise, kind="divergence", is_vital=True, **facts)
        self._note(rise, outcome="", **steps)
        return rise

    def _is_same(self, earlier: dict[str, Any], rise: dict[str, Any]) -> bool:
        if rise["onset_step"] > earlier["step"] + _NEAR_STEPS:
            return False
        # What the script now does from its start, such as reading new data, shows at once.
        is_at_once = 0 < self._first_step >= rise["onset_step"] - _NEAR_STEPS
        return is_at_once or rise["step"] >= earlier["onset_step"] - _NEAR_STEPS

    def _unanswered(self) -> list[dict[str, Any]]:
        return [each for each in self._known.copy().values() if not each["outcome"]]

    def _note(self, rise: str, **facts: Any) -> None:
        with self._lock:
            self._known[rise] = self._known.get(rise, {}) | facts
            try:
                write_record(self._path, self._known)
            except OSError as error:
                logger.warning("Cannot update %s: %s", self._path, error)

    def _send(self, change: str, **fields: Any) -> None:
        reporter = self._context.reporter
        context: dict[str, Any] = {"id": change, "attempt": reporter.attempt}
        reporter.send("POST", self._route, detected_at=timestamp(), **context, **fields)
