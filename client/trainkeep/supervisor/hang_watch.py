"""Tells a hang from a long save, an evaluation or a first compile."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from trainkeep.api.clock import now
from trainkeep.hangs.progress import movement
from trainkeep.hangs.report import HangReport
from trainkeep.hangs.verdict import name_culprits
from trainkeep.supervisor.wrappers import Wrappers
from trainkeep.training.supervision import Note

_STEPS_OF_PATIENCE = 3
_LONGEST_GAP_SECONDS = 10.0


@dataclass(frozen=True)
class Silence:
    since: float
    phase: str
    step: int | None
    report: HangReport
    # Without the flight recorder or the user's own timeout, silence proves nothing.
    is_hang: bool


class HangWatch:
    def __init__(self, wrappers: Wrappers, timeout: float | None) -> None:
        """`timeout` is the user's own, for the time between two steps."""
        self._wrappers, self._timeout = wrappers, timeout
        self._notes: dict[str, Note] = {}
        # A wrapper says "unknown" once its command has started, and until that shows a step.
        self._latest: Note = {"phase": "launching", "step": None}
        self._moved_at = self._quiet_since = now()
        self._longest_step = 0.0
        self.first_step_at: float | None = None

    def look(self, deadlines: Mapping[str, float]) -> Silence | None:
        """Past the phase's deadline this takes two samples, and so some seconds."""
        self._read_progress()
        phase, deadline = self._latest["phase"], self._deadline(deadlines)
        if now() - self._quiet_since < deadline:
            return None
        moved_at, (first, _) = self._moved_at, self._wrappers.sample()
        time.sleep(min(deadline / 8, _LONGEST_GAP_SECONDS))
        second, silent_nodes = self._wrappers.sample()
        self._read_progress()
        moved = movement(first, second)
        self._quiet_since = now()
        if self._moved_at != moved_at or moved.collectives or moved.io:
            return None
        is_hang = self._timeout is not None or moved.collectives is not None
        report = name_culprits(second, silent_nodes)
        # All ranks compute and none waits for another, as in an evaluation that nobody announced.
        if moved.cpu and not report.is_stalled and now() - moved_at < deadlines["evaluating"]:
            return None
        return Silence(moved_at, phase, self._latest["step"], report, is_hang)

    def _read_progress(self) -> None:
        notes = self._wrappers.board.read("progress-")
        if own := notes.get("progress-trainer"):
            notes = {"progress-trainer": own}
        changed = [note for name, note in notes.items() if note != self._notes.get(name)]
        self._notes |= notes
        # One node may print steps while another only prints.
        knows_steps = self._latest["phase"] not in ("launching", "unknown")
        for note in (each for each in changed if each["phase"] != "unknown" or not knows_steps):
            if note["phase"] in ("training", "running"):
                self.first_step_at = self.first_step_at or now()
                if note["phase"] == self._latest["phase"]:
                    self._longest_step = max(self._longest_step, now() - self._moved_at)
            self._latest, self._moved_at = note, now()
            self._quiet_since = self._moved_at

    def _deadline(self, deadlines: Mapping[str, float]) -> float:
        phase = self._latest["phase"]
        usual = max(deadlines["training"], _STEPS_OF_PATIENCE * self._longest_step)
        between_steps = self._timeout or usual
        if phase == "launching":
            return deadlines["startup"]
        if phase == "unknown":
            return self._timeout or deadlines["startup"]
        if phase == "running" and not self._timeout:
            # Seen from outside, a save is silent.
            return max(between_steps, deadlines["saving"])
        is_long = phase in ("startup", "saving", "evaluating")
        return max(between_steps, deadlines[phase] if is_long else 0)
