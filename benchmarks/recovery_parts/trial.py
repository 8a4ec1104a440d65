"""Takes one job through the faults, and plays the person when it cannot go on by itself."""

import os
import re
import time

from benchmarks.recovery_parts.faults import Faults
from benchmarks.recovery_parts.journal import now
from benchmarks.recovery_parts.schedule import RANKS, SAVE_EVERY

PATIENCE_SECONDS = 120
STEPS_TO_NOTICE = 2 * SAVE_EVERY
_SPOILS_WEIGHTS = ("nan", "flipped_bit")
# The peers keep no record of faults. This is how Slurm and ft_launcher's script name a node.
_NAMED_IN_OUTPUT = re.compile(r"(?:Node failure on|The launcher left) (n\d+)")


class Trial:
    def __init__(self, job, service):
        self.job, self.journal, self.faults = job, job.journal, Faults(job, service)
        self._waiting_since = now()
        self._calls = []  # When a person was needed, and why.
        self._loads = []

    def run(self, schedule):
        """Returns what happened, for `scores`."""
        submitted_at, outcomes = now(), []
        self.job.submit()
        try:
            for fault in schedule:
                self._wait(lambda fault=fault: self._is_due(fault))
                outcomes.append(self._meet(fault))
                self._loads.append(os.getloadavg()[0])
                print(_describe(len(outcomes), outcomes[-1]), flush=True)
            self._wait(lambda: not self.faults.is_server_away())
            reached = max(self.journal.step["step"], schedule[-1].step)
            last_step = (reached // SAVE_EVERY + 2) * SAVE_EVERY
            self.job.end_at(last_step)
            self._wait(lambda: len(self.job.digests()) == RANKS)
            self.job.await_end()
        finally:
            self.job.cancel()
            self.faults.close()
        return {
            "submitted_at": submitted_at,
            "faults": outcomes,
            "calls": self._calls,
            "last_step": last_step,
            "digests": self.job.digests(),
            "journal": self.journal.entries,
            "load": sum(self._loads) / len(self._loads),
        }

    def _is_due(self, fault):
        """If the last fault is not over at this one's step, it comes whole saves later."""
        late = self.journal.step["step"] - fault.step
        is_calm = self.journal.is_training() and not self.faults.is_server_away()
        return is_calm and late >= 0 and late % SAVE_EVERY < 3

    def _meet(self, fault):
        read = len(self.job.output())
        done = self.faults.inject(fault)
        self._wait(lambda: self._is_over(done))
        done["next_step_at"] = self.journal.step["at"]
        done["resumed_from"] = self.journal.ranks[0]["step"] if self._has_restarted(done) else None
        done["named_in_output"] = sorted(set(_NAMED_IN_OUTPUT.findall(self.job.output()[read:])))
        is_rolled_back = self._has_restarted(done) and done["resumed_from"] <= done["step"]
        if calls := [call for call in self._calls if call["at"] > done["at"]]:
            done["failure"] = calls[0]["why"]
        elif fault.kind in _SPOILS_WEIGHTS and not is_rolled_back:
            done["failure"] = "it trained on with spoiled weights"
        return done

    def _has_restarted(self, done):
        return self.journal.is_training() and self.journal.ranks[0]["at"] > done["at"]

    def _is_over(self, done):
        kind, node = done["kind"], done["node"]
        if kind == "slow_node":
            is_used = node in {each["node"] for each in self.journal.ranks.values()}
            return self.journal.is_training() and not (is_used and self.faults.is_broken(node))
        if self._has_restarted(done):
            return True
        if kind in _SPOILS_WEIGHTS and self.journal.step["step"] > done["step"] + STEPS_TO_NOTICE:
            if kind == "flipped_bit":
                return True  # Nothing shows it, so no person comes.
            if self._waiting_since < done["at"]:
                self._call_person("it saved NaN", delete_from=done["step"] + 1)
        since = max(done["at"], self._waiting_since)
        if kind == "damaged_checkpoint" and self.journal.since(since, "load_failed"):
            # Load-the-latest would crash on it again at every start.
            self._call_person("it could not load its checkpoint", delete_from=done["damaged_step"])
        return False

    def _wait(self, condition):
        while True:
            self.journal.follow()
            if condition():
                return
            self.faults.repair_what_is_due()
            if now() - max(self.journal.step["at"], self._waiting_since) > PATIENCE_SECONDS:
                self._call_person(f"it made no step for {PATIENCE_SECONDS} s")
            elif not self.job.is_queued():
                self._call_person("it left the queue")
            time.sleep(0.03)

    def _call_person(self, why, delete_from=None):
        if sum(call["at"] > self.journal.step["at"] for call in self._calls) >= 3:
            raise RuntimeError(f"Not even a person can start it:\n{self.job.output()[-4000:]}")
        self._calls.append({"at": now(), "why": why})
        self.job.cancel()
        if delete_from is not None:
            self.job.delete_checkpoints_from(delete_from)
        self.job.submit()
        self._waiting_since = now()


def _describe(number, done):
    seconds = done["next_step_at"] - done["at"]
    return (
        f"{number:3} {done['kind']} on {done['node']} at step {done['step']}: "
        f"{done.get('failure', 'survived')}, {seconds:.1f} s, resumed from {done['resumed_from']}"
    )
