"""What follows once an import is stored or undone.

Every step works from the database alone, so whoever next holds the import lock can take over.
"""

import uuid
from collections.abc import Iterator
from datetime import timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from kb.importers.correcting import correct
from kb.importers.effects import place_nodes
from kb.models.fleet import Fleet
from kb.models.imports import Import
from kb.models.incident import Incident, IncidentNode
from kb.signals import history_changed
from registry import taint
from registry.history import updates
from registry.importers import removing
from registry.models.attempt import Attempt, AttemptNode
from registry.models.taint import Exposure, Taint, TaintScope
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.batches import batched
from trainkeep_site.core.locks import in_slices

State = Import.State
# How long the record of an upload that stored nothing is kept.
_KEEP_FRUITLESS = timedelta(days=7)
_TAINT_STEP = 200


def finishing_steps(source: Import) -> Iterator[None]:
    """For `in_slices`. Call it before taking the lock, as it first looks through all the rows."""
    own = Incident._base_manager.filter(import_batch__source=source, cause__in=TAINTING_CAUSES)
    # The newest first, as they bear on the jobs that are running.
    rows = own.order_by("-occurred_at").values_list("id", "taint_scope")
    is_undoing = source.state == State.UNDOING
    return _steps(source, [] if is_undoing else [key for key, scope in rows if scope is None])


def _steps(source: Import, underived: list[uuid.UUID]) -> Iterator[None]:
    """New taint is set before any is lifted."""
    undo = source.state == State.UNDOING
    for some in batched(underived, _TAINT_STEP):
        yield
        yield from _derive_some(some)
    yield from correct(source, lambda ids: list(_derive_some(ids)), undo=undo)
    yield from place_nodes(source, undo=undo)
    if not undo:
        yield from _follow_attempts(source)
    yield from removing.purge(source)
    for fleet in Fleet.objects.filter(name__in=source.outcome["fleets"]):
        history_changed.send(Import, fleet=fleet)
    end(source, State.UNDONE if undo else State.DONE)


def end(source: Import, state: str) -> None:
    source.state, source.progress = state, 1
    source.finished_at = source.finished_at or timezone.now()
    if source.pk:
        with transaction.atomic():
            source.upload.all().delete()
            source.save()


def abandoned() -> QuerySet[Import]:
    """The imports that somebody is working on, unless nobody holds the import lock."""
    return Import.objects.filter(state__in=[State.RUNNING, State.FINISHING, State.UNDOING])


def tidy() -> None:
    """Take up what a process left when it died. Needs the import lock."""
    for source in abandoned().order_by("id"):
        if source.state != State.RUNNING:
            in_slices(finishing_steps(source))
            continue
        in_slices(removing.purge(source))
        if source.upload.exists():
            Import.objects.filter(pk=source.pk).update(state=State.QUEUED, progress=0)
        else:
            source.errors = source.errors or {
                "file": ["It was interrupted. Import the file again."]
            }
            end(source, State.FAILED)


def forget_fruitless() -> None:
    states = [State.QUEUED, State.PREVIEWED, State.UNCHANGED, State.FAILED]
    old = Import.objects.filter(state__in=states, created_at__lt=timezone.now() - _KEEP_FRUITLESS)
    old.filter(batches=None).delete()


def _derive_some(ids: list[uuid.UUID]) -> Iterator[None]:
    """Most of an old sheet has no job on record on its nodes, so there is nothing to derive."""
    if not ids:
        return
    trained_on = Exists(AttemptNode.objects.filter(node=OuterRef("node")))
    on_used_nodes = Exists(IncidentNode._base_manager.filter(trained_on, incident=OuterRef("pk")))
    reached = Exists(Exposure.objects.filter(scope=OuterRef("pk")))
    tainting = Exists(Taint.objects.filter(incident=OuterRef("pk")))
    some = Incident.objects.filter(id__in=ids)
    rows = some.filter(~on_used_nodes, ~reached, ~tainting).values_list("id", "run", "attempt_id")
    idle = {key for key, *job in rows if not any(job)}
    standing = taint.standing_incidents().filter(id__in=idle, source=Incident.Source.IMPORT)
    idle = set(standing.values_list("id", flat=True))
    # By its scope, a job that is reported later finds the incident.
    scopes = [TaintScope(incident_id=key) for key in idle]
    TaintScope.objects.bulk_create(scopes, ignore_conflicts=True)
    yield from _derive(some.exclude(id__in=idle).order_by("-occurred_at"))


def _follow_attempts(source: Import) -> Iterator[None]:
    attempts = Attempt.objects.filter(import_batch__source=source)
    if not attempts.exists():
        return
    for run_id in updates.runs_with_guesses():
        if attempts.filter(run=run_id).exists():
            updates.rearrange(run_id)
        yield
    yield from _derive(taint.standing_incidents())


def _derive(incidents: QuerySet[Incident]) -> Iterator[None]:
    for key in list(incidents.values_list("id", flat=True)):
        # Read anew, as someone may have edited it between two steps.
        taint.derive_all(Incident.objects.filter(id=key))
        yield
