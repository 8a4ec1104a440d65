"""Which training a run kept, and which stop threw the rest away."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from trainkeep.reliability._records import Attempt, Save


class Point(NamedTuple):
    """The state of training that attempt number `attempt` had reached at `at`."""

    attempt: int
    at: float


class Lineage:
    """The saves of attempts that are in order and do not overlap, each lasting until `ends`."""

    def __init__(
        self, attempts: Sequence[Attempt], ends: Sequence[float], saves: Iterable[Save]
    ) -> None:
        self._attempts, self._ends = attempts, ends
        numbers = {attempt.id: number for number, attempt in enumerate(attempts)}
        starts = [attempt.started_at for attempt in attempts]
        self.saves: list[list[Save]] = [[] for _ in attempts]
        self._points: dict[str, Point] = {}
        for save in sorted(saves, key=lambda save: save.at):
            number = numbers.get(save.attempt or "")
            if number is None:
                number = max(0, bisect_left(starts, save.at) - 1)
            self.saves[number].append(save)
            self._points[save.id] = Point(number, save.at)
        self._parents: list[Point | None] = [None]

    def last_save(self, number: int, start: float, end: float) -> Save | None:
        """The attempt's last save in (start, end]."""
        index = bisect_right(self.saves[number], end, key=lambda save: save.at)
        return (
            self.saves[number][index - 1]
            if index and self.saves[number][index - 1].at > start
            else None
        )

    def saves_in(self, number: int, start: float, end: float) -> list[Save]:
        """The attempt's saves in (start, end]."""
        saves = self.saves[number]
        first, last = (bisect_right(saves, at, key=lambda save: save.at) for at in (start, end))
        return saves[first:last]

    def went_back(self, number: int) -> bool:
        """Whether the next attempt's own steps show that it left an unusable last save behind."""
        if number + 1 == len(self.saves) or not (self.saves[number] and self.saves[number + 1]):
            return False
        last = self.saves[number][-1]
        return not last.usable and self.saves[number + 1][0].step <= last.step

    def lost(self, kept_whole: Sequence[bool]) -> Iterator[tuple[int, float, float, int]]:
        """(attempt, start, end, the attempt whose stop lost it), the first loss of each last.

        `kept_whole[n]` says that attempt n loses nothing unless the next one names an older save.
        """
        self._parents = [None]
        for number, whole in enumerate(kept_whole):
            self._parents.append(self._parent(number + 1, whole))
        # An abandoned branch can be resumed later, so only the final lineage decides what was kept.
        kept = dict(self._ancestry(self._parents[-1]))
        for stop in reversed(range(len(self._attempts))):
            for number, start, end in self._dropped(stop):
                start = max(start, kept.get(number, start))
                if start < end:
                    yield number, start, end, stop

    def _parent(self, number: int, previous_kept_whole: bool) -> Point | None:
        """Where an attempt began, or where the one after the last would."""
        follows = number < len(self._attempts)
        if follows and (named := self._attempts[number].resumed_from) is not None:
            point = self._points.get(named)
            return point if point and point.attempt < number else None
        if previous_kept_whole:
            return Point(number - 1, self._ends[number - 1])
        # The attempt named no parent. Assume the newest save that its own steps continue from.
        own = self.saves[number] if follows else []
        if follows and not own and self._attempts[number].reason == "completed":
            return None
        for point in self._ancestry(Point(number - 1, float("inf"))):
            for save in reversed(self.saves[point.attempt]):
                continued = not own or save.step < own[0].step or save.step == own[0].step == 0
                if save.usable and save.at <= point.at and continued:
                    return Point(point.attempt, save.at)
        return None

    def _ancestry(self, point: Point | None) -> Iterator[Point]:
        while point is not None:
            yield point
            point = self._parents[point.attempt]

    def _dropped(self, stop: int) -> Iterator[tuple[int, float, float]]:
        keep = self._parents[stop + 1]
        for point in self._ancestry(Point(stop, self._ends[stop])):
            while keep is not None and keep.attempt > point.attempt:
                keep = self._parents[keep.attempt]
            end = min(point.at, self._ends[point.attempt])
            started = self._attempts[point.attempt].started_at
            if keep is not None and keep.attempt == point.attempt:
                yield point.attempt, max(started, keep.at), end
                return
            yield point.attempt, started, end
