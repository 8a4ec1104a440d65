"""Hangs that no line reports: the steps stop, and the job lives on."""

from collections import defaultdict
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median

from trainkeep.diagnose.events import Event
from trainkeep.diagnose.lines import shape_of
from trainkeep.diagnose.progress import read_progress
from trainkeep.diagnose.signatures import Signature

_SILENT = Signature(
    "silent-until-limit", "", "hang", "No step was logged before the time limit", sure=False
)
_WATCHED = Signature(
    "silent-beside-monitor",
    "",
    "hang",
    "A monitor goes on writing, but no step follows",
    sure=False,
)
_LONG_SILENCE = timedelta(minutes=30)
_MONITOR_LINES = 3


def silent_until_limit(end: Event, events: list[Event]) -> list[Event]:
    """Detect a hang: the job reached its time limit long after its last step."""
    steps = [event for event in events if event.role == "progress" and event.time]
    times = sorted({event.time for event in steps if event.time})
    if end.signature.id != "time-limit" or not end.time or len(times) < 2:
        return []
    pace = median((later - earlier).total_seconds() for earlier, later in pairwise(times))
    gap = (end.time - times[-1]).total_seconds()
    # The job and the scheduler may write their times in different zones.
    zones_apart = gap % 1800 <= min(2 * pace + 60, 300)
    if gap < max(_LONG_SILENCE.total_seconds(), 10 * pace) or zones_apart:
        return []
    return [steps[-1].read_as(_SILENT)]


def silent_beside_monitor(events: list[Event]) -> list[Event]:
    """Detect a hang: since the last step, a monitor has repeated itself for far too long."""
    steps = [event for event in events if event.role == "progress"]
    since = events[events.index(steps[-1]) + 1 :] if steps else []
    if any(event.role == "finish" for event in since):
        return []
    repeats: dict[str, list[datetime]] = defaultdict(list)
    for event in since:
        if event.signature.id == "monitor" and event.time:
            repeats[shape_of(event.text)[:60]].append(event.time)
        elif event.signature.id == "other-work":
            repeats.clear()
    spans = [max(times) - min(times) for times in repeats.values() if len(times) >= _MONITOR_LINES]
    if not spans or (pace := _seconds_between_lines(steps)) is None:
        return []
    if max(spans) < max(_LONG_SILENCE, timedelta(seconds=min(10 * pace, 1e9))):
        return []
    last = next(event for event in reversed(since) if event.signature.id == "monitor")
    return [last, steps[-1].read_as(_WATCHED)]


def _seconds_between_lines(steps: list[Event]) -> float | None:
    """How long the trainer takes from one line of progress to its next; None if it has ended."""
    known = [progress for event in steps[-20:] if (progress := read_progress(event.text))]
    if known and known[-1].step == known[-1].total and known[-1].epoch is None:
        return None
    times = sorted({event.time for event in steps[-20:] if event.time})
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(times)]
    stride = max(1, known[-1].step - known[-2].step) if len(known) > 1 else 1
    stated = stride * (known[-1].step_seconds or 0) if known else 0
    return max(stated, median(gaps) if gaps else 0)
