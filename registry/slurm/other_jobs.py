"""Records the jobs that no trainer reported: each start is an attempt, each failure an incident.

They are written in bulk, and notify nobody.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, tzinfo
from itertools import pairwise

from kb.fleet.inventory import ensure_nodes
from kb.importers.base import Outcome, record_id
from kb.importers.storing import without_known_end
from kb.incidents import PastIncident, store_history
from kb.incidents.drafts import lessons_of
from kb.incidents.logs import read_log
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from registry.history import updates
from registry.models.attempt import Attempt, AttemptNode
from registry.reliability.changes import note_bulk_change
from registry.slurm.jobs import Job, ids_in
from registry.slurm.matching import KnownJobs, is_same
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.batches import batched

REPORTED = "jobs that their trainer has reported"
_TITLES = {"host": "lost a node", "host_oom": "ran out of host memory", "unknown": "failed"}


@dataclass
class Recorder:
    """`by_name` makes one run of all jobs with one name. `zone` is the one that sacct wrote in."""

    fleet: Fleet
    actor: str
    by_name: bool = False
    zone: tzinfo = UTC
    outcome: Outcome = field(default_factory=Outcome)

    def run_name(self, job: Job) -> str:
        name = re.sub(r"[^\w.+=@-]+", "-", job.name).strip("-.")[:150]
        return name if name and self.by_name else f"{name or 'slurm'}-{job.id}"

    def attempt_id(self, job: Job) -> uuid.UUID:
        # A requeue keeps the job's id and ids are reused, so the start is part of the key. It is
        # the time as sacct wrote it, so that a second import in another zone is noticed.
        written = job.started_at.astimezone(self.zone).replace(tzinfo=None).isoformat()
        return record_id("sacct", self.fleet.pk, job.id, written)

    def record(self, jobs: list[Job]) -> None:
        """Store those of these ended jobs that are new. Needs the history lock."""
        known, new = self.sort_out(jobs)
        runs = self._ensure_runs({self.run_name(job) for job in new})
        created = [(job, self.attempt(job, runs[self.run_name(job)])) for job in new]
        hosts = sorted({name for job in new for name in job.nodes})
        nodes = zip(hosts, ensure_nodes(hosts, self.fleet), strict=True)
        insert_attempts(created, {name: node.id for name, node in nodes})
        if created:
            updates.attempts_imported([attempt for _, attempt in created])
        self.outcome.attempts.created += len(created)
        store_history(self.fleet, list(failures_of(known + created)), actor=self.actor)
        if created:
            note_bulk_change(self.fleet.pk)

    def sort_out(self, jobs: list[Job]) -> tuple[list[tuple[Job, Attempt]], list[Job]]:
        """Leave out what trainers reported. Returns the jobs on record, and the new ones."""
        known, new, seen = [], [], set()
        for batch in batched(jobs):
            # The trainer of a job with several parts knows only the first part's id.
            wholes = {
                job.id: replace(job, raw_id=job.id.partition("+")[0])
                for job in batch
                if "+" in job.id
            }
            by_id = KnownJobs([*batch, *wholes.values()])
            # An attempt that was reported over REST need not name its job.
            unnamed = defaultdict(list)
            for other in Attempt.objects.filter(
                run__name__in={self.run_name(job) for job in batch}, job_id=None, array_task=None
            ).select_related("run"):
                unnamed[other.run.name].append(other)
            for job in batch:
                twin = next((one for one in by_id.imported(job) if is_same(job, one)), None)
                beside = unnamed[self.run_name(job)]
                if twin:
                    known.append((job, twin))
                elif by_id.reported(wholes.get(job.id, job)) or any(
                    _overlaps(job, other) for other in beside
                ):
                    self.outcome.skipped[REPORTED] += 1
                elif (key := (job.id, job.started_at)) not in seen:
                    seen.add(key)
                    new.append(job)
        return known, new

    def _ensure_runs(self, names: set[str]) -> dict[str, Run]:
        runs: dict[str, Run] = {}
        for batch in batched(sorted(names)):
            runs |= Run.objects.in_bulk(batch, field_name="name")
            made = Run.objects.bulk_create(
                Run(name=name, fleet=self.fleet, demo=self.fleet.demo)
                for name in batch
                if name not in runs
            )
            runs |= {run.name: run for run in made}
        return runs

    def attempt(self, job: Job, run: Run) -> Attempt:
        environment = {"imported_from": "sacct", "job_id": job.id, "state": job.state, **job.facts}
        environment |= {"cluster": job.cluster} if job.cluster else {}
        environment |= {"raw_job_id": job.raw_id} if job.raw_id not in ("", job.id) else {}
        reason = job.ending[0]
        return Attempt(
            id=self.attempt_id(job),
            run=run,
            node_count=job.node_count,
            gpus=job.gpus,
            queued_at=job.queued_at,
            started_at=job.started_at,
            ended_at=job.ended_at,
            reason=Attempt.Reason.CANCELLED if reason == Attempt.Reason.LOST else reason,
            environment=environment,
            **ids_in(environment),
        )


def insert_attempts(pairs: list[tuple[Job, Attempt]], node_ids: Mapping[str, int]) -> None:
    for batch in batched(pairs, 500):
        Attempt.objects.bulk_create(attempt for _, attempt in batch)
        links = (
            AttemptNode(attempt_id=attempt.id, node_id=node_id)
            for job, attempt in batch
            for node_id in {node_ids[name] for name in job.nodes}
        )
        AttemptNode.objects.bulk_create(links, batch_size=5_000)


def _overlaps(job: Job, other: Attempt) -> bool:
    assert job.ended_at
    until = other.ended_at or other.last_seen_at or other.started_at
    return other.started_at <= job.ended_at and job.started_at <= until


def failures_of(pairs: list[tuple[Job, Attempt]]) -> Iterator[PastIncident]:
    ordered = sorted((attempt for _, attempt in pairs), key=lambda a: (a.run_id, a.started_at))
    restarts = {
        earlier.id: later.started_at
        for earlier, later in pairwise(ordered)
        if earlier.run_id == later.run_id and earlier.ended_at
        if later.started_at >= earlier.ended_at
    }
    for job, attempt in pairs:
        if not (cause := job.ending[1]):
            continue
        name = f" ({' '.join(job.name.split())[:200]})" if job.name else ""
        incident = Incident(
            id=record_id("sacct", attempt.id),
            title=f"Slurm job {job.id}{name} {_TITLES[cause]}",
            cause=cause,
            source=Incident.Source.IMPORT,
            run_id=attempt.run_id,
            attempt_id=attempt.id,
            occurred_at=attempt.ended_at or attempt.started_at,
            restarted_at=restarts.get(attempt.id),
            details=dict(attempt.environment),
        )
        nodes = list(job.lost_nodes) if cause == "host" else []
        log = read_log(job.log) if job.log else None
        if log and log.diagnosis.cause not in TAINTING_CAUSES:
            lessons = lessons_of(log, incident, nodes)
            nodes = lessons.pop("nodes", nodes)
            for attribute, value in lessons.items():
                setattr(incident, attribute, value)
        record = without_known_end(incident, nodes)
        record.log = log or ""
        yield record
