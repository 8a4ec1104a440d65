"""Watches one running attempt for a reason to stop it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainkeep.api.client import timestamp
from trainkeep.api.clock import now
from trainkeep.api.run_context import RunContext
from trainkeep.hostlist import compress
from trainkeep.supervisor.decisions import Means, can_swap
from trainkeep.supervisor.faults import Fault
from trainkeep.supervisor.hang_watch import HangWatch
from trainkeep.supervisor.journal import Journal
from trainkeep.supervisor.memory import Memory
from trainkeep.supervisor.standing import Standing
from trainkeep.supervisor.time_limit import TimeLimit
from trainkeep.supervisor.wrappers import Wrappers

# Nobody knows when the training will be done. A swap has to pay for itself within this time.
_HORIZON_SECONDS = 6 * 3600.0


@dataclass(frozen=True)
class Intervention:
    """A stop that the supervisor itself makes. `grace` is the time from SIGTERM to SIGKILL."""

    reason: str
    fault: Fault | None
    grace: float


@dataclass
class Watch:
    context: RunContext
    wrappers: Wrappers
    standing: Standing
    memory: Memory
    journal: Journal
    hangs: HangWatch
    means: Callable[[], Means]
    saved_step: Callable[[], int]
    limit: TimeLimit

    def __post_init__(self) -> None:
        self._began_at = now()
        # A slow node that is to be swapped, and the last step that was saved when that was decided.
        self.slow: Fault | None = None
        self._saved_before = 0
        self._is_first_after_swap, self.memory.has_just_swapped = (
            self.memory.has_just_swapped,
            False,
        )

    def look(self) -> Intervention | None:
        for check in (self._alarm, self._taint, self._slow_node, self._hang):
            if not (found := check()):
                continue
            if not self.journal.observes:
                return found
            assert found.fault
            text = f"Stopping the job: {found.fault.title}"
            self.journal.decided_once(found.fault.cause, text, incident=found.fault.incident)
        return None

    def _alarm(self) -> Intervention | None:
        for alarm in self.wrappers.board.read("alarm-").values():
            return Intervention("failed", Fault(**alarm), grace=1.0)
        return None

    def _taint(self) -> Intervention | None:
        taint = self.standing["taint"]
        if taint and taint["waits_for_person"]:
            text = (
                f"“{taint['title']}” taints what this job saves. Stopping it would undo a long "
                "stretch of training, or stop several runs, so it goes on until a person confirms."
            )
            self.journal.decided_once("taint", text, incident=taint["incident"], page=True)
        elif taint:
            nodes = taint["nodes"] if taint["cause"] == "sdc" else []
            fault = Fault(taint["cause"], taint["title"], nodes, taint["incident"], rolls_back=True)
            # If the incident is another run's, the failure gets one of its own.
            return Intervention("failed" if taint["is_of_another_run"] else "cancelled", fault, 1.0)
        elif nodes := sorted({*self.standing["quarantined"]} & {*self.wrappers.nodes}):
            title = f"{compress(nodes)} was put in quarantine"
            return Intervention("failed", Fault("sdc", title, nodes), grace=1.0)
        return None

    def _slow_node(self) -> Intervention | None:
        found = next((each for each in self.standing["slow"] if each["nodes"]), None)
        if found is None or not self.memory.swaps_slow_nodes or not self._should_swap(found):
            self.slow = None
        elif self.slow is None:
            facts = (found["title"], found["nodes"], found["incident"])
            self.slow = Fault("fail_slow", *facts, ranks=found["ranks"])
            self._saved_before = self.saved_step()
            text = f"{found['title']}. It will be swapped at the next checkpoint."
            self.journal.decided_once(found["incident"], text, incident=found["incident"])
        elif self.saved_step() > self._saved_before:
            return Intervention("cancelled", self.slow, grace=5.0)
        return None

    def _should_swap(self, found: dict[str, Any]) -> bool:
        memory, nodes, incident = self.memory, found["nodes"], found["incident"]
        if self._has_followed_the_ranks(found):
            text = (
                f"The same ranks are slow on {compress(nodes)} as on {memory.slow_node}, so the "
                "cause is their work and not a node. Releasing both, and swapping no more."
            )
            self.journal.decided(text, incident=incident, release=[memory.slow_node, *nodes])
            memory.put_aside.pop(str(memory.slow_node), None)
            memory.swaps_slow_nodes = False
            return False
        left = min(self.limit.left(), _HORIZON_SECONDS)
        gain = found["lost_share"] * left
        cost = (self.hangs.first_step_at or now()) - self._began_at
        if not can_swap(Fault("fail_slow", "", nodes), means := self.means()):
            why = (
                "no spare is ready" if len(nodes) > len(means.spares) else "no more may be excluded"
            )
        elif gain <= cost:
            why = f"a restart takes {cost:.0f} s, and would win back only {gain:.0f} s"
        else:
            return True
        text = f"Going on with the slow node {compress(nodes)}: {why}."
        at_limit = len(nodes) > means.may_exclude
        self.journal.decided_once(f"keep {incident}", text, incident=incident, page=at_limit)
        return False

    def _has_followed_the_ranks(self, found: dict[str, Any]) -> bool:
        """Whether the ranks that were moved off a slow node were slow from their first steps."""
        is_same = {*found["ranks"]} & {*self.memory.slow_ranks}
        return bool(is_same and found["from_first_steps"]) and self._is_first_after_swap

    def _hang(self) -> Intervention | None:
        silence = self.hangs.look(self.standing["deadlines"])
        if silence is None or self.wrappers.have_exited():
            return None
        where = "" if silence.step is None else f" at step {silence.step}"
        title = f"No progress for {now() - silence.since:.0f} s{where}. {silence.report.summary}"
        if not silence.is_hang:
            text = f"{title} That proves no hang, so the job goes on. --hang-timeout would stop it."
            self.journal.decided_once(f"silent {silence.since}", text, page=True)
            return None
        if self.journal.observes:
            return Intervention("failed", Fault("hang", title), grace=0.0)
        self.context.reporter.file_incident(
            title,
            source="crash",
            cause="hang",
            step=silence.step,
            nodes=silence.report.nodes or None,
            occurred_at=timestamp(silence.since),
            details={"hang": silence.report.to_dict()},
        )
        return Intervention("failed", Fault("hang", title, silence.report.nodes), grace=0.0)
