"""How the period's interrupted jobs came back, and how many did so without a person."""

import math
from bisect import bisect_left
from collections import defaultdict
from statistics import median

from kb.models.notification import Notification
from registry.models.attempt import Attempt
from registry.models.policy import RunEvent
from registry.reliability import units
from registry.reliability.period_runs import PeriodRun, PeriodRuns
from registry.reliability.report import shapes
from registry.reliability.rows import plain_rows, text
from trainkeep.reliability import BURST_GAP
from trainkeep_site.core.batches import batched

WAYS = {
    "supervisor": "A supervisor restarted it",
    "same_job": "Its own Slurm job started it again",
    "paged": "A supervisor had to page a person",
    "resubmitted": "Started again by a person or a script",
    "went_on": "It stalled, then went on",
    "not_back": "Not started again",
}
_UNATTENDED = ("supervisor", "same_job")
# When a supervisor decided something, and whether it paged for that.
_Decisions = list[tuple[float, bool]]


def recovery(runs: PeriodRuns) -> shapes.Recovery:
    window = units.window(runs.since, runs.until)
    stopped = [run for run in runs.tallied if "interruptions" in run.tally]
    waits: defaultdict[str, list[float | None]] = defaultdict(list)
    for some in batched(stopped):
        ids = [run.records.run.pk for run in some]
        in_jobs = Attempt.objects.filter(run_id__in=ids, job_id__isnull=False)
        jobs, decisions = dict(plain_rows(in_jobs, text("id"), "job_id")), _decisions(ids)
        for run in some:
            for at, _ in run.timeline.interruptions(*window):
                way, wait = _way_back(run, at, jobs, decisions[run.records.run.pk])
                waits[way].append(wait)
    total, unattended = sum(map(len, waits.values())), sum(len(waits[w]) for w in _UNATTENDED)
    return {
        "interruptions": total,
        "unattended": unattended,
        "unattended_share": unattended / total if total else None,
        "ways": [_way(way, waits[way]) for way in WAYS if waits[way]],
    }


def _way(way: str, waits: list[float | None]) -> shapes.Way:
    known = [wait for wait in waits if wait is not None]
    middle = median(known) if known else None
    return {"way": way, "interruptions": len(waits), "median_seconds": middle}


def _decisions(run_ids: list[int]) -> defaultdict[int, _Decisions]:
    pages = set(Notification.objects.filter(event="needs_a_person").values_list("key", flat=True))
    events = RunEvent.objects.filter(run_id__in=run_ids, kind="supervisor").order_by("at")
    found = defaultdict(list)
    for run_id, at, key in events.values_list("run_id", "at", "key"):
        found[run_id].append((at.timestamp(), str(key) in pages))
    return found


def _way_back(
    run: PeriodRun, at: float, jobs: dict[str, str], decisions: _Decisions
) -> tuple[str, float | None]:
    attempts = run.records.attempts
    number = max(1, bisect_left(attempts, at, key=lambda attempt: attempt.started_at))
    stopped, resumed = attempts[number - 1], next(iter(attempts[number : number + 1]), None)
    next_start = resumed.started_at if resumed else math.inf
    if at < min(stopped.ended_at or math.inf, next_start):
        return "went_on", None
    # A supervisor may decide a moment before the attempt that it stops has ended.
    since = max(stopped.started_at, at - BURST_GAP)
    first, last = (bisect_left(decisions, (time,)) for time in (since, next_start))
    paged = [page for _, page in decisions[first:last]]
    wait = max(0.0, (resumed.training_at or next_start) - at) if resumed else None
    if any(paged):
        return "paged", wait
    if resumed is None:
        return "not_back", None
    if paged:
        return "supervisor", wait
    is_same_job = stopped.id in jobs and jobs[stopped.id] == jobs.get(resumed.id)
    return "same_job" if is_same_job else "resubmitted", wait
