"""The losses in a wrapped trainer's output: one for each step that it logs, and when it came."""

import math
from collections import deque
from collections.abc import Callable
from functools import cached_property

from trainkeep.api.clock import now
from trainkeep.diagnose.progress import Figures, read_numerics
from trainkeep.diagnose.series import counts_again
from trainkeep.guards.judging import StepNumbers

_REMEMBERED_LINES = 10_000
# A line may take this long to come, while the trainer is already saving that step.
_DELAY_SECONDS = 1.0


class LoggedLosses:
    def __init__(self, claim: Callable[[], bool]) -> None:
        """`claim` is called at the first loss, and says whether no other wrapper has had one."""
        self._claim = claim
        self._began_at = now()
        self._came_at: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_LINES)
        self._has_counted_again = False
        # Set with a loss that may be another model's than the one before it.
        self.is_new_series = False

    def read(self, at: float, line: str, figures: Figures) -> StepNumbers | None:
        """None for a line that has no loss, or for a step that some other rank has logged."""
        step = figures.step
        # A bar's loss may be an average, or that of some steps ago.
        if step is None or figures.from_bar:
            return None
        loss, norm = read_numerics(line, figures)
        if loss is None or not self._is_ours:
            return None
        last = self._came_at[-1][0] if self._came_at else None
        if last is not None and step <= last:
            self._has_counted_again |= counts_again(last, step)
            return None
        self.is_new_series, self._has_counted_again = self._has_counted_again, False
        self._came_at.append((step, at))
        numbers = StepNumbers(step, loss, norm, steps_since_last=1 if last is None else step - last)
        if math.isfinite(loss):
            return numbers
        return numbers._replace(loss=None, bad_loss=loss, bad_ranks=1)

    def end_of(self, step: int) -> float:
        """When a step ended, or an earlier time. Its checkpoint was saved after that."""
        times = [at for _, at in self._came_at]
        came_at = max((at for each, at in self._came_at if each <= step), default=self._began_at)
        before = max((at for at in times if at < came_at), default=self._began_at)
        # Steps that come together were held in a buffer, for who knows how long.
        return before if times.count(came_at) > 1 else max(before, came_at - _DELAY_SECONDS)

    @cached_property
    def _is_ours(self) -> bool:
        return self._claim()
