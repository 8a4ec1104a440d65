"""Deleting a run's records and, if an admin asks for that too, its files."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from kb import incidents
from kb.models.incident import Incident
from kb.models.run import Run
from registry import taint
from registry.checkpoints import removals
from registry.checkpoints.status import set_copy_status
from registry.history.descendants import started_from
from registry.models.alias import Alias
from registry.models.checkpoint import GONE, Checkpoint, Copy, Status
from registry.models.policy import RunEvent, RunPolicy
from registry.models.taint import Taint
from registry.policies import standing_override
from registry.reliability import changes
from registry.retention.deletion import Removal, changed_files, record_removal
from registry.retention.usage import usage_of
from registry.runs.archiving import archive
from registry.verification.criteria import had_mismatch
from registry.verification.queue import readable_copies
from trainkeep.storage import StorageError
from trainkeep_site.core import installation, jobs
from trainkeep_site.core.batches import batched
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.models.job import Job
from trainkeep_site.core.text import counted

JOB = "delete_run"
_STILL_RUNNING = timedelta(minutes=10)
_NAMED = 10


@dataclass(frozen=True)
class Preview:
    attempts: int
    checkpoints: int
    pinned: int
    drills: int
    aliases: list[str]
    # These stay in the knowledge base, without their run.
    incidents: int
    bytes: int
    # The copies whose files would go if that is asked for, and those whose files stay even then.
    removable_copies: int
    other_copies: int
    # Why it cannot be deleted. Empty if it can.
    refusals: list[str]


def preview(run: Run) -> Preview:
    removable = _removable(run).count()
    present = Copy.objects.filter(checkpoint__run=run).exclude(status__in=GONE).count()
    chosen = run.aliases.exclude(name__in=Alias.BUILT_IN).order_by("name")
    return Preview(
        attempts=run.attempts.filter(implicit=False).count(),
        checkpoints=run.checkpoints.count(),
        pinned=run.checkpoints.filter(pinned=True).count(),
        drills=run.drills.count(),
        aliases=list(chosen.values_list("name", flat=True)),
        incidents=run.incidents.count(),
        bytes=usage_of(run, ()).bytes,
        removable_copies=removable,
        other_copies=present - removable,
        refusals=_refusals(run),
    )


@transaction.atomic
def delete_run(run: Run, *, files: bool = False, actor: str) -> bool:
    """Returns whether the run is gone. With `files`, it stays until workers have removed them."""
    lock_history()
    run.refresh_from_db()
    if not files or not (_removable(run).exists() or _has_removals(run)):
        _drop_records(run, actor)
        return True
    _require_deletable(run, actor)
    archive(run, actor=actor)
    text = "Asked to delete the run and its files."
    RunEvent.objects.create(run=run, actor=actor, kind="deleting", text=text)
    _queue(run, actor, timezone.now().isoformat())
    return False


def continue_deletion(run_id: int, *, actor: str, since: str) -> bool:
    """Have the files removed if none has changed, or drop the records once the files are gone.

    Returns False while workers are removing files. Call it outside any transaction.
    """
    run = Run.objects.filter(pk=run_id).first()
    if run is None:
        return True
    try:
        changed = dict(_changed_copies(run))
    except StorageError as error:
        _record_refusal(run_id, actor, f"Its files could not be listed: {error}")
        return True
    return _take_step(run_id, changed, actor, since)


def call_off_run_deletions(*, actor: str) -> None:
    """For a restored or copied database. The runs stay in the archive."""
    waiting = Job.objects.filter(kind=JOB, state__in=jobs.UNFINISHED)
    for key in set(waiting.values_list("key", flat=True)):
        jobs.cancel(JOB, key)
        _record_refusal(int(key), actor, installation.INACTIVE)


def is_being_deleted(run: Run) -> bool:
    return Job.objects.filter(kind=JOB, key=str(run.pk), state__in=jobs.UNFINISHED).exists()


def _changed_copies(run: Run) -> Iterator[tuple[uuid.UUID, list[str]]]:
    # One at a time, since each can list 100,000 files.
    for key in list(_removable(run).values_list("id", flat=True)):
        for copy in Copy.objects.filter(id=key):
            if paths := changed_files(copy):
                yield key, paths


def _queue(run: Run, actor: str, since: str) -> None:
    # After the jobs that remove its files.
    jobs.enqueue(JOB, key=str(run.pk), payload={"actor": actor, "since": since}, priority=-1)


@transaction.atomic
def _take_step(run_id: int, changed: dict[uuid.UUID, list[str]], actor: str, since: str) -> bool:
    lock_history()
    run = Run.objects.filter(pk=run_id).first()
    if run is None:
        return True
    if _has_removals(run):
        return False
    copies = list(_removable(run).select_related("checkpoint").defer("versions", "findings"))
    for copy in copies:
        if copy.id in changed:
            record_removal(copy, Removal(changed=changed[copy.id]))
    try:
        if kept := run.events.filter(kind="kept", at__gte=since).first():
            raise Conflict(kept.text)
        if run.archived_at is None:
            raise Conflict("It was taken out of the archive meanwhile.")
        if copies:
            _require_deletable(run, actor)
            for copy in copies:
                set_copy_status(copy, Status.DELETED, "Its run is being deleted, with its files.")
                removals.queue(copy)
            _queue(run, actor, since)
        else:
            _drop_records(run, actor)
    except Conflict as error:
        _record_refusal(run_id, actor, str(error))
    return True


@transaction.atomic
def _require_deletable(run: Run, actor: str) -> None:
    """No file may go unless the records can, so this drops them and rolls that back."""
    installation.require_active()
    _drop_records(run, actor)
    transaction.set_rollback(True)


def _record_refusal(run_id: int, actor: str, reason: str) -> None:
    text = f"The run was not deleted. {reason}"
    for run in Run.objects.filter(pk=run_id):
        RunEvent.objects.create(run=run, actor=actor, kind="not_deleted", text=text)


def _removable(run: Run) -> QuerySet[Copy]:
    # Without versions, nothing says that the files there are the ones that were registered.
    known = readable_copies().filter(checkpoint__run=run).exclude(versions={})
    # Nor are files that were found to differ from their digests: they may be somebody's new work.
    corrupt = known.filter(status=Status.CORRUPT).values_list("id", "findings")
    changed = [key for key, findings in corrupt if had_mismatch(findings)]
    return known.exclude(status=Status.MISSING).exclude(id__in=changed)


def _has_removals(run: Run) -> bool:
    """Whether workers have yet to remove some of its files."""
    return any(
        Copy.objects.filter(id__in=batch, checkpoint__run=run).exists()
        for batch in batched(removals.waiting_ids())
    )


def _refusals(run: Run) -> list[str]:
    refusals = []
    if dependents := sorted(_dependents(run)):
        more = f" and {len(dependents) - _NAMED:,} more" if len(dependents) > _NAMED else ""
        names = ", ".join(dependents[:_NAMED]) + more
        refusals.append(f"Other runs descend from it: {names}. Delete those first, or archive it.")
    elsewhere = Taint.objects.filter(incident__run=run).exclude(checkpoint__run=run)
    if title := elsewhere.values_list("incident__title", flat=True).first():
        refusals.append(f"Its incident “{title}” taints other runs too. Archive it instead.")
    heard = run.attempts.filter(ended_at=None, last_seen_at__gte=timezone.now() - _STILL_RUNNING)
    if run.archived_at is None and heard.exists():
        refusals.append("It is still running. Stop the job, or archive the run first.")
    return refusals


def _dependents(run: Run) -> set[str]:
    names = set(started_from([run.pk]).exclude(run=run).values_list("run__name", flat=True))
    own = Checkpoint.objects.filter(run=run)
    differential = Checkpoint.objects.filter(Exists(own.filter(id=OuterRef("base"))))
    others = differential.filter(base__isnull=False).exclude(run=run)
    names.update(others.values_list("run__name", flat=True))
    # A copy of a tainted checkpoint is known to be tainted only through the original.
    tainted = own.filter(tainted=True).exclude(contents="").values("contents")
    copies = Checkpoint.objects.filter(contents__in=tainted, tainted=True).exclude(run=run)
    names.update(copies.values_list("run__name", flat=True))
    overriding = RunPolicy.objects.filter(override__run=run).exclude(run=run).select_related("run")
    return names | {each.run.name for each in overriding if standing_override(each.run, each)}


@transaction.atomic
def _drop_records(run: Run, actor: str) -> None:
    if refusals := _refusals(run):
        raise Conflict(" ".join(refusals))
    affected = taint.incidents_tainting(Q(run=run)) | set(
        taint.standing_incidents().filter(run=run)
    )
    elsewhere = Taint.objects.filter(incident__in=affected).exclude(checkpoint__run=run)
    before = set(elsewhere.values_list("incident", "checkpoint"))

    archive(Run.objects.get(pk=run.pk), actor=actor)  # That stops its drills.
    _detach_incidents(run, actor)
    Run.objects.filter(pk=run.pk).delete()
    taint.derive_all(Incident.objects.filter(id__in=[each.id for each in affected]))
    if changed := before ^ set(elsewhere.values_list("incident", "checkpoint")):
        raise Conflict(
            f"Deleting it would change the taint of {counted(len(changed), 'checkpoint')} in "
            "other runs. Archive it instead."
        )
    changes.note_bulk_change(run.fleet_id)


def _detach_incidents(run: Run, actor: str) -> None:
    """What was learned from a fault, and what it says about a node, outlasts the run."""
    for incident in run.incidents.all():
        incidents.add_note(incident, f"Its run, {run.name}, was deleted.", actor=actor)
    # Without its run, it would fall on whichever other attempt ran on its nodes.
    run.incidents.filter(cause="numerics").update(taints_nothing=True)
    run.incidents.update(run=None, attempt_id=None)
