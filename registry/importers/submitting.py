"""Imports that are asked for over the web: a small one runs at once, a large one as a job."""

import time
from collections.abc import Iterator

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from kb.importers.effects import withdraw_from_fleets
from kb.models.imports import Import
from registry.importers import removing
from registry.importers.finishing import abandoned, end, finishing_steps, forget_fruitless, tidy
from registry.importers.running import Progress, run
from registry.importers.uploads import keep_upload, read_upload
from trainkeep_site.core import jobs
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import in_slices, lock_imports
from trainkeep_site.core.masking.notice import note_masked

State = Import.State
JOB = "import"
# About a second of work, or less.
SMALL_FILE_BYTES = 128 * 2**10
SMALL_UNDO_BATCHES = 12
_POLL_SECONDS = 0.25
_OTHER_KEY = (
    "The worker cannot decrypt the upload. Give the web servers and the workers the same "
    "TRAINKEEP_SECRET_KEY, and upload the file again."
)


def list_imports() -> QuerySet[Import]:
    return Import.objects.filter(preview=False).defer("effects").order_by("-id")


def submit(source: Import, data: bytes, *, wait: bool, as_job: bool = False) -> Import:
    """Start what `new_import` describes. Without `wait` the record may come back unfinished."""
    if not as_job and (len(data) <= SMALL_FILE_BYTES or not _has_worker()):
        if source.preview:
            run(source, data)
            return source
        with lock_imports(wait=wait or not _has_worker()) as held:
            if held:
                run(source, data)
                return source
    source.save()
    keep_upload(source, data)
    jobs.enqueue(JOB, key=str(source.pk))
    while wait and source.is_unfinished:
        if _has_worker() or not work_on(source.pk):
            time.sleep(_POLL_SECONDS)
        source.refresh_from_db()
    if source.errors == {"file": [_OTHER_KEY]}:
        # The request has waited, and still has the file.
        source.errors, source.finished_at = {}, None
        with lock_imports(wait=True):
            run(source, data)
    for field in (source.outcome or {}).get("masked", ()):
        note_masked(field)
    return source


def work_on(key: int | None, progress: Progress | None = None) -> bool:
    """A job's work: this upload, and whatever was abandoned. False if another import is running."""
    if key is None:
        forget_fruitless()
        if not abandoned().exists():
            return True
    with lock_imports(wait=False) as held:
        if held:
            tidy()
            if source := Import.objects.filter(pk=key or 0, state=State.QUEUED).first():
                if (data := read_upload(source)) is None:
                    source.errors = {"file": [_OTHER_KEY]}
                    end(source, State.FAILED)
                else:
                    run(source, data, progress)
        return held


@transaction.atomic
def give_up(key: int, reason: str) -> None:
    """Without its file, `tidy` ends an import that was running, and does not queue it again."""
    unstored = Import.objects.filter(pk=key, state__in=[State.QUEUED, State.RUNNING])
    if source := unstored.first():
        source.errors = {"file": [f"The worker could not import it: {reason}"]}
        source.upload.all().delete()
        source.save(update_fields=["errors"])
        if source.state == State.QUEUED:
            end(source, State.FAILED)


def undo_import(source: Import, *, actor: str, wait: bool = True) -> Import:
    """Withdraw all that it added, at once, and take back its corrections.

    Without `wait`, a worker deletes the hidden rows of a large import.
    """
    with lock_imports(wait=wait) as held:
        if not held:
            raise Conflict("An import is running. Undo this one when that has finished.")
        tidy()
        source.refresh_from_db()
        if source.state == State.UNDONE:
            return source
        _check_undoable(source)
        batches = list(source.batches.values_list("id", flat=True))
        in_use = removing.attempts_in_use(batches)

        def steps() -> Iterator[None]:
            removing.hide(batches, in_use)
            withdraw_from_fleets(source)
            source.state, source.undone_at, source.undone_by = State.UNDOING, timezone.now(), actor
            source.outcome["warnings"] = []
            source.save()
            if wait or len(batches) <= SMALL_UNDO_BATCHES or not _has_worker():
                yield from finishing_steps(source)
            else:
                jobs.enqueue(JOB, key=str(source.pk))

        in_slices(steps())
    return source


def _check_undoable(source: Import) -> None:
    if source.state != State.DONE:
        raise Conflict(f"Import {source.pk} is {source.state}, so there is nothing to undo.")
    # Two can rely on each other after a replacement. The later one then goes first.
    mutual = source.builds_on.filter(pk__lt=source.pk)
    relying = source.built_on_by.filter(state=State.DONE).exclude(pk__in=mutual.values("pk"))
    if others := list(relying.order_by("-id")[:10]):
        raise Conflict(
            f"Rows of import {source.pk} are also in {', '.join(map(str, others))}, which would "
            "then cover time whose faults are missing. Undo that first, or replace this import."
        )


def _has_worker() -> bool:
    return any("default" in worker.queues for worker in jobs.live_workers())
