"""Imports a file of Slurm's accounting: it corrects reported jobs, and records the others."""

from collections import Counter
from itertools import islice

from kb.fleet.inventory import known_fleet
from kb.importers.base import SAMPLE_ROWS, Options, Outcome, Problems, SampleRow, refuse
from kb.importers.staging import Staging
from kb.importers.tables import TimeReader
from kb.importers.text import decode_table
from registry.importers.sacct_jobs import Skip, read_job
from registry.importers.sacct_staging import correct_reported, stage_jobs
from registry.importers.sacct_table import HOW_TO_EXPORT, read_rows
from registry.slurm.jobs import Job
from registry.slurm.other_jobs import Recorder
from trainkeep import hostlist
from trainkeep.slurm.states import ENDINGS
from trainkeep_site.core.text import counted

OPTIONS = ("fleet", "nodes", "start", "end", "zone", "dates", "runs", "encoding")
MAX_PLACEMENTS = 5_000_000


def read(data: bytes, options: Options, staging: Staging) -> None:
    outcome = staging.outcome
    lines = _read_jobs(decode_table(data, options, outcome), options, outcome)
    jobs = list(lines.values())
    hosts = sorted({name for job in jobs for name in job.nodes})
    usual = None if options.fleet else known_fleet(hosts)
    fleet = staging.fleet(usual.name if usual else options.fleet)
    actor, by_name = staging.source.created_by, options.runs == "name"
    recorder = Recorder(fleet, actor, by_name, options.tzinfo, outcome)
    shown = islice(lines.items(), SAMPLE_ROWS)
    outcome.sample = [_sample(line, job, recorder.run_name(job)) for line, job in shown]
    first = min(job.started_at for job in jobs)
    staging.effects.cover(fleet, first, max(job.ended_at or first for job in jobs), options)
    if options.nodes:
        staging.effects.set_size(fleet, options.time("start") or first, options.nodes)
    stage_jobs(jobs, recorder, staging)
    correct_reported(jobs, staging, is_zone_known=bool(options.zone))


def _read_jobs(text: str, options: Options, outcome: Outcome) -> dict[int, Job]:
    """The finished jobs, by the line on which each stands."""
    problems = Problems()
    rows = read_rows(text, problems)
    times = TimeReader(options, (cells.get(n, "") for _, cells in rows for n in ("start", "end")))
    jobs: dict[int, Job] = {}
    seen = set()
    placements = 0
    for line, cells in rows:
        with problems.at(line):
            try:
                job = read_job(cells, times)
                times.check_past(job.ended_at, "End")
                placements += len(job.nodes)
                if (job.id, job.started_at) in seen:
                    raise Skip("repeated rows")
                seen.add((job.id, job.started_at))
                jobs[line] = job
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
    if unnamed := sum(j.ending[1] == "host" and not j.lost_nodes for j in jobs.values()):
        outcome.notes.append(
            f"The failed node is unknown for {counted(unnamed, 'job')}. Add the column FailedNode "
            "(Slurm 23.02 and later), or use `trainkeep slurm sync`, which reads the node events."
        )
    return jobs


def _sample(line: int, job: Job, run: str) -> SampleRow:
    assert job.ended_at
    title = f"Slurm job {job.id}, {job.state} after {job.ended_at - job.started_at}"
    nodes = hostlist.compress(job.nodes)
    return SampleRow(line, job.started_at, title, job.ending[0], run, nodes, job.ended_at)
