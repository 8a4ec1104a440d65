"""Faults that show only over time: a loss that diverges, steps that slow, a starved GPU."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from statistics import median

from trainkeep.diagnose.lines import Line, shape_of
from trainkeep.diagnose.outliers import Finding, compare_peers
from trainkeep.diagnose.signatures import Signature

_RECENT_LINES = 600
_NUMBER = r"(?<![\d.])(\d{1,40}(?:\.\d{1,20})?(?:e[+-]?\d{1,2})?)"
_IS = r"""(?: ?\((?:ms|s)\))?['"]?\s{0,4}[:= ]\s{0,4}['"]?"""
_LOSS = re.compile(
    r"(?<![a-z_/])(?<!val )(?<!eval )"
    r"(?:(?:train|training|lm|total|avg|mean|step|batch|reduced_train)[_/])?"
    rf"loss(?:[_/](?:total|train|all|step)| is)?{_IS}{_NUMBER}"
)
_STEP_TIME = re.compile(
    r"(?:(?:step|iter|iteration|batch)(?:[_ /-]?(?:time|ms)(?:_m?s)?|[_ /-]s\b)"
    r"|time per iteration|\bdt"
    rf"|(?:sec|s|ms|time)[/_](?:per_)?(?:step|iter)){_IS}{_NUMBER}"
    rf"|{_NUMBER} ?(?:m?s|secs?|seconds)(?:/| per )(?:it|step|batch)"
)
_RATE = re.compile(
    r"(?:(?:tok(?:ens)?|samples|examples|img|images|step)(?:/s|/sec|[_ ]per[_ ]sec(?:ond)?)"
    rf"(?:/gpu)?|tflops|throughput|\b(?:tps|wps|mfu)){_IS}{_NUMBER}"
    rf"|{_NUMBER}k? ?(?:(?:tok(?:ens)?|samples|examples|img|images|it|steps?)/s|tflop)"
)
# Either a step's time or the time since the start; only the series tells which.
_SOME_TIME = re.compile(
    rf"(?<![a-z_])(?<!data )(?:time|elapsed|took)(?:\(s\))?{_IS}{_NUMBER}(?![\d:-])"
    rf"|(?:- |\(){_NUMBER} ?s(?:ec)?(?: -|\))"
)
_COUNT = re.compile(r"\b(?:global.step|step|iter|iteration|itr|batch|updates?)\W{1,4}(\d{1,12})\b")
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
# Loading and evaluating have paces of their own.
_NOT_TRAINING = re.compile(r"loading|download|map:|eval|valid|warm|saving|generat|train_runtime")

_COUNTER = re.compile(r"(?i)(?:step|iteration)[ :=]{1,3}(\d+)(?![\d%])")
# A progress bar's times and an estimate of the time left look like time stamps.
_TIME_LEFT = re.compile(
    r"(?i)\[[\d:]+<[\d:]+|\b(?:eta|remaining|left)\W{1,3}(?:\d+ days?, )?[\d:]+"
)
_MINUTE = re.compile(r"(\d\d:\d\d):\d\d")
_OTHER_WORK = re.compile(r"(?i)eval|valid|sav|checkpoint|upload|generat|sampl|loss")

_STILL = Signature("step-stands-still", "", "hang", "The step stopped advancing", role="warning")
_DIVERGED = Signature("loss-diverged", "", "numerics", "The loss diverged", role="warning")
_SLOWED = Signature(
    "steps-slowed", "", "fail_slow", "Steps became slower", "", "warning", local=False
)
_STARVED = Signature("data-wait", "", "dataloader", "Steps wait for data", role="warning")

Series = list[tuple[int, float]]


def find_trends(lines: Sequence[Line]) -> Iterator[Finding]:
    """Yield the line at which each trend that lasts to the log's end begins."""
    losses: Series = []
    paces: Series = []
    waits: Series = []
    steps: list[tuple[int, str]] = []
    off_pace = None
    start = max(0, len(lines) - _RECENT_LINES)
    for position in range(start, len(lines)):
        text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", lines[position].text[:600].lower())
        if not _has_figures(shape_of(text)):
            continue
        if (loss := _value(_LOSS, text)) is not None:
            losses.append((position, loss))
            steps.append((position, text))
        # Steps take longer when the batch grows, so a rate says more than a time.
        time, rate = _value(_STEP_TIME, text), _value(_RATE, text)
        if pace := (1 / rate if rate else time):
            paces.append((position, pace))
            usual = None if time and rate else _value(_USUAL, text)
            off_pace = position if usual and pace > 1.3 * (usual if time else 1 / usual) else None
        if (spread := _SPREAD.search(text)) and float(spread[2]) > 1.5 * float(spread[1]):
            off_pace = position
        # An epoch's first batch is always waited for.
        share = _data_share(text, time) if "data" in text else None
        if share is not None and not _FIRST_BATCH.search(text):
            waits.append((position, share))

    # A loss near zero can double and still be noise, hence the margin.
    if (rise := _rise(losses, factor=1.5, margin=1.5)) is not None:
        yield Finding(rise, _DIVERGED)
    # No batch is so hard that it alone explains such a last loss.
    elif len(losses) > 2 and losses[-1][1] > 100 * max(1, *(loss for _, loss in losses[-20:-1])):
        yield Finding(losses[-1][0], _DIVERGED)
    # Some trainers write 0 for a loss that is NaN. A loss that really reaches 0 falls gradually.
    zeros = len(list(takewhile(lambda point: point[1] == 0, reversed(losses))))
    if 2 <= zeros < len(losses) and losses[-zeros - 1][1] > 0.1:
        yield Finding(losses[-zeros][0], _DIVERGED)
    starved = len(waits) >= 2 and all(share > 0.3 for _, share in waits[-2:])
    # Workers deliver their batches together, so only one step in several may wait, for long.
    if starved or sum(share > 0.8 for _, share in waits[-12:]) >= 3:
        yield Finding(next(position for position, share in waits[-20:] if share > 0.3), _STARVED)
        return
    yield from _standstill(lines)
    yield from compare_peers(lines, start)
    if not paces and off_pace is None:
        # These take in evaluation and saving too, so they have to rise further.
        off_pace = _rise(_unnamed_paces(steps), factor=2, margin=0)
    if (rise := _rise(paces, factor=1.25, margin=0) or off_pace) is not None:
        yield Finding(rise, _SLOWED)


@lru_cache(maxsize=1024)
def _has_figures(shape: str) -> bool:
    figures = (_LOSS, _STEP_TIME, _RATE, _SPREAD, _DATA_WAIT)
    return not _NOT_TRAINING.search(shape) and any(figure.search(shape) for figure in figures)


def _unnamed_paces(steps: list[tuple[int, str]]) -> Series:
    """The pace of steps that state none: from a bare `time`, or else from their time stamps."""
    times = [(at, time) for at, text in steps if (time := _value(_SOME_TIME, text)) is not None]
    if any(later < earlier for (_, earlier), (_, later) in pairwise(times)):
        return times
    marks: dict[int, tuple[int, float]] = {}
    for position, text in steps:
        count, clock = _COUNT.search(text), _CLOCK.search(_TIME_LEFT.sub("", text)[:60])
        if count and clock:
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups())
            marks.setdefault(int(count[1]), (position, 3600 * hours + 60 * minutes + seconds))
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


def _value(expression: re.Pattern[str], text: str) -> float | None:
    match = expression.search(text)
    return float(match[match.lastindex or 0]) if match else None


def _data_share(text: str, step_time: float | None) -> float | None:
    wait, total = _value(_DATA_WAIT, text), step_time or _value(_ANY_TIME, text)
    # A wait far above the total is in another unit, or is no time at all.
    return wait / total if wait is not None and total and wait < 30 * total else None


def _rise(series: Series, factor: float, margin: float) -> int | None:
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
