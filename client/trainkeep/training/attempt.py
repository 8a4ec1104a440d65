"""Reports one start of a job to the registry: its beginning, and the reason for its end."""

import logging
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from typing import Any

import torch

from trainkeep.api.client import timestamp
from trainkeep.api.errors import GuardTripped, ResumeError
from trainkeep.api.reporter import Reporter
from trainkeep.diagnose import mask_secrets
from trainkeep.distributed import launch
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.stop_signals import StopWatcher
from trainkeep.training.handover import Handover

logger = logging.getLogger("trainkeep")

_ROLL_CALL_SECONDS = 3.0
# Schedulers wait 30 s by default between SIGTERM and SIGKILL.
_LAST_WORDS_SECONDS = 15.0


class Attempt:
    """Made on every rank at once. Only rank 0 reports."""

    def __init__(
        self,
        reporter: Reporter,
        ranks: Ranks,
        started_at: float,
        fleet: str | None,
        finish_work: Callable[[float], None],
    ) -> None:
        self._reporter = reporter
        self._ranks = ranks
        self._finish_work = finish_work
        self._handover = Handover.from_environment()
        self._stop_reason: str | None = None
        self._judging_stop = threading.Lock()
        self.id: str = ranks.on_first(lambda: self._open(started_at, fleet))
        reporter.attempt = self.id
        self._watcher = StopWatcher(self._on_stop)

    def end(self, reason: str | None, error: BaseException | None, step: int) -> None:
        with self._judging_stop:
            stopped = self._stop_reason
        self._watcher.close()
        if not self._ranks.is_first:
            return
        # After a stop signal, an error is only a side effect of the other ranks exiting.
        reason = reason or stopped or _reason_for(error)
        explained = isinstance(error, GuardTripped)
        if (
            reason == "failed"
            and isinstance(error, Exception)
            and not (explained or self._handover)
        ):
            self._report_crash(error, step)
        self._report_end(reason, explained=explained)

    def _open(self, started_at: float, fleet: str | None) -> str:
        facts: dict[str, Any] = {
            "nodes": list(dict.fromkeys(self._ranks.nodes)),
            "world_size": self._ranks.size,
            "gpus": self._ranks.size if torch.cuda.is_available() else None,
        }
        opening = self._handover.claim(self._reporter.run) if self._handover else None
        if opening is None:
            self._reporter.open_attempt(
                id=str(uuid.uuid4()),
                started_at=timestamp(started_at),
                fleet=fleet,
                environment={**launch.describe_launch(), "torch": str(torch.__version__)},
                **facts,
            )
        else:
            self._reporter.attempt = opening["id"]
            if "started_at" in opening:  # The wrapper's own request may wait in another spool.
                self._reporter.open_attempt(**{"clock": {}, **opening})
            self._reporter.update_attempt(**facts)
        if self._handover:
            self._handover.note(attempt=self._reporter.attempt, reason=None, explained=False)
        return str(self._reporter.attempt)

    def _report_crash(self, error: Exception, step: int) -> None:
        log = mask_secrets("".join(traceback.format_exception(error))[-100_000:])
        summary = mask_secrets(f"{type(error).__name__}: {error}").splitlines()[0]
        cause = "checkpoint" if isinstance(error, ResumeError) else None
        self._reporter.file_incident(summary, source="crash", cause=cause, step=step, log=log)

    def _report_end(self, reason: str, *, explained: bool = False) -> None:
        self._reporter.end_attempt(reason)
        if self._handover:
            self._handover.note(reason=reason, explained=explained)

    def _on_stop(self, fatal: bool) -> None:
        with self._judging_stop:
            if self._stop_reason is None:
                self._stop_reason = self._why_stopped()
        # If the script handles the signal, a SIGKILL may still come before it has finished.
        if self._ranks.is_first:
            self._report_end(self._stop_reason)
        elif fatal:  # Or rank 0 might see this one vanish before its own signal has come.
            time.sleep(1)
        if fatal:
            self._finish_work(_LAST_WORDS_SECONDS)

    def _why_stopped(self) -> str:
        """A launcher also sends SIGTERM to the survivors of a crash, so count who got it."""
        try:
            self._ranks.post("stop", True)
            if not self._ranks.is_first:
                return "stopped"
            if reason := launch.scheduler_stop_reason():
                return reason
            self._ranks.collect("stop", _ROLL_CALL_SECONDS)
        except (TimeoutError, RuntimeError):
            return "failed"
        return launch.outside_stop_reason()


def _reason_for(error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "cancelled"
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return "completed"
    return launch.scheduler_stop_reason() or "failed"
