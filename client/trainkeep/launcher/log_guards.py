"""The library's guards, for a trainer of which only the output is known."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeep.api.disk import UnreadableRecord, read_record, write_record
from trainkeep.api.errors import GuardTripped, ResumeError, StartRefused
from trainkeep.api.run_context import RunContext
from trainkeep.diagnose.progress import Figures
from trainkeep.distributed.team import Alone
from trainkeep.divergence import WINDOW
from trainkeep.errors import TrainkeepError
from trainkeep.guards.judging import Guards, Judge, StepNumbers, Violation
from trainkeep.guards.rises import Rises
from trainkeep.guards.violations import Responder, earlier_violations, trips_path
from trainkeep.launcher.logged_losses import LoggedLosses

logger = logging.getLogger("trainkeep")

VARIABLE, MODES = "TRAINKEEP_LOG_GUARDS", ("on", "armed", "off")
# A log rounds a small gradient norm to 0.
_LIMITS = Guards(min_grad_norm=None)
# The next attempt takes its baseline from these.
_LOSSES_KEPT = 2_000
# What one heartbeat may carry.
_MOST_ROWS = 10_000


def refuse_if_halted(context: RunContext, mode: str) -> None:
    """A trainer that uses the library decides by itself, since it can skip the batches."""
    if mode == "off" or not _history_path(context).exists():
        return
    try:
        earlier_violations(context, _LIMITS, armed=mode == "armed")
    except ResumeError as error:
        raise StartRefused(
            f"Run {context.run} is halted: its guards tripped twice at one step, which points to "
            f"the data. Fix that and delete {trips_path(context)}."
        ) from error


class LogGuards:
    """Judges each logged loss, and keeps it for the run's curve. Any thread may call it."""

    def __init__(
        self,
        context: RunContext,
        mode: str,
        first_step: int,
        losses: LoggedLosses,
        on_trip: Callable[[GuardTripped], None],
    ) -> None:
        self._context, self._first_step, self._losses = context, first_step, losses
        self._is_judging, self._is_armed = mode != "off", mode == "armed"
        self._on_trip = on_trip
        self._lock = threading.Lock()
        self._judge = Judge(_LIMITS)
        self._rises: Rises | None = None
        self._step = first_step
        self._undrawn: deque[list[Any]] = deque(maxlen=_MOST_ROWS)
        self._history: deque[tuple[int, float]] = deque(maxlen=_LOSSES_KEPT)
        self._is_history_new = False
        # A loss that is not finite. If it stays so, the stop is its one incident.
        self._undecided: Violation | None = None

    def see(self, at: float, line: str, figures: Figures) -> None:
        with self._lock:
            if (numbers := self._losses.read(at, line, figures)) is None:
                return
            self._undrawn.append(numbers.for_the_curve())
            try:
                if self._is_judging:
                    self._answer(numbers)
            except GuardTripped as trip:
                self._is_judging = False
                self._on_trip(trip)
            except (TrainkeepError, OSError) as error:
                logger.warning("Step %d was not guarded: %s", numbers.step, error)

    def finish(self) -> None:
        """The command has ended."""
        with self._lock:
            self._report_undecided()

    def take_curve(self) -> list[list[Any]]:
        """The rows since the last call."""
        with self._lock:
            rows = list(self._undrawn)
            self._undrawn.clear()
        return rows

    def keep_up(self) -> None:
        """For each heartbeat: store the baseline, and learn whether a rise was accepted."""
        with self._lock:
            is_new, self._is_history_new = self._is_history_new, False
            history = list(self._history)
        if is_new:
            with suppress(OSError):
                write_record(_history_path(self._context), {"losses": history})
            if self._rises:
                self._rises.listen(self._step)

    def _answer(self, numbers: StepNumbers) -> None:
        step, end_of = numbers.step, self._losses.end_of
        rises = self._rises = self._rises or self._begin(step)
        self._step, self._is_history_new = step, True
        if self._losses.is_new_series:
            self._judge.expect_change(step, 1)
            self._history.clear()
        if rises.is_accepted:
            rises.end("accepted", step)
            self._rebase()
        if numbers.loss is not None:
            self._history.append((step, numbers.loss))
            self._report_undecided()
        for found in self._judge.judge(numbers):
            if not isinstance(found, Violation):
                if not rises.follow(found, step, end_of) or found.kind == "settled":
                    self._rebase()
            elif numbers.loss is None and not (found.stops or self._is_armed):
                self._undecided = found
            else:
                self._undecided = None
                self._respond(found)

    def _report_undecided(self) -> None:
        found, self._undecided = self._undecided, None
        if found:
            self._respond(found)

    def _respond(self, found: Violation) -> None:
        end_of = self._losses.end_of
        self._responder.respond(found, end_of(found.step), end_of(found.suspect_from_step))

    def _begin(self, step: int) -> Rises:
        """Judge as if the job had never stopped: by the losses that led to its checkpoint."""
        context, earlier = self._context, Judge(_LIMITS)
        with suppress(OSError, UnreadableRecord):
            for then, loss in (read_record(_history_path(context)) or {}).get("losses", []):
                if then <= self._first_step and then < step:
                    self._history.append((then, loss))
                    list(earlier.judge(StepNumbers(then, loss)))
        self._judge.restore(earlier.state())
        trips = earlier_violations(context, _LIMITS, armed=self._is_armed)
        self._responder = Responder(context, Alone(), _LIMITS, trips, armed=self._is_armed)
        return self._responder.rises(self._first_step)

    def _rebase(self) -> None:
        self._judge.rebase()
        self._history = deque(list(self._history)[-WINDOW:], _LOSSES_KEPT)


def _history_path(context: RunContext) -> Path:
    return context.home / "logged-losses.json"
