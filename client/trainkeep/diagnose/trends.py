"""Faults that show only over time: a loss that diverges, steps that slow, a starved GPU."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from trainkeep.diagnose.lines import Line
from trainkeep.diagnose.loss_trends import loss_trends
from trainkeep.diagnose.outliers import Finding, compare_peers
from trainkeep.diagnose.progress import number_in
from trainkeep.diagnose.series import Reading, Series, lasting_rise, latest_run
from trainkeep.diagnose.signatures import Signature

_RECENT_LINES = 600
_NUMBER = r"(?<![\d.])(\d{1,40}(?:\.\d{1,20})?(?:e[+-]?\d{1,2})?)"
_IS = r"""(?: ?\((?:ms|s)\))?['"]?\s{0,4}[:= ]\s{0,4}['"]?"""
# Either a step's time or the time since the start; only the series tells which.
_SOME_TIME = re.compile(
    rf"(?<![a-z_])(?<!data )(?:time|elapsed|took)(?:\(s\))?{_IS}{_NUMBER}(?![\d:-])"
    rf"|(?:- |\(){_NUMBER} ?s(?:ec)?(?: -|\))"
)
_CLOCK = re.compile(r"(?<![\d:])(\d\d):(\d\d):(\d\d(?:[.,]\d{1,6})?)")
_USUAL = re.compile(
    rf"\b(?:was|baseline|expected|normally|normal|usually|usual|previously|down from|up from)"
    rf"[ :=~]{{1,3}}{_NUMBER}"
)
# Megatron's straggler report: the fastest rank's time, and the slowest's.
_SPREAD = re.compile(r"mnrtt/rnk: (\d{1,9})[\d.]*ms/\d+ \| mxrtt/rnk: (\d{1,9})[\d.]*ms")
_DATA_WAIT = re.compile(
    rf"\bdata(?:[_ ]?load(?:er|ing)?)?(?:[_ ]?(?:wait|time)(?:_m?s)?)?{_IS}{_NUMBER}"
)
_FIRST_BATCH = re.compile(r"[\[(] *[01] ?/ ?\d+ ?(?:\( *0%\))?[\])](?!\[)")
_ANY_TIME = re.compile(rf"(?:(?<!data)(?<!data[_ ])time|compute(?:_m?s)?|total){_IS}{_NUMBER}")
_NOT_TRAINING = re.compile(r"loading|download|map:|eval|valid|warm|saving|generat")
_WORD = re.compile(r"(?<![\w.-])[a-z_/]{4,}(?![\w.-])")
_BATCH_SIZE = re.compile(r"(?:batch.size|seq\w*.?len\w*)\W+(\d+)")
_COUNTER = re.compile(r"(?i)(?:step|iteration)[ :=]{1,3}(\d+)(?![\d%])")
# A progress bar's times and an estimate of the time left look like time stamps.
_TIME_LEFT = re.compile(
    r"(?i)\[[\d:]+<[\d:]+|\b(?:eta|remaining|left)\W{1,3}(?:\d+ days?, )?[\d:]+"
)
_MINUTE = re.compile(r"(\d\d:\d\d):\d\d")
_OTHER_WORK = re.compile(r"(?i)eval|valid|sav|checkpoint|upload|generat|sampl|loss")

_STILL = Signature("step-stands-still", "", "hang", "The step stopped advancing", role="warning")
_SLOWED = Signature(
    "steps-slowed", "", "fail_slow", "Steps became slower", "", "warning", local=False
)
SLIGHTLY_SLOWED = Signature(
    "steps-slightly-slowed",
    "",
    "fail_slow",
    "Steady steps became slower",
    "",
    "warning",
    local=False,
)
_STARVED = Signature("data-wait", "", "dataloader", "Steps wait for data", role="warning")

# One slow GPU holds a whole job back by a few percent. Only steady steps can show so little.
_SLIGHT = 0.05
_STEADY = 0.015
_LASTING_SECONDS = 120


def find_trends(
    lines: Sequence[Line], sample: Sequence[Line], first: int, *, comparable: bool
) -> Iterator[Finding]:
    """Yield the line at which each trend that lasts to the log's end begins.

    `sample` is spread over the whole log. What precedes position `first` is of an earlier start.
    Ranks are `comparable` if they all do the same work. Hosts and GPUs are compared in any case.
    """
    start = max(first, len(lines) - _RECENT_LINES)
    if start >= len(lines):
        return
    earlier = _earlier(lines, sample, first, start)
    readings = latest_run([*((start, line) for line in earlier), *enumerate(lines[start:], start)])
    yield from loss_trends(readings)
    recent = [one for one in readings if one.position > start or not earlier]
    if starved := _starvation(lines, start, recent):
        yield starved
        return
    yield from _standstill(lines)
    yield from (one for one in compare_peers(lines, start) if comparable or one.rank is None)
    if (rise := _slowdown(lines, start, recent)) is not None:
        yield Finding(rise, _SLOWED)
    elif (rise := _slight_slowdown(recent)) is not None:
        yield Finding(rise, SLIGHTLY_SLOWED)


def _earlier(lines: Sequence[Line], sample: Sequence[Line], first: int, start: int) -> list[Line]:
    """Some of the losses before the recent lines, which show the level that the run had."""
    span = range(lines[first].number, lines[start].number)
    found = {
        line.number: line
        for line in (*lines[first:start], *sample)
        if line.number in span and "oss" in line.text
    }
    return [found[number] for number in sorted(found)[:: 1 + len(found) // _RECENT_LINES]]


def _starvation(lines: Sequence[Line], start: int, readings: list[Reading]) -> Finding | None:
    times = {one.position: one.figures.step_seconds for one in readings}
    waits: Series = []
    for position in range(start, len(lines)):
        text = lines[position].text[:600].lower()
        # An epoch's first batch is always waited for.
        if "data" in text and not _FIRST_BATCH.search(text) and not _NOT_TRAINING.search(text):
            share = _data_share(text, times.get(position))
            waits += [] if share is None else [(position, share)]
    starved = len(waits) >= 2 and all(share > 0.3 for _, share in waits[-2:])
    # Workers deliver their batches together, so only one step in several may wait, for long.
    if starved or sum(share > 0.8 for _, share in waits[-12:]) >= 3:
        return Finding(next(position for position, share in waits[-20:] if share > 0.3), _STARVED)
    return None


def _slowdown(lines: Sequence[Line], start: int, readings: list[Reading]) -> int | None:
    paces = _paces(readings)
    if not paces:
        # These take in evaluation and saving too, so they have to rise further.
        rise = lasting_rise(_unnamed_paces(readings), factor=2, margin=0)
    else:
        rise = lasting_rise(paces, factor=1.25, margin=0)
    return _stated_slowdown(lines, start, readings) if rise is None else rise


def _paces(readings: list[Reading]) -> Series:
    # Steps take longer when the batch grows, so a rate says more than a time.
    paced = [one for one in readings if one.figures.rate or one.figures.step_seconds]
    return [
        (position, 1 / figures.rate if figures.rate else figures.step_seconds or 0)
        for position, _, figures in _of_one_kind(paced)
    ]


def _of_one_kind(readings: list[Reading]) -> list[Reading]:
    """The commonest kind of line, a bar only if there is no other. Kinds differ in their units."""
    kinds: dict[object, list[Reading]] = defaultdict(list)
    lines = [one for one in readings if not one.figures.from_bar]
    for one in lines or readings:
        words = one.figures.total if one.figures.from_bar else frozenset(_WORD.findall(one.text))
        kinds[words].append(one)
    found = max(kinds.values(), key=len, default=[])
    return found if lines else _last_pass(found)


def _last_pass(bars: list[Reading]) -> list[Reading]:
    """A bar that has started again may count other work."""
    steps = [one.figures.step or 0 for one in bars]
    starts = (index for index in range(1, len(steps)) if steps[index] <= steps[index - 1] / 2)
    return bars[max(starts, default=0) :]


def _stated_slowdown(lines: Sequence[Line], start: int, readings: list[Reading]) -> int | None:
    """Find a line that gives the usual pace, or the fastest rank's, beside a far worse one."""
    for position in range(len(lines) - 1, start - 1, -1):
        text = lines[position].text[:600]
        if "Rtt" in text and (spread := _SPREAD.search(text.lower())):
            return position if float(spread[2]) > 1.5 * float(spread[1]) else None
    for position, text, figures in reversed(readings):
        time, rate = figures.step_seconds, figures.rate
        if time or rate:
            usual = None if time and rate else number_in(_USUAL, text)
            slower = usual and (usual > 1.3 * rate if rate else (time or 0) > 1.3 * usual)
            return position if slower else None
    return None


def _slight_slowdown(readings: list[Reading]) -> int | None:
    """Find where steady steps became a little slower at a stroke, and stayed so."""
    timed = _of_one_kind([one for one in readings if one.figures.step_seconds])
    if not timed or timed[0].figures.from_bar:
        return None
    times = [one.figures.step_seconds or 0 for one in timed]
    # Where the last level begins.
    change = len(times) - 1
    while change > 0 and abs(times[change - 1] / times[-1] - 1) < 2 * _STEADY:
        change -= 1
    before, after = times[max(0, change - 20) : change], times[change:]
    if len(before) < 3 or len(after) < 2:
        return None
    level, last_fast, last = median(before), timed[change - 1], timed[-1]
    steady = sum(abs(time / level - 1) < _STEADY for time in before) > 0.8 * len(before)
    steps = (last.figures.step or 0) - (last_fast.figures.step or 0)
    lasts = max(steps, len(after)) * min(after) >= _LASTING_SECONDS
    same_work = _BATCH_SIZE.findall(last_fast.text) == _BATCH_SIZE.findall(last.text)
    same_rate = last.figures.rate and last.figures.rate >= (last_fast.figures.rate or 0)
    slower = median(after) > (1 + _SLIGHT) * level and not same_rate
    return timed[change].position if steady and slower and lasts and same_work else None


def _unnamed_paces(readings: list[Reading]) -> Series:
    """The pace of steps that state none: from a bare `time`, or else from their time stamps."""
    steps = [one for one in readings if one.figures.loss is not None]
    times = [
        (at, time) for at, text, _ in steps if (time := number_in(_SOME_TIME, text)) is not None
    ]
    if any(later < earlier for (_, earlier), (_, later) in pairwise(times)):
        return times
    marks: dict[int, tuple[int, float]] = {}
    for position, text, figures in steps:
        if figures.step is not None and (clock := _CLOCK.search(_TIME_LEFT.sub("", text)[:60])):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups())
            marks.setdefault(figures.step, (position, 3600 * hours + 60 * minutes + seconds))
    gaps = [
        (position, (end - begin) % 86400, last - first)
        for (first, (_, begin)), (last, (position, end)) in pairwise(marks.items())
    ]
    # Stamps in whole seconds cannot time anything much shorter.
    return [(position, max(seconds, 2) / count) for position, seconds, count in gaps if count > 0]


def _standstill(lines: Sequence[Line]) -> Iterator[Finding]:
    """Detect a stall: a monitor reports the same step at three different minutes."""
    step, first = None, 0
    minutes: set[str] = set()
    for position in range(max(0, len(lines) - 50), len(lines)):
        text = _TIME_LEFT.sub("", lines[position].text[:300])
        if (counter := _COUNTER.search(text)) and (minute := _MINUTE.search(text)):
            if counter[1] != step:
                step, minutes, first = counter[1], set(), position
            # A step's evaluation and its save are logged under its number too.
            if not _OTHER_WORK.search(text):
                minutes.add(minute[1])
    if len(minutes) >= 3:
        yield Finding(first, _STILL)


def _data_share(text: str, step_time: float | None) -> float | None:
    wait, total = number_in(_DATA_WAIT, text), number_in(_ANY_TIME, text) or step_time
    # A wait far above the total is in another unit, or is no time at all.
    return wait / total if wait is not None and total and wait < 30 * total else None
