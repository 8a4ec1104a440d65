"""Hand the jobs of a file of Slurm's accounting to an import."""

from functools import partial

from django.core.exceptions import ValidationError
from django.db import transaction

from kb.importers.base import record_id
from kb.importers.staging import Staging, in_batches
from kb.models.run import Run
from registry.models.attempt import Attempt
from registry.slurm.jobs import Job, starts_by_job
from registry.slurm.matching import KnownJobs, correct_attempts
from registry.slurm.other_jobs import Recorder, failures_of, insert_attempts
from trainkeep_site.core.batches import batched

Pairs = list[tuple[Job, Attempt]]
# Zones differ by at least this many seconds.
_ZONE_STEP = 900


def stage_jobs(jobs: list[Job], recorder: Recorder, staging: Staging) -> None:
    """Record those that no trainer reported."""
    ordered = sorted(jobs, key=lambda job: (recorder.run_name(job), job.started_at))
    waiting: Pairs = []
    done = 0
    for some in in_batches(ordered, lambda job: 1 + len(job.nodes) / 8):
        pairs = waiting + _stage_attempts(some, recorder, staging)
        done += len(some)
        # A failure's restart is the run's next start, which may be in the next batch.
        later = ordered[done : done + 1]
        going_on = [pair for pair in pairs if later and _in_one_run(pair[0], later[0], recorder)]
        waiting = sorted(going_on, key=lambda pair: pair[0].started_at)[-1:]
        names = {attempt.id: attempt.run.name for _, attempt in pairs}
        held = [attempt.id for _, attempt in waiting]
        records = [one for one in failures_of(pairs) if one.incident.attempt_id not in held]
        for record in records:
            record.run = names[record.incident.attempt_id]  # type: ignore[index]
        staging.add_incidents(recorder.fleet, records)
        staging.report(done / len(ordered))


def correct_reported(jobs: list[Job], staging: Staging, *, is_zone_known: bool) -> None:
    """Correct the attempts that trainers reported, once the import can no longer fail."""

    def correct(starts: list[Job]) -> None:
        with transaction.atomic():
            changed = correct_attempts(starts, is_zone_known=is_zone_known).changed
            transaction.set_rollback(staging.preview)
        staging.outcome.attempts.updated += changed

    for batch in batched(starts_by_job(jobs), 2_000):
        known = KnownJobs(starts[0] for starts in batch)
        reported = [starts for starts in batch if any(map(known.reported, starts))]
        staging.afterwards += [partial(correct, starts) for starts in reported]


def _in_one_run(first: Job, second: Job, recorder: Recorder) -> bool:
    return recorder.run_name(first) == recorder.run_name(second)


def _stage_attempts(jobs: list[Job], recorder: Recorder, staging: Staging) -> Pairs:
    twins, new = recorder.sort_out(jobs)
    runs = Run.objects.in_bulk({twin.run_id for _, twin in twins})
    taken = Attempt.objects.select_related("run").in_bulk(map(recorder.attempt_id, jobs))
    known = []
    for job, twin in twins:
        twin.run = runs[twin.run_id]
        if twin.import_batch_id in staging.replaced_batches and not _is_as_read(
            twin, job, recorder
        ):
            new.append(job)
        else:
            known.append((job, twin))
    _check_fleet(jobs, recorder)
    earlier = [(job, taken[key]) for job in jobs if (key := recorder.attempt_id(job)) in taken]
    earlier += [(job, twin) for job, twin in known if twin.import_batch_id]
    for job, attempt in sorted(earlier, key=lambda pair: pair[1].started_at):
        if attempt.import_batch_id not in staging.replaced_batches:
            _check_same_options(job, attempt, recorder)
    staging.keep([twin for _, twin in known])
    staging.outcome.attempts.unchanged += len(known)
    staging.outcome.attempts.created += len(new)
    if not new:
        return known
    inventory, fleet = staging.inventory, recorder.fleet
    with staging.batch() as batch:
        inventory.add_nodes((name for job in new for name in job.nodes), fleet, batch)
        by_name = inventory.add_runs(set(map(recorder.run_name, new)), fleet, batch)
        created = [(job, recorder.attempt(job, by_name[recorder.run_name(job)])) for job in new]
        for _, attempt in created:
            attempt.import_batch_id = batch.pk
            if attempt.id in taken:  # By the reading that this one replaces.
                attempt.id = record_id("sacct", attempt.id, staging.source.pk)
        if not staging.preview:
            insert_attempts(created, inventory.node_ids)
    return known + created


def _is_as_read(attempt: Attempt, job: Job, recorder: Recorder) -> bool:
    read = recorder.attempt(job, attempt.run)
    fields = ("queued_at", "started_at", "ended_at", "reason", "node_count", "gpus")
    is_same = all(getattr(attempt, name) == getattr(read, name) for name in fields)
    return is_same and attempt.run.name == recorder.run_name(job)


def _check_fleet(jobs: list[Job], recorder: Recorder) -> None:
    runs = Run.objects.filter(name__in=set(map(recorder.run_name, jobs)))
    if other := runs.exclude(fleet_id=recorder.fleet.pk or 0).first():
        raise ValidationError(
            {"fleet": f"The run {other.name} is in the fleet {other.fleet.name}."}
        )


def _check_same_options(job: Job, known: Attempt, recorder: Recorder) -> None:
    """Refuse options that contradict those of an earlier import of the same job."""
    if abs(known.started_at - job.started_at).total_seconds() >= _ZONE_STEP:
        raise ValidationError(
            {
                "zone": f"Job {job.id} was imported before, as starting at "
                f"{known.started_at.isoformat()}. Use the same zone as then, "
                "or replace that import."
            }
        )
    if known.run.name != recorder.run_name(job):
        raise ValidationError(
            {
                "runs": f"Job {job.id} was imported before, into the run {known.run.name}. "
                "Use the same columns and the same choice of runs as then, or replace that import."
            }
        )
