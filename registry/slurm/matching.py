"""Finds the attempts that ran in Slurm's jobs, and stores each job's record beside them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q, QuerySet

from registry.history import updates
from registry.models.attempt import Attempt
from registry.models.slurm import Allocation
from registry.rules.facts import CLOCK_TOLERANCE
from registry.slurm import corrections
from registry.slurm.jobs import SLACK, Job, cluster_in, may_be_same_cluster, starts_by_job
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched
from trainkeep_site.core.locks import lock_history

# Slurm gives out a job's id again, but not within this time.
_ID_LIFETIME = timedelta(days=30)
# If a trainer started this soon after its job, the job's times were read in the right zone.
_PROMPT_START = timedelta(minutes=10)
# Zones differ by whole quarters of an hour, and by 26 hours at most.
_ZONE_STEP_SECONDS, _ZONE_SPAN_SECONDS = 900, 26 * 3600


@dataclass
class Corrected:
    matched: int = 0
    changed: int = 0


class KnownJobs:
    """The attempts on record that carry the id of any of these jobs."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._by_id: dict[str | None, dict[Attempt, None]] = defaultdict(dict)
        for batch in batched({key for job in jobs for key in job.ids}):
            named = Attempt.objects.filter(Q(job_id__in=batch) | Q(array_task__in=batch))
            for attempt in named.select_related("allocation"):
                self._by_id[attempt.job_id][attempt] = None
                self._by_id[attempt.array_task][attempt] = None

    def reported(self, job: Job) -> list[Attempt]:
        """Those that a trainer reported, from any start of the job."""
        return [attempt for attempt in self._of(job) if not attempt.is_imported]

    def imported(self, job: Job) -> list[Attempt]:
        return [attempt for attempt in self._of(job) if attempt.is_imported]

    def _of(self, job: Job) -> list[Attempt]:
        since, until = job.started_at, job.ended_at or job.started_at
        return [
            attempt
            for attempt in {one: None for key in job.ids for one in self._by_id.get(key, ())}
            if may_be_same_cluster(job.cluster, cluster_in(attempt.environment))
            and since - _ID_LIFETIME <= attempt.started_at
            and (job.ended_at is None or attempt.started_at <= until + _ID_LIFETIME)
        ]


def unsettled(cluster: str, since: datetime) -> QuerySet[Attempt]:
    """The cluster's attempts whose job Slurm has not been seen to end, unless they are old."""
    on_cluster = Q(environment__slurm_cluster_name__iexact=cluster)
    on_cluster |= ~Q(environment__has_key="slurm_cluster_name")
    recent = Q(ended_at=None) | Q(ended_at__gte=since) | Q(received_at__gte=since)
    return Attempt.objects.filter(
        on_cluster,
        recent,
        job_id__isnull=False,
        received_at__isnull=False,
        allocation__ended_at=None,
    )


def correct_attempts(rows: Iterable[Job], *, is_zone_known: bool = True) -> Corrected:
    """Correct the attempts that ran in these jobs. Give all of a job's rows at once."""
    jobs = starts_by_job(rows)
    known, done = KnownJobs(starts[0] for starts in jobs), Corrected()
    for starts in jobs:
        held: dict[int, list[Attempt]] = defaultdict(list)
        for attempt in {one: None for start in starts for one in known.reported(start)}:
            if (index := _start_holding(attempt, starts)) is not None:
                held[index].append(attempt)
        for index, attempts in sorted(held.items()):
            first = min(attempt.started_at for attempt in attempts)
            if is_zone_known or first - starts[index].started_at <= _PROMPT_START:
                done.matched += len(attempts)
                twins = [
                    one for one in known.imported(starts[index]) if is_same(starts[index], one)
                ]
                done.changed += _store(starts[index], attempts, twins)
    return done


def take_over_import(attempt: Attempt) -> bool:
    """If the new attempt's job was recorded as one that nobody reported, use that record for it.

    Returns whether it was. Needs the history lock.
    """
    # A run-limited token could name any job. The next sync does this for it.
    if attempt.job_id is None or authority.current().runs is not None:
        return False
    named = Q(job_id=attempt.job_id)
    if attempt.array_task:
        named |= Q(array_task=attempt.array_task)
    imported = Attempt.objects.filter(named, received_at=None)
    jobs = [_job_of(each) for each in imported if each.is_imported]
    return correct_attempts(jobs).matched > 0


def is_same(job: Job, imported: Attempt) -> bool:
    """Whether they are the same start of the job, even if one was read in a wrong zone."""
    shift, slack = job.started_at - imported.started_at, SLACK.total_seconds()
    if not (shift and job.ended_at and imported.ended_at):
        return not shift
    seconds = abs(shift.total_seconds())
    is_zone = seconds <= _ZONE_SPAN_SECONDS and (seconds + slack) % _ZONE_STEP_SECONDS <= 2 * slack
    return is_zone and abs(job.ended_at - imported.ended_at - shift) <= SLACK


def _start_holding(attempt: Attempt, starts: list[Job]) -> int | None:
    """Go by the time if the attempt's clock was checked, and else by the restart count first."""

    def within(job: Job, slack: timedelta) -> bool:
        is_over = job.ended_at is not None and attempt.started_at > job.ended_at + slack
        return attempt.started_at >= job.started_at - slack and not is_over

    count = attempt.environment.get("slurm_restart_count")
    by_time = [index for index, job in enumerate(starts) if within(job, SLACK)]
    by_count = [
        index
        for index, job in enumerate(starts)
        if job.restart is not None and job.restart == count and within(job, CLOCK_TOLERANCE)
    ]
    both = [index for index in by_count if index in by_time]
    if attempt.clock_offset_seconds is None:
        return next(iter(both + by_count + by_time[::-1]), None)
    return next(iter(both + by_time[::-1] + by_count), None)


def _store(job: Job, attempts: list[Attempt], imported: list[Attempt]) -> int:
    allocation = next((one.allocation for one in attempts if one.allocation), Allocation())
    if allocation.ended_at and job.ended_at is None:
        return 0  # An older reading of the job.
    lost_nodes = {name: at.timestamp() for name, at in job.lost_nodes.items()}
    values = {
        "state": job.state if job.ended_at else "",
        "queued_at": job.queued_at or allocation.queued_at,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "node_count": job.node_count or allocation.node_count,
        "gpus": job.gpus or allocation.gpus,
        "lost_nodes": lost_nodes | allocation.lost_nodes,
        "had_failed_step": job.had_failed_step or allocation.had_failed_step,
    }
    is_same = all(getattr(allocation, name) == value for name, value in values.items())
    if is_same and not imported and all(one.allocation_id == allocation.pk for one in attempts):
        return 0
    with transaction.atomic(), authority.reporting_new_fact():
        lock_history()
        for twin in imported:
            updates.withdraw_import(twin)
        for name, value in values.items():
            setattr(allocation, name, value)
        allocation.save()
        for batch in batched(attempts):
            Attempt.objects.filter(id__in=[one.id for one in batch]).update(allocation=allocation)
        return corrections.correct(allocation, log=job.log)


def _job_of(imported: Attempt) -> Job:
    assert imported.ended_at
    facts = imported.environment
    blamed = imported.run.incidents.filter(attempt_id=imported.id, cause="host")
    lost = blamed.filter(nodes__isnull=False).values_list("nodes__name", flat=True)
    return Job(
        id=str(facts["job_id"]),
        raw_id=imported.job_id or "",
        cluster=cluster_in(facts),
        state=facts.get("state", ""),
        queued_at=imported.queued_at,
        started_at=imported.started_at,
        ended_at=imported.ended_at,
        node_count=imported.node_count,
        gpus=imported.gpus,
        lost_nodes=dict.fromkeys(lost, imported.ended_at),
    )
