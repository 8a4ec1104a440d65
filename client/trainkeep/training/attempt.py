"""Reports one start of a job to the registry: its beginning, and the reason for its end."""

import threading
import time
import traceback
import uuid
from collections.abc import Callable
from typing import Any

import torch

from trainkeep.api.errors import GuardTripped, ResumeError, StateMismatch
from trainkeep.api.run_context import RunContext
from trainkeep.distributed import launch
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.stop_signals import StopWatcher
from trainkeep.training import restarts
from trainkeep.training.beginning import describe_beginning
from trainkeep.training.handover import Handover
from trainkeep.training.last_words import Crash, LastWords
from trainkeep.training.supervision import Marks, own_marks

_ROLL_CALL_SECONDS = 3.0
# Schedulers wait 30 s by default between SIGTERM and SIGKILL.
_LAST_WORDS_SECONDS = 15.0
_LAST_SAVE_SECONDS = 14.0
# A supervisor sends on whatever is left.
_ORDERED_STOP_SECONDS = 0.5


class Attempt:
    """Made on every rank at once. Rank 0 reports, and so does the first rank that fails."""

    def __init__(
        self,
        context: RunContext,
        ranks: Ranks,
        started_at: float,
        fleet: str | None,
        marks: list[str],
        finish_work: Callable[[float], None],
    ) -> None:
        self._reporter = context.reporter
        self._ranks = ranks
        self._nodes = list(dict.fromkeys(ranks.nodes))
        self._finish_work = finish_work
        self._handover = Handover.from_environment()
        self._marks = own_marks()
        self._stop_reason: str | None = None
        self._crash_reason: str | None = None
        self._judging_stop = threading.Lock()
        self.id: str = ranks.on_first(lambda: self._open(started_at, fleet, marks))
        self._reporter.attempt = self.id
        self._words = LastWords(context, self._nodes, "rank", ranks.rank)
        if ranks.is_first:
            self._words.forget_old()
        self._watcher = StopWatcher(self._on_stop)

    def tell_of_crash(self, error: BaseException | None, step: int) -> None:
        """Call it as soon as the error is known: a launcher may end this process at any moment."""
        if isinstance(error, GuardTripped):
            self._words.note_guard(error)
        if not isinstance(error, Exception) or isinstance(error, GuardTripped):
            return
        crash = Crash(
            f"{type(error).__name__}: {error}".splitlines()[0],
            "".join(traceback.format_exception(error))[-100_000:],
            cause="checkpoint" if isinstance(error, ResumeError) else None,
            step=step,
            details={"rank": self._ranks.rank, "host": self._ranks.node},
        )
        if isinstance(error, StateMismatch):
            crash.blame_no_machine()
        with self._judging_stop:
            was_stopped = self._stop_reason not in (None, "failed") or self._marks.has(Marks.STOP)
            self._crash_reason = self._words.tell(crash, was_stopped=was_stopped)

    def end(self, reason: str | None, error: BaseException | None) -> None:
        with self._judging_stop:
            stopped = self._stop_reason
        self._watcher.close()
        if self._ranks.is_first and not self._marks.has(Marks.STOP):
            reason = reason or self._crash_reason or stopped or self._reason_for(error)
            self._report_end(reason, explained=isinstance(error, GuardTripped))

    def _open(self, started_at: float, fleet: str | None, marks: list[str]) -> str:
        facts: dict[str, Any] = {"nodes": self._nodes, "world_size": self._ranks.size}
        gpus = self._ranks.size if torch.cuda.is_available() else None
        environment: dict[str, Any] = {"torch": str(torch.__version__)}
        environment |= {restarts.FIELD: marks} if marks else {}
        opening = self._handover.claim(self._reporter.run) if self._handover else None
        if opening is None:
            self._reporter.open_attempt(
                id=str(uuid.uuid4()),
                fleet=fleet,
                environment=launch.describe_launch() | environment,
                **facts | describe_beginning(started_at, len(self._nodes), gpus),
            )
        else:
            self._reporter.attempt = opening["id"]
            if "started_at" in opening:  # The wrapper's own request may wait in another spool.
                self._reporter.open_attempt(**{"clock": {}, **opening})
            gpus = None if opening.get("gpus") else gpus
            self._reporter.update_attempt(environment=environment, gpus=gpus, **facts)
        if self._handover:
            self._handover.note(attempt=self._reporter.attempt, reason=None, explained=False)
        return str(self._reporter.attempt)

    def _report_end(self, reason: str, *, explained: bool = False) -> None:
        self._reporter.end_attempt(reason)
        if self._handover:
            self._handover.note(reason=reason, explained=explained)

    def _on_stop(self, fatal: bool) -> None:
        if self._marks.has(Marks.STOP):
            if fatal:
                self._finish_work(_ORDERED_STOP_SECONDS)
            return
        deadline = time.monotonic() + _LAST_SAVE_SECONDS
        with self._judging_stop:
            if self._stop_reason is None:
                self._stop_reason = self._crash_reason or self._why_stopped()
        # If the script handles the signal, a SIGKILL may still come before it has finished.
        if self._ranks.is_first:
            self._report_end(self._stop_reason)
        elif fatal:  # Or rank 0 might see this one vanish before its own signal has come.
            time.sleep(1)
        if fatal and self._marks.has(Marks.SAVE):
            # The training goes on meanwhile, and takes the mark away when it has saved.
            while self._marks.has(Marks.SAVE) and time.monotonic() < deadline:
                time.sleep(0.1)
            if self._ranks.is_first:
                self._report_end(self._stop_reason)
        if fatal:
            self._finish_work(_LAST_WORDS_SECONDS)

    def _why_stopped(self) -> str:
        """A launcher also sends SIGTERM to the survivors of a crash, so count who got it."""
        ranks, were_all_stopped = self._ranks, True
        try:
            ranks.post("stop", True)
        except RuntimeError:  # The store was in a process that is gone.
            were_all_stopped = False
        if not ranks.is_first:
            if ranks.rank == ranks.size - 1:
                self._words.stand_in_for_first()
            return "stopped"
        if reason := self._words.why_ending():
            return reason
        try:
            ranks.collect("stop", _ROLL_CALL_SECONDS)
        except (TimeoutError, RuntimeError):
            were_all_stopped = False
        if not were_all_stopped:
            return "lost" if self._words.has_stop() else "failed"
        return self._words.why_ending(was_warned=True) or launch.outside_stop_reason()

    def _reason_for(self, error: BaseException | None) -> str:
        if isinstance(error, KeyboardInterrupt):
            return "cancelled"
        was_warned = self._watcher.was_warned
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            if not (was_warned or self._words.has_failure()):
                return "completed"
            return self._words.why_ending(was_warned=was_warned) or "completed"
        if reason := self._words.why_ending(was_warned=was_warned):
            return reason
        return launch.outside_stop_reason() if self._words.has_stop() else "failed"
