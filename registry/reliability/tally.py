"""What a run's time went on, in a form that adds up over runs and can be stored."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from registry.reliability.run_records import RunRecords
from trainkeep.reliability import DAY, LOSS_BUCKETS, Label, Timeline

SLIDING_DAYS = (1, 7, 30)
_CHARTED_DAYS = 366
_RECOVERY_BUCKETS = frozenset({"detection", "localization", "queue", "restart"})
_NOT_FAILURES = frozenset({None, "time_limit", "preemption"})

# Table -> key -> amount. Losses are in GPU-seconds; days are counted from 1970.
Tally = dict[str, dict[str, float]]


def tally_run(
    records: RunRecords, timeline: Timeline, since: float, until: float, now: float
) -> Tally:
    tally: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for label, length in timeline.entries(since, until):
        weighted = length * records.gpus[label.attempt or ""]
        tally["seconds"][label.bucket] += length
        tally["gpu_seconds"][label.bucket] += weighted
        if label.bucket not in LOSS_BUCKETS:
            continue
        # What no fault caused goes under its own name, so that the causes add up to the loss.
        tally["by_cause"][label.cause or label.bucket] += weighted
        _blame_nodes(tally["by_node"], records, label, weighted)
        if label.incident:
            tally["by_incident"][label.incident] += weighted
        if label.bucket in _RECOVERY_BUCKETS and label.cause not in _NOT_FAILURES:
            tally["counts"]["recovery_seconds"] += length

    end = min(until, now)
    for days in SLIDING_DAYS:
        for label, length in timeline.entries(end - days * DAY, end):
            weighted = length * records.gpus[label.attempt or ""]
            tally[f"last_{days}_days"][label.bucket] += weighted
            if days == SLIDING_DAYS[-1] and label.bucket in LOSS_BUCKETS:
                _blame_nodes(tally["recent_by_node"], records, label, weighted)

    for at, cause in timeline.interruptions(since, until):
        tally["interruptions"][cause] += 1
        tally["daily_interruptions"][str(int(at // DAY))] += 1
    first, last = max(since, timeline.start), min(until, timeline.end)
    if first < last:
        stop = math.ceil(last / DAY)
        dates = range(max(int(first // DAY), stop - _CHARTED_DAYS), stop)
        edges = [max(first, date * DAY) for date in dates] + [last]
        for date, sums in zip(dates, timeline.series(edges, records.gpus), strict=True):
            tally["daily_productive"][str(date)], tally["daily_counted"][str(date)] = sums
        tally["counts"]["runs"] = 1
        tally["counts"]["without_saves"] = int(not records.saves_recorded)
        tally["span"].update(since=first, until=last)

    saves = [save for tier in records.saves.values() for save in tier if since < save.at <= until]
    tally["counts"].update(
        attempts=sum(
            a.started_at <= until and (a.ended_at or now) > since for a in records.attempts
        ),
        checkpoints=len(saves),
        timed_saves=sum(save.blocking > 0 for save in saves) if records.attempts else 0,
        incidents=sum(since <= (i.occurred_at or 0) < until for i in records.own_incidents),
    )
    return {name: dict(table) for name, table in tally.items()}


def _blame_nodes(table: dict[str, float], records: RunRecords, label: Label, loss: float) -> None:
    nodes = records.nodes_at_fault.get(label.incident or "", [])
    for node in nodes:
        table[node] += loss / len(nodes)


def add_tallies(tallies: Iterable[Tally]) -> Tally:
    sums: defaultdict[str, Counter[str]] = defaultdict(Counter)
    spans = []
    for tally in tallies:
        for name, table in tally.items():
            if name == "span":
                spans.append(table)
            else:
                sums[name].update(table)
    total: Tally = {name: dict(table) for name, table in sums.items()}
    if spans:
        total["span"] = {
            "since": min(span["since"] for span in spans),
            "until": max(span["until"] for span in spans),
        }
    return total


def charted_dates(tally: Tally) -> range:
    dates = [int(date) for date in tally.get("daily_counted", ())]
    return (
        range(max(min(dates), max(dates) + 1 - _CHARTED_DAYS), max(dates) + 1)
        if dates
        else range(0)
    )
