"""Carries out a decision: a pause before the restart, a requeue, or a call for a person."""

import time
from contextlib import suppress
from dataclasses import dataclass

from trainkeep.api.run_context import RunContext
from trainkeep.launcher.signals import Signals
from trainkeep.slurm import own_job
from trainkeep.supervisor.decisions import Decision
from trainkeep.supervisor.journal import Journal
from trainkeep.supervisor.launchers import Launcher
from trainkeep.supervisor.memory import Memory
from trainkeep.supervisor.pool import Pool
from trainkeep.supervisor.standing import Standing
from trainkeep.supervisor.time_limit import TimeLimit

# The status with which a job that will run again leaves: EX_TEMPFAIL.
_REQUEUED = 75


@dataclass
class Actions:
    """Each method returns the supervisor's exit status, or None to start again."""

    context: RunContext
    launcher: Launcher
    signals: Signals
    memory: Memory
    pool: Pool
    standing: Standing
    journal: Journal
    limit: TimeLimit
    # How long a job that cannot go on keeps its nodes for a person.
    hold: float

    def carry_out(self, decision: Decision, incident: str | None = None) -> int | None:
        if decision.action == "give_up":
            return self._give_up(decision.text, incident)
        effects = {"remedy": decision.remedy, "exclude": decision.exclude, "page": decision.page}
        self.journal.decided(decision.text, incident=incident, **effects)
        if self.journal.observes:
            return 1
        self.pool.put_aside(decision.leave)
        self.memory.save(self.context.home)
        if decision.leave and not self.standing.is_away:
            self.standing.refresh()  # To see the nodes barred, before anyone can repair them.
        until_last_save = self.limit.left() - self.limit.save_before
        self.signals.sleep(max(0.0, min(decision.pause, until_last_save)))
        if decision.action == "restart":
            return None
        self.context.reporter.flush(10.0)
        if own_job.find_stop([]).reason == "cancelled":
            return 1
        if obstacle := self._requeue():
            return self._give_up(f"The job cannot be requeued: {obstacle.rstrip('.')}.", incident)
        return _REQUEUED

    def after_a_stop_between_attempts(self) -> int:
        is_to_come_back = own_job.find_stop([]).reason in ("time_limit", "preempted")
        if is_to_come_back and not self.journal.observes:
            return 1 if self._requeue() else _REQUEUED
        return 1

    def _requeue(self) -> str | None:
        """Keep the job off the unfit nodes that it has had, and no longer off repaired ones."""
        memory, before = self.memory, self.memory.avoided
        memory.avoided = sorted(self.pool.unfit() & {*before, *self.pool.allocated})
        memory.save(self.context.home)
        return self.launcher.requeue(memory.avoided, [n for n in before if n not in memory.avoided])

    def _give_up(self, why: str, incident: str | None) -> int | None:
        hold = 0 if self.signals.was_told_to_stop or self.journal.observes else self.hold
        request, text = self.context.home / "try-again", f"{why} Stopping."
        if hold:
            text = f"{why} The job keeps its nodes for {hold / 60:g} min, then stops. "
            text += f"To start it again before then: touch {request}"
        self.journal.decided(text, incident=incident, page=True)
        deadline = time.monotonic() + hold
        while time.monotonic() < deadline and not self.signals.was_told_to_stop:
            with suppress(OSError):
                request.unlink()
                self.memory.failures_in_a_row = 0
                self.memory.put_aside.clear()
                self.journal.decided("A person asked for another start.", incident=incident)
                return None
            self.signals.sleep(0.5)
        return 1
