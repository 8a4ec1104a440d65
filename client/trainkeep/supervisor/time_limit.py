"""When the allocation ends, and how long before that the job has to make its last save."""

import time

from trainkeep.supervisor.launchers import Launcher


class TimeLimit:
    def __init__(self, launcher: Launcher, save_before: float) -> None:
        self._launcher, self._save_before = launcher, save_before
        self.refresh()

    def refresh(self) -> None:
        """Someone may have given the job more time."""
        self._began_at, self._ends_at = self._launcher.time_allowed() or (0.0, float("inf"))

    @property
    def save_before(self) -> float:
        """A short job would otherwise spend most of its time stopping."""
        return min(self._save_before, (self._ends_at - self._began_at) / 4)

    def left(self) -> float:
        return self._ends_at - time.time()

    def is_near(self) -> bool:
        return self.left() <= self.save_before
