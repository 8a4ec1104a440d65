"""What `trainkeep run` reports when it is told to stop, and when its command has ended."""

import signal
from collections.abc import Collection
from pathlib import Path

from trainkeep.api.errors import GuardTripped
from trainkeep.api.run_context import RunContext
from trainkeep.distributed import launch
from trainkeep.launcher.wrapper import Ending
from trainkeep.launcher.wrapper_start import Plan
from trainkeep.training.handover import Handover
from trainkeep.training.last_words import Crash, LastWords

_ROLL_CALL_SECONDS = 3.0
# The output of these comes from other machines.
_REMOTE_LAUNCHERS = ("srun", "salloc", "sbatch", "mpirun", "mpiexec", "ssh", "pdsh")


class EndReport:
    """`handover` says what a trainer that uses the library has reported by itself."""

    def __init__(self, context: RunContext, plan: Plan, handover: Handover) -> None:
        self._context, self._plan, self._handover = context, plan, handover
        self._stop_reason: str | None = None

    def on_stop(self, received: Collection[int]) -> None:
        """Report at once, since a SIGKILL may come before the command has ended."""
        words, plan = self._words(), self._plan
        words.note_stop()
        if plan.is_first and not self._handover.read().get("claimed"):
            self._stop_reason = self._why_stopped(words, received)
            self._context.reporter.end_attempt(self._stop_reason)
        elif plan.is_last and not plan.is_first:
            words.stand_in_for_first()

    def on_end(self, ending: Ending, command: list[str]) -> None:
        words, notes = self._words(), self._handover.read()
        reported = notes.get("reason")
        is_settled = notes.get("explained") or reported not in (None, "completed", "failed")
        told = None
        if ending.status and not notes.get("explained"):
            crash = self._crash(ending, command)
            is_orderly = ending.was_told_to_stop or bool(is_settled)
            if ending.was_warned and not crash.weight and not is_orderly:
                # Many trainers answer the warning by saving, and exit with a status that means
                # "submit me again".
                is_orderly = words.why_ending(was_warned=True) == "time_limit"
            told = words.tell(crash, was_stopped=is_orderly)
        if told or is_settled or not self._plan.is_first:
            return
        if (reason := self._reason(words, ending, reported)) != reported:
            self._context.reporter.end_attempt(reason)

    def claim_guarding(self) -> bool:
        """Whether this wrapper is the one that judges the losses in its output."""
        if self._handover.read().get("attempt"):
            return False
        return self._plan.count == 1 or self._words().claim_guarding()

    def on_trip(self, trip: GuardTripped) -> None:
        """A guard has filed its incident, and the other wrappers need file none."""
        self._words().note_guard(trip)

    def trip_elsewhere(self) -> GuardTripped | None:
        """The trip in another wrapper's output. The library's ranks all stop by themselves."""
        words = self._words().first_cause()
        if not (words and words.get("is_guard")) or self._handover.read().get("attempt"):
            return None
        return GuardTripped(words["title"])

    def on_ordered_stop(self, ending: Ending, command: list[str], why: str) -> None:
        """The supervisor reports the end, if it lives. This node may yet be the one at fault."""
        words, crash = self._words(), self._crash(ending, command)
        knows_cause = why == "crash" and crash.is_sure and crash.cause != "preemption"
        words.tell(crash, was_stopped=not (knows_cause and crash.weight))
        if why == "orphaned" and self._plan.is_first:
            self._context.reporter.end_attempt(words.why_ending() or "lost")

    def _words(self) -> LastWords:
        reporter = self._context.reporter
        # After a restart by torchrun, the trainer has opened another attempt.
        reporter.attempt = self._handover.read().get("attempt") or reporter.attempt
        return LastWords(self._context, self._plan.nodes, "wrapper", self._plan.index)

    def _crash(self, ending: Ending, command: list[str]) -> Crash:
        program, how = Path(command[0]).name, f"exited with status {ending.status}"
        if ending.killed_by:
            how = f"was killed by signal {ending.killed_by} ({signal.strsignal(ending.killed_by)})"
        has_own_node = self._plan.count > 1 or self._plan.nodes == [launch.node_name()]
        crash = Crash(
            f"{program} {how}",
            ending.log_tail.decode(errors="replace").replace("\0", ""),
            is_local=has_own_node and program not in _REMOTE_LAUNCHERS,
            details={"exit_status": ending.status, "host": launch.node_name()},
        )
        if crash.finding:
            crash.title = f"{crash.finding} ({crash.title})"
        return crash

    def _reason(self, words: LastWords, ending: Ending, reported: str | None) -> str:
        if self._stop_reason not in (None, "lost"):
            return str(self._stop_reason)
        if ending.was_told_to_stop:
            return "failed" if reported == "failed" else self._why_stopped(words, ending.received)
        if not (ending.status or ending.was_warned or words.has_failure()):
            return reported or "completed"
        if reason := words.why_ending(was_warned=ending.was_warned):
            return reason
        if not ending.status:
            return reported or "completed"
        return launch.outside_stop_reason() if words.has_stop() else "failed"

    def _why_stopped(self, words: LastWords, received: Collection[int]) -> str:
        if reason := words.why_ending(was_warned=signal.SIGINT not in received):
            return reason
        if signal.SIGINT in received:
            return "cancelled"
        words.note_stop()
        # An operator also deletes the pods that are left when one has vanished.
        were_all_heard = words.were_heard(self._plan.count, _ROLL_CALL_SECONDS)
        if words.has_failure():
            return "failed"
        return launch.outside_stop_reason() if were_all_heard else "lost"
