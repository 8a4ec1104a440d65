"""Imports Slurm's accounting: each start of a job is an attempt, and each failure an incident.

These are written in bulk and send no `attempt_changed`, since past events must not notify anyone.
"""

import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from django.core.exceptions import ValidationError

from kb.fleet.inventory import ensure_fleet, ensure_nodes, known_fleet
from kb.importers.base import (
    SAMPLE_ROWS,
    Options,
    Outcome,
    Problems,
    SampleRow,
    Store,
    record_id,
    refuse,
)
from kb.importers.storing import store_incidents, without_known_end
from kb.importers.tables import TimeReader
from kb.importers.text import decode_table
from kb.incidents import PastIncident
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from registry.history import updates
from registry.importers.sacct_jobs import ENDINGS, Job, Skip, read_job
from registry.importers.sacct_table import HOW_TO_EXPORT, read_rows
from registry.models.attempt import Attempt, AttemptNode
from registry.reliability.changes import note_bulk_change
from trainkeep import hostlist
from trainkeep_site.core.batches import batched
from trainkeep_site.core.text import counted

OPTIONS = ("fleet", "zone", "dates", "runs", "encoding")
MAX_PLACEMENTS = 5_000_000
_TITLES = {"host": "lost a node", "host_oom": "ran out of host memory", "unknown": "failed"}


def read(data: bytes, options: Options) -> Store:
    outcome = Outcome()
    return partial(
        _store, _read_jobs(decode_table(data, options, outcome), options, outcome), options, outcome
    )


def _store(jobs: list[Job], options: Options, outcome: Outcome, actor: str) -> Outcome:
    hosts = sorted({name for job in jobs for name in job.nodes})
    fleet = (None if options.fleet else known_fleet(hosts)) or ensure_fleet(options.fleet)
    runs = _ensure_runs(sorted({_run_name(job, options) for job in jobs}), fleet)
    pairs = [(job, _attempt(job, runs[_run_name(job, options)], options)) for job in jobs]
    outcome.sample = [_sample(job, attempt) for job, attempt in pairs[:SAMPLE_ROWS]]
    pairs, new = _sort_out(pairs, outcome)
    _insert(new, fleet)
    outcome.attempts.created = len(new)
    outcome.attempts.unchanged = len(pairs) - len(new)
    store_incidents(fleet, list(_incidents(pairs)), outcome, actor)
    if new:
        note_bulk_change(fleet.pk)
    return outcome


def _read_jobs(text: str, options: Options, outcome: Outcome) -> list[Job]:
    problems = Problems()
    rows = read_rows(text, problems)
    times = TimeReader(options, (cells.get(n, "") for _, cells in rows for n in ("start", "end")))
    jobs: dict[tuple[object, ...], Job] = {}
    placements = 0
    for line, cells in rows:
        with problems.at(line):
            try:
                job = read_job(line, cells, times)
                placements += len(job.nodes)
                if jobs.setdefault((job.id, job.started_at), job) is not job:
                    raise Skip("repeated rows")
            except Skip as skip:
                outcome.skipped[str(skip)] += 1
        if placements > MAX_PLACEMENTS:
            raise refuse(f"The jobs' node lists add up to over {MAX_PLACEMENTS:,} names. Split it.")
    problems.raise_if_any()
    if not jobs:
        held = ", ".join(f"{what} ({number:,})" for what, number in outcome.skipped.items())
        only = f"It has only {held}." if held else "It has only a header."
        raise refuse(f"The file has no row of a finished job. {only} {HOW_TO_EXPORT}")

    states = Counter(job.state for job in jobs.values())
    tally = ", ".join(f"{number:,} {state}" for state, number in states.most_common())
    outcome.summary = f"{counted(len(jobs), 'job')} in {counted(len(rows), 'row')}: {tally}."
    if not options.zone:
        outcome.notes.append(
            "Times were read as UTC. If sacct ran in another zone, give that zone."
        )
    if not any(job.nodes for job in jobs.values()):
        outcome.notes.append("The file has no NodeList, so no node is named.")
    if strange := sorted(states.keys() - ENDINGS.keys()):
        outcome.notes.append(
            f"Jobs in unknown states are imported, but not as failures: {', '.join(strange[:10])}."
        )
    if unnamed := sum(j.ending[1] == "host" and not j.failed_nodes for j in jobs.values()):
        outcome.notes.append(
            f"The failed node is unknown for {counted(unnamed, 'job')}: add the column FailedNode."
        )
    return list(jobs.values())


def _run_name(job: Job, options: Options) -> str:
    name = re.sub(r"[^\w.+=@-]+", "-", job.name).strip("-.")[:150]
    return name if name and options.runs == "name" else f"{name or 'slurm'}-{job.id}"


def _ensure_runs(names: list[str], fleet: Fleet) -> dict[str, Run]:
    runs: dict[str, Run] = {}
    for batch in batched(names):
        new = [Run(name=name, fleet=fleet, demo=fleet.demo) for name in batch]
        known = set(Run.objects.filter(name__in=batch).values_list("name", flat=True))
        Run.objects.bulk_create(run for run in new if run.name not in known)
        runs |= Run.objects.in_bulk(batch, field_name="name")
    if other := next((run for run in runs.values() if run.fleet_id != fleet.id), None):
        raise ValidationError(
            {"fleet": f"The run {other.name} is in the fleet {other.fleet.name}."}
        )
    return runs


def _attempt(job: Job, run: Run, options: Options) -> Attempt:
    # A requeue keeps the job's id and ids are reused, so the start is part of the key. It is the
    # time as sacct wrote it, so that a second import in another zone is noticed.
    written = job.started_at.astimezone(options.tzinfo).replace(tzinfo=None).isoformat()
    return Attempt(
        id=record_id("sacct", run.fleet_id, job.id, written),
        run=run,
        node_count=job.node_count,
        gpus=job.gpus,
        queued_at=job.queued_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        reason=job.ending[0],
        environment={"imported_from": "sacct", "job_id": job.id, "state": job.state, **job.facts},
    )


def _sort_out(
    pairs: list[tuple[Job, Attempt]], outcome: Outcome
) -> tuple[list[tuple[Job, Attempt]], list[tuple[Job, Attempt]]]:
    """Leave out jobs that their trainer reported. Returns the rest, and the new ones of those."""
    kept, new = [], []
    for batch in batched(pairs):
        stored = Attempt.objects.in_bulk([attempt.id for _, attempt in batch])
        reported: dict[int, list[Attempt]] = defaultdict(list)
        own = Attempt.objects.filter(run__in={attempt.run_id for _, attempt in batch})
        for other in own.exclude(environment__has_key="imported_from"):
            reported[other.run_id].append(other)
        for job, attempt in batch:
            if known := stored.get(attempt.id):
                _check_same(job, attempt, known)
                kept.append((job, attempt))
            elif any(_overlaps(job, other) for other in reported[attempt.run_id]):
                outcome.skipped["jobs that their trainer has reported"] += 1
            else:
                kept.append((job, attempt))
                new.append((job, attempt))
    return kept, new


def _check_same(job: Job, attempt: Attempt, known: Attempt) -> None:
    if abs(known.started_at - job.started_at).total_seconds() >= 900:
        raise ValidationError(
            {
                "zone": f"Job {job.id} was imported before, as starting at "
                f"{known.started_at.isoformat()}. Use the same zone as then."
            }
        )
    if known.run_id != attempt.run_id:
        raise ValidationError(
            {
                "runs": f"Job {job.id} was imported before, into the run {known.run.name}. "
                "Use the same columns and the same choice of runs as then."
            }
        )


def _overlaps(job: Job, other: Attempt) -> bool:
    until = other.ended_at or other.last_seen_at or other.started_at
    return other.started_at <= job.ended_at and job.started_at <= until


def _insert(pairs: list[tuple[Job, Attempt]], fleet: Fleet) -> None:
    hosts = sorted({name for job, _ in pairs for name in job.nodes})
    node_ids = {node.name: node.id for node in ensure_nodes(hosts, fleet)}
    for batch in batched(pairs, 500):
        Attempt.objects.bulk_create(attempt for _, attempt in batch)
        links = (
            AttemptNode(attempt_id=attempt.id, node_id=node_ids[name])
            for job, attempt in batch
            for name in job.nodes
        )
        AttemptNode.objects.bulk_create(links, batch_size=5_000)
    updates.attempts_imported([attempt for _, attempt in pairs])


def _incidents(pairs: list[tuple[Job, Attempt]]) -> Iterator[PastIncident]:
    ordered = sorted(pairs, key=lambda pair: (pair[1].run_id, pair[0].started_at))
    restarts: dict[uuid.UUID, Attempt] = {
        earlier.id: later
        for (job, earlier), (_, later) in pairwise(ordered)
        if earlier.run_id == later.run_id and later.started_at >= job.ended_at
    }
    for job, attempt in pairs:
        if not (cause := job.ending[1]):
            continue
        restart = restarts.get(attempt.id)
        name = f" ({' '.join(job.name.split())[:200]})" if job.name else ""
        incident = Incident(
            id=record_id("sacct", attempt.id),
            title=f"Slurm job {job.id}{name} {_TITLES[cause]}",
            cause=cause,
            source=Incident.Source.IMPORT,
            run=attempt.run,
            attempt_id=attempt.id,
            occurred_at=job.ended_at,
            restarted_at=restart.started_at if restart else None,
            details=dict(attempt.environment),
        )
        yield without_known_end(incident, job.failed_nodes)


def _sample(job: Job, attempt: Attempt) -> SampleRow:
    title = f"Slurm job {job.id}, {job.state} after {job.ended_at - job.started_at}"
    nodes = hostlist.compress(job.nodes)
    return SampleRow(job.line, job.started_at, title, str(attempt.reason), attempt.run.name, nodes)
