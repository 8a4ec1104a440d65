"""Whether a loss has diverged: its median rose well above its best, and has stayed there.

The guards follow a running job with this rule, and `diagnose` replays a log through it.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from statistics import median
from typing import Any, Literal, NamedTuple

# Medians are of this many losses.
WINDOW = 25
# A rise must exceed this share of the best median, and this many times the noise.
RISE = 0.1
_NOISES = 5
# It must exceed this too: in reinforcement learning a healthy loss starts at 0 and creeps up.
_LEAST_RISE = 0.1
# The noise is that of this many windows, up to the best one.
_NOISE_WINDOWS = 5
# The median absolute deviation of normal noise, times this, is its standard deviation.
_TO_DEVIATION = 1.4826
# Spikes take longer to heal in a long run: it is given this share of its steps, up to a limit.
_PATIENCE_SHARE, _MOST_PATIENCE = 0.02, 100
# A rise has settled once this many windows or more fall steadily, by this share of it.
_SETTLING_WINDOWS, _SETTLING_SHARE = 8, 0.1
_MOST_LEVELS = 64


class Change(NamedTuple):
    kind: Literal["diverged", "came_back", "settled"]
    # The first step of the rise.
    onset: int
    # The best median before it, and the median now.
    baseline: float
    level: float


@dataclass
class LossWatch:
    """Takes the losses in order. NaN counts as infinitely high."""

    rise: float = RISE
    # Whether a rise has to last a while longer than it takes to move the median.
    is_patient: bool = True
    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    count: int = 0
    first: float | None = None
    lowest: float | None = None
    # The first window's median, the best one's, and the noise at the best.
    opening: float | None = None
    best: float | None = None
    noise: float = 0.0
    noises: list[float] = field(default_factory=list)
    # Set while the median is more than half way to the limit: where that began.
    onset: int | None = None
    # How many losses have come since then, or since the median was last within the limit.
    lasted: int = 0
    has_diverged: bool = False
    # The medians since the divergence, each of `stride` windows, and those still to be merged.
    levels: list[float] = field(default_factory=list)
    unmerged: list[float] = field(default_factory=list)
    stride: int = 1

    def __post_init__(self) -> None:
        self._sorted = sorted(self.losses)
        self._set_limits()

    def state(self) -> dict[str, Any]:
        """JSON from which `LossWatch(rise, **state)` goes on."""
        return {name: value for name, value in asdict(self).items() if name != "rise"}

    def add(self, step: int, loss: float) -> Change | None:
        """Take the next loss. After a rise has `settled`, its level is the new baseline."""
        loss = loss if math.isfinite(loss) else math.inf
        self._remember(step, loss)
        if len(self.losses) < WINDOW:
            return None
        level = self._sorted[WINDOW // 2]
        if self.count == WINDOW and level < math.inf and not self._began_badly(level):
            self._follow_calm(level)
            return None
        change = self._judge(step, level)
        if self.count % WINDOW == 0 and change is None and level < math.inf:
            if self.has_diverged:
                return self._follow_rise(level)
            if level < self._limit:
                self._follow_calm(level)
        return change

    def rebase(self) -> None:
        """Take the loss as it now is for the baseline."""
        self.onset, self.lasted, self.has_diverged = None, 0, False
        self.best, self.noises = None, []
        if len(self.losses) == WINDOW and (level := self._sorted[WINDOW // 2]) < math.inf:
            self.first = level
            self._follow_calm(level)
        self._set_limits()

    def _remember(self, step: int, loss: float) -> None:
        self.count += 1
        self.steps.append(step)
        self.losses.append(loss)
        insort(self._sorted, loss)
        if len(self.losses) > WINDOW:
            del self.steps[0], self._sorted[bisect_left(self._sorted, self.losses.pop(0))]
        if self.lowest is None or loss < self.lowest:
            self.lowest = loss
        if self.first is None and loss != 0:  # 0 is the loss of a batch with nothing to learn.
            self.first = loss
            self._set_limits()

    def _began_badly(self, level: float) -> bool:
        """Whether the first window is further above the first loss than an easy batch explains."""
        noise = _noise(self.losses[WINDOW // 2 :])  # The leap itself is no noise.
        return level >= self._limit and level - self._baseline > _NOISES * noise

    def _judge(self, step: int, level: float) -> Change | None:
        if level < self._half_way:
            onset, had_diverged = self.onset, self.has_diverged
            self.onset, self.lasted, self.has_diverged = None, 0, False
            return Change("came_back", onset or 0, self._baseline, level) if had_diverged else None
        if self.onset is None:
            self.onset = self._find_onset()
        self.lasted = self.lasted + 1 if level >= self._limit else 0
        # A log shows only some steps. The median trails the loss by half a window.
        apart = max((step - self.steps[0]) // (WINDOW - 1), 1)
        patience = max(WINDOW, min(_PATIENCE_SHARE * step, _MOST_PATIENCE) / apart) - WINDOW // 2
        if self.has_diverged or self.lasted < (patience if self.is_patient else 1):
            return None
        # It trails a spike's end by as much.
        if self.is_patient and median(self.losses[-5:]) < self._half_way:
            return None
        self.has_diverged, self.levels, self.unmerged, self.stride = True, [], [], 1
        return Change("diverged", self.onset, self._baseline, level)

    def _find_onset(self) -> int:
        """The step from which the high losses most outnumber the others."""
        lead, most, onset = 0, 0, self.steps[0]
        for step, loss in zip(reversed(self.steps), reversed(self.losses), strict=True):
            lead += 1 if loss >= self._half_way else -1
            if lead > most:
                most, onset = lead, step
        return onset

    def _follow_calm(self, level: float) -> None:
        if self.onset is not None and self.best is not None:
            return
        self.noises = [*self.noises, _noise(self.losses)][-_NOISE_WINDOWS:]
        self.opening = level if self.opening is None else self.opening
        if self.best is None or level <= self.best:
            self.best, self.noise = level, median(self.noises)
            self._set_limits()

    def _follow_rise(self, level: float) -> Change | None:
        self.unmerged.append(level)
        if len(self.unmerged) < self.stride:
            return None
        self.levels, self.unmerged = [*self.levels, median(self.unmerged)], []
        if len(self.levels) == _MOST_LEVELS:
            self.levels = [median(self.levels[at : at + 2]) for at in range(0, _MOST_LEVELS, 2)]
            self.stride *= 2
        if self.onset is None or not self._has_settled():
            return None
        change = Change("settled", self.onset, self._baseline, level)
        self.rebase()
        return change

    def _has_settled(self) -> bool:
        """Whether the loss took one step up and has fallen steadily since, as on new data.

        A model that has blown up also learns again, but from far higher.
        """
        levels, best = self.levels, self.best
        if best is None or len(levels) < _SETTLING_WINDOWS:
            return False
        if max(levels) - best > max(1.25 * abs(best), 15 * self._least_rise):
            return False
        quarter = len(levels) // 4
        means = [sum(levels[len(levels) * n // 4 :][:quarter]) / quarter for n in range(4)]
        # The standard error of such a mean. Medians scatter a quarter more than means do.
        error = 1.25 * max(self.noise, _noise(self.losses)) / math.sqrt(WINDOW * self.stride)
        error /= math.sqrt(quarter)
        fall = means[0] - means[-1]
        is_steady = all(a - b > max(error, fall / 10) for a, b in pairwise(means))
        return is_steady and fall > max(6 * error, _SETTLING_SHARE * (means[0] - best))

    @property
    def _least_rise(self) -> float:
        """Less for a loss that is small by nature: it has fallen by half, and is never 0."""
        if self.opening is None or self.best is None or (self.lowest or 0) <= 0:
            return _LEAST_RISE
        return _LEAST_RISE * min(1, self.opening) if self.best < self.opening / 2 else _LEAST_RISE

    def _set_limits(self) -> None:
        first = math.inf if self.first is None else self.first
        # A run can diverge before it has had one calm window, but is then far worse than it began.
        self._baseline, self._limit = first, far_above(2 * abs(first))
        self._half_way = self._limit
        if self.best is not None:
            margin = max(self.rise * abs(self.best), _NOISES * self.noise, self._least_rise)
            self._baseline, self._limit = self.best, self.best + margin
            self._half_way = self.best + margin / 2
        elif first < math.inf:
            self._half_way = (first + self._limit) / 2


def find_divergence(losses: Sequence[float]) -> int | None:
    """Return the index at which a divergence that lasts to the end began, or None.

    A log may end soon after the rise, so it need last only half a window.
    """
    watch = LossWatch(is_patient=False)
    for index, loss in enumerate(losses):
        watch.add(index, loss)
    return watch.onset if watch.has_diverged else None


def far_above(level: float) -> float:
    """Return the loss that noise does not reach from `level`. One near zero can well double."""
    return level + max(abs(level) / 2, 1.5)


def _noise(losses: Sequence[float]) -> float:
    """The deviation from a straight line, so that a falling loss does not count as noisy."""
    values = [loss for loss in losses if loss < math.inf]
    half = len(values) // 2
    slope = (median(values[-half:]) - median(values[:half])) / (len(values) - half)
    rests = [value - slope * index for index, value in enumerate(values)]
    middle = median(rests)
    return _TO_DEVIATION * median(abs(rest - middle) for rest in rests)
