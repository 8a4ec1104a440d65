"""The figures of the latest stretch of training in a log, in order."""

import re
from collections.abc import Iterable
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from trainkeep.diagnose.lines import Line, shape_of
from trainkeep.diagnose.progress import Figures, read_figures

# A line's position, and a value from it.
Series = list[tuple[int, float]]
# Ranks buffer their output, so a count may go back a little and still be the same run's.
_OUT_OF_ORDER = 0.5
_EPOCH = re.compile(r"""\bepoch['":= \[]{1,6}(\d{1,6}(?:\.\d{1,20})?)""")


class _Place(NamedTuple):
    epoch: float | None
    step: int | None


class Reading(NamedTuple):
    position: int
    text: str
    figures: Figures

    @property
    def place(self) -> _Place:
        """How far training has come. A bar may count anything, and start again at any time."""
        epoch = _EPOCH.search(self.text)
        step = None if self.figures.from_bar else self.figures.step
        return _Place(float(epoch[1]) if epoch else None, step)

    @property
    def is_counted(self) -> bool:
        return self.place != (None, None)


def latest_run(lines: Iterable[tuple[int, Line]]) -> list[Reading]:
    """Return the readings since the count last started again, as it does for the next model."""
    readings: list[Reading] = []
    last = _Place(None, None)
    for position, line in lines:
        figures = read_figures(line.text) if _has_figures(shape_of(line.text[:2000], "1")) else None
        if figures is None:
            continue
        reading = Reading(position, line.text[:600].lower(), figures)
        if reading.is_counted:
            if _starts_again(last, reading.place):
                readings.clear()
            last = reading.place
        readings.append(reading)
    return readings


@lru_cache(maxsize=1024)
def _has_figures(shape: str) -> bool:
    return read_figures(shape) is not None


def _starts_again(last: _Place, now: _Place) -> bool:
    if last.epoch is not None and now.epoch is not None:
        return now.epoch < _OUT_OF_ORDER * last.epoch
    return now.step is not None and counts_again(last.step or 0, now.step)


def counts_again(last: int, step: int) -> bool:
    """Whether a step is too far back to be a late line of another rank's."""
    return step < _OUT_OF_ORDER * last


def lasting_rise(series: Series, factor: float, margin: float) -> int | None:
    """Return where a series left its level for one much higher, if it stayed there."""
    values = [value for _, value in series]
    lowest, found = float("inf"), None
    for start in range(len(values) - 1, 0, -1):
        lowest = min(lowest, values[start])
        before = values[max(0, start - 20) : start]
        level = median(before)
        # The noisier the series, and the closer to its level, the longer it has to stay away.
        steady = max(before[-5:]) < level * factor or len(before) < 3
        needed = (2 if lowest > 1.5 * level else 3) if steady and len(values) < 30 else 5
        if len(values) - start >= needed and lowest > max(level * factor, level + margin):
            found = series[start][0]
    return found
