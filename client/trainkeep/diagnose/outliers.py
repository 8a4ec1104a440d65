"""Finds faults by comparison with peers: one outlier in a table of ranks, hosts or GPUs."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from statistics import median
from typing import NamedTuple

from trainkeep.diagnose import origins
from trainkeep.diagnose.lines import Line, shape_of
from trainkeep.diagnose.signatures import Signature

_SLOW_PEER = Signature(
    "slow-peer", "", "fail_slow", "One rank is slower than its peers", "", "warning"
)

_NUMBER = r"\d{1,12}(?:\.\d{1,12})?"
_PAIR = re.compile(
    rf"(?:([a-z][a-z_./-]{{1,40}})['\"]?[ :=]{{1,4}})?(?<![\w.-])({_NUMBER}) ?([a-z/]*)"
)
_LISTED = re.compile(
    rf"(?<![\w.-])(rank ?\d+|[a-z][\w-]{{0,40}}\d)['\"]? ?[=:] ?({_NUMBER})(?![\d:])"
)
_FIRST_WORD = re.compile(r"\W{0,3}([A-Za-z][\w-]{0,60}\d)\b")
_MORE_IS_BETTER = re.compile(r"mhz|clock|clk|g[bB]?/s|gbps|bw\b|bandwidth|tflop|score|tok\w*/s")
_LESS_IS_BETTER = re.compile(
    r"compute|f(?:or)?w(?:ar)?d|b(?:ack)?w(?:ar)?d|step|iter|gemm|latency|time"
)
# The ranks that wait longest are the healthy ones.
_NO_MEASURE = re.compile(r"wait|idle|barrier|comm|reduce|gather|timeout|stamp|data|max|limit|mem")
_COUNTER = re.compile(r"(?:(?:global_)?step|iter|iteration|index|gpu|rank)s? ")
_SLOWEST = re.compile(
    rf"(?i)slowest.*?(?<![\w.-])({_NUMBER}) ?m?s\W+"
    rf"(?:vs|versus|median|others|p50)\D{{1,12}}({_NUMBER})"
)
_GPU = re.compile(r"\b(?:gpu|index)[ =]?(\d{1,2})\b")
_APART = 1.3


class Finding(NamedTuple):
    position: int
    signature: Signature
    node: str | None = None
    rank: int | None = None


class _Reading(NamedTuple):
    position: int
    # Host, rank and GPU, as far as they are known.
    subject: tuple[str | None, int | None, str | None]
    name: str
    value: float


def compare_peers(lines: Sequence[Line], start: int) -> Iterator[Finding]:
    for position in range(start, len(lines)):
        line = lines[position]
        match = _SLOWEST.search(line.text[:400]) if "slowest" in line.text.lower() else None
        if match and float(match[1]) > _APART * float(match[2]):
            named = Line(line.number, match[0])
            yield Finding(position, _SLOW_PEER, origins.host_of(named), origins.rank_of(named))
            return
    measures: dict[str, dict[object, list[_Reading]]] = defaultdict(lambda: defaultdict(list))
    for reading in _readings(lines, start):
        measures[reading.name][reading.subject].append(reading)
    for name, by_subject in measures.items():
        if not _is_measure(name):
            continue
        better = _MORE_IS_BETTER.search(name)
        costs = [
            (1 / typical if better else typical, readings[-1])
            for readings in by_subject.values()
            if (typical := median(reading.value for reading in readings))
        ]
        costs.sort(key=lambda pair: pair[0])
        peers = [cost for cost, _ in costs[:-1]]
        if len(peers) >= 2 and costs[-1][0] > _APART * peers[-1] < _APART**2 * median(peers):
            worst = costs[-1][1]
            yield Finding(worst.position, _SLOW_PEER, *worst.subject[:2])
            return


def _readings(lines: Sequence[Line], start: int) -> Iterator[_Reading]:
    for position in range(start, len(lines)):
        text = lines[position].text.lower()
        if len(text) < 1000 and _has_measure(shape_of(text)):
            yield from _measures(position, lines[position], text)


@lru_cache(maxsize=1024)
def _has_measure(shape: str) -> bool:
    named = _MORE_IS_BETTER.search(shape) or _LESS_IS_BETTER.search(shape)
    readings = _measures(0, Line(0, shape, host="any"), shape) if named else ()
    return any(_is_measure(reading.name) for reading in readings)


def _is_measure(name: str) -> bool:
    named = _MORE_IS_BETTER.search(name) or _LESS_IS_BETTER.search(name)
    return bool(named) and not _NO_MEASURE.search(name)


def _measures(position: int, line: Line, text: str) -> Iterator[_Reading]:
    listed = [
        pair for pair in _LISTED.findall(text) if "rank" in pair[0] or origins.is_host(pair[0])
    ]
    if len(listed) >= 3:
        name = re.sub(r"[^a-z/]+", " ", _LISTED.sub("", text))
        for who, value in listed:
            subject = (None, int(who[4:]), None) if re.fullmatch(r"rank ?\d{1,7}", who) else None
            yield _Reading(position, subject or (who, None, None), name, float(value))
        return
    host, rank = origins.host_of(line), origins.rank_of(line)
    if not host and (word := _FIRST_WORD.match(line.text)) and origins.is_host(word[1]):
        host = word[1]
    gpu = match[1] if (match := _GPU.search(text)) else None
    if host is None and rank is None and gpu is None:
        return
    for label, value, unit in _PAIR.findall(text):
        if not _COUNTER.match(name := f"{label} {unit}") and (unit or label):
            yield _Reading(position, (host, rank, gpu), name, float(value))
