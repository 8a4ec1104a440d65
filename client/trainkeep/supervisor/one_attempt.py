"""Runs one attempt to its end, and finds out what ended it."""

import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from trainkeep.api.run_context import RunContext
from trainkeep.hostlist import compress
from trainkeep.launcher.signals import Signals
from trainkeep.slurm import own_job
from trainkeep.supervisor.faults import Fault, Outcome
from trainkeep.supervisor.launchers import Launcher
from trainkeep.supervisor.watching import Intervention, Watch
from trainkeep.training.handover import Handover
from trainkeep.training.last_words import LastWords

_TICK_SECONDS, _LOOK_SECONDS = 0.05, 0.25
# The node at fault may exit a moment after the first of its peers.
_LAST_WORDS_SECONDS = 1.0
_GRACE_AFTER_A_CRASH = 1.0
# After SIGTERM from outside, the scheduler's SIGKILL decides how long there is.
_GRACE_FOR_A_LAST_SAVE = 600.0
# More silent nodes than this were stopped, and did not all fail at once.
_MOST_PROBED = 8


@dataclass
class OneAttempt:
    context: RunContext
    launcher: Launcher
    signals: Signals
    watch: Watch
    handover: Handover
    # Called often, for work that goes on beside the attempt.
    meanwhile: Callable[[], None]
    # Whether the trainer can make a last save when it is asked to.
    can_save: Callable[[], bool]
    saves_by_signal: bool

    def run(self) -> Outcome:
        self._wrappers = self.watch.wrappers
        self._asked_to_save_at: int | None = None
        outcome = self._judge(self._watch_until_it_ends())
        self._follow_trainer()
        if outcome.reason != "completed":
            self.context.reporter.end_attempt(outcome.reason)
        shutil.rmtree(self._wrappers.board.directory, ignore_errors=True)
        statuses = [note["status"] for note in self._wrappers.endings() if not note["was_ordered"]]
        status = next(filter(None, statuses), int(outcome.reason != "completed"))
        return replace(outcome, status=status, slow=self.watch.slow)

    def _watch_until_it_ends(self) -> Intervention | None:
        wrappers, looked_at = self._wrappers, 0.0
        while not wrappers.have_exited():
            if self.signals.was_told_to_stop:
                wrappers.tell(do="leave")
                wrappers.wait(_GRACE_FOR_A_LAST_SAVE)
                return None
            if any(wrappers.statuses()) or any(note["status"] for note in wrappers.endings()):
                self._stop_the_rest()
                return None
            if time.monotonic() - looked_at > _LOOK_SECONDS:
                self._follow_trainer()
                self.meanwhile()
                if stop := self._time_is_up() or self.watch.look():
                    self._words().note_stop()
                    wrappers.stop("order", stop.grace)
                    return stop
                looked_at = time.monotonic()
            time.sleep(_TICK_SECONDS)
        wrappers.wait(0)
        return None

    def _stop_the_rest(self) -> None:
        wrappers, deadline = self._wrappers, time.monotonic() + _LAST_WORDS_SECONDS
        if any(note["was_signalled"] or note["was_warned"] for note in wrappers.endings()):
            # The scheduler is stopping the job, and the other nodes may still be saving.
            deadline += 30
        while not (wrappers.have_exited() or self._words().has_cause()):
            if time.monotonic() > deadline:
                break
            time.sleep(_TICK_SECONDS)
        wrappers.stop("crash", _GRACE_AFTER_A_CRASH)

    def _time_is_up(self) -> Intervention | None:
        """Ask for a last save, and stop once it is made or there is no time left for it."""
        limit, was_warned = self.watch.limit, self.signals.was_warned
        if not (limit.is_near() or was_warned):
            return None
        if self.watch.journal.observes:
            self.watch.journal.decided_once("limit", "Asking for a last save, then requeueing.")
            return None
        if self._asked_to_save_at is None:
            limit.refresh()
            if not (limit.is_near() or was_warned):
                return None
            self._asked_to_save_at = self.watch.saved_step()
            self._wrappers.tell(do="save")
        has_saved = self.watch.saved_step() > self._asked_to_save_at
        is_late = limit.left() <= limit.save_before / 10 or (was_warned and not self.can_save())
        return (
            Intervention("time_limit", None, limit.save_before / 20)
            if has_saved or is_late
            else None
        )

    def _follow_trainer(self) -> None:
        """A torchrun that restarts its workers by itself opens further attempts."""
        reporter = self.context.reporter
        reporter.attempt = self.handover.read().get("attempt") or reporter.attempt
        self.watch.standing.follow(reporter.attempt)

    def _words(self) -> LastWords:
        return LastWords(
            self.context, self._wrappers.nodes, "supervisor", len(self._wrappers.nodes)
        )

    def _judge(self, stop: Intervention | None) -> Outcome:
        self._follow_trainer()
        wrappers, endings = self._wrappers, self._wrappers.endings()
        is_calm = not any(note["was_signalled"] or note["was_warned"] for note in endings)
        has_failed = any(wrappers.statuses()) or any(note["status"] for note in endings)
        if is_calm and not (stop or has_failed or self._asked_to_save_at is not None):
            return Outcome("completed")
        slurm = own_job.find_stop(wrappers.nodes)
        if slurm.lost_nodes:
            return self._lost(list(slurm.lost_nodes), is_down_in_slurm=True)
        if slurm.reason in ("cancelled", "preempted", "time_limit"):
            return Outcome(slurm.reason)
        if self.signals.was_told_to_stop or slurm.reason:
            is_limit = slurm.is_near_limit and signal.SIGINT not in self.signals.received
            return Outcome(slurm.reason or ("time_limit" if is_limit else "cancelled"))
        if not (stop or has_failed or self._words().has_failure()):
            # It exited by itself. After a warning, that is how many trainers answer.
            is_warned = not is_calm or (self.saves_by_signal and self._asked_to_save_at is not None)
            return Outcome("time_limit" if is_warned and slurm.is_near_limit else "completed")
        if stop and not (stop.fault and stop.fault.cause == "hang"):
            return Outcome(stop.reason, stop.fault)
        if not is_calm and slurm.is_near_limit and not self._words().has_cause():
            return Outcome("time_limit")
        if endings and not wrappers.silent_nodes() and all(n["was_signalled"] for n in endings):
            return Outcome("cancelled")
        if not self._can_write():
            return Outcome("failed", Fault("storage", f"{self.context.home} cannot be written to"))
        silent = wrappers.silent_nodes()
        probed = silent if len(silent) <= _MOST_PROBED else []
        if dead := [node for node in probed if not self.launcher.answers(node)]:
            return self._lost(dead, is_down_in_slurm=False)
        return Outcome("failed", stop.fault if stop else self._from_last_words())

    def _lost(self, nodes: list[str], *, is_down_in_slurm: bool) -> Outcome:
        how = "went down under the job" if is_down_in_slurm else "stopped answering"
        title = f"{compress(nodes)} {how}"
        self.context.reporter.file_incident(title, source="crash", cause="host", nodes=nodes)
        return Outcome("failed", Fault("host", title, nodes, is_down_in_slurm=is_down_in_slurm))

    def _from_last_words(self) -> Fault:
        words = self._words().first_cause()
        if words is None:
            return Fault("unknown", "The job ended with no last words", is_sure=False)
        return Fault(
            words["cause"],
            words["title"],
            [node for node in words["nodes"] if node in self._wrappers.nodes],
            is_sure=words["is_sure"],
            rolls_back=words.get("is_guard", False),
            is_halted=words.get("is_halted", False),
        )

    def _can_write(self) -> bool:
        try:
            with tempfile.TemporaryFile(dir=self.context.home, buffering=0) as probe:
                return bool(probe.write(b"x"))
        except OSError:
            return False
