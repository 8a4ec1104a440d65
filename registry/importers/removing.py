"""Remove an import's rows: hide them at once, then delete them in short steps."""

import uuid
from collections.abc import Collection, Iterator

from django.db.models import Exists, Model, OuterRef, Q, QuerySet

from kb.fleet import node_state
from kb.importers.base import quote
from kb.incidents.storing import apply_changes
from kb.models.fleet import Fleet, Node
from kb.models.imports import Import, ImportBatch
from kb.models.incident import Incident, IncidentNode, IncidentReport, TimelineEntry
from kb.models.run import Run
from registry import taint
from registry.history import updates
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.models.resume import ResumeState
from registry.models.snapshot import Change, FleetSnapshot, RunSnapshot
from registry.models.taint import Exposure, Taint
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.batches import batched
from trainkeep_site.core.names import SYSTEM_ACTOR

# These are computed from other records, so they are no reason to keep a run or a fleet.
_DERIVED = (Change, FleetSnapshot, RunSnapshot, ResumeState)
# What an import makes, as long as nobody has added to it.
_BARE: dict[str, QuerySet[Model]] = {
    "run": Run.objects.filter(description=""),
    "node": Node.objects.filter(rack="", switch=""),
    "fleet": Fleet.objects.filter(price_per_gpu_hour=None),
}
_MAX_WARNINGS = 30


def attempts_in_use(batches: Collection[int]) -> list[uuid.UUID]:
    """Those that checkpoints were assigned to by their time. It reads much, so hold no lock."""
    saved = Checkpoint.objects.filter(attempt__import_batch__in=batches)
    return list(saved.values_list("attempt", flat=True).distinct())


def hide(batches: Collection[int], in_use: list[uuid.UUID]) -> None:
    """Needs the history lock."""
    _withdraw(in_use)
    ImportBatch.objects.filter(id__in=batches).update(hidden=True)


def purge(source: Import) -> Iterator[None]:
    """Steps for `in_slices` that delete its hidden rows, and what was made only for them."""
    stands = source.state == Import.State.FINISHING
    # The last first: a node is in use by the batch that made it, and by later ones.
    for batch in list(source.batches.filter(hidden=True).order_by("-id")):
        yield from _delete_incidents(batch, source)
        yield from _delete_attempts(batch)
        for kind, rows in _BARE.items():
            for ids in batched(batch.made.pop(kind, []), 250):
                made = rows.filter(pk__in=ids)
                _unused(made).delete()
                if left := list(made.values_list("pk", flat=True)):
                    batch.made.setdefault(kind, []).extend(left)
                yield
        # What a replacement still uses goes when that is undone.
        batch.hidden = False
        batch.save() if stands and batch.made else batch.delete()
    if not stands:
        source.corrections.all().delete()


def _delete_incidents(batch: ImportBatch, source: Import) -> Iterator[None]:
    rows = Incident._base_manager.filter(import_batch=batch)
    by_people = TimelineEntry.objects.filter(incident=OuterRef("pk")).exclude(actor=SYSTEM_ACTOR)
    reports = IncidentReport.objects.filter(incident=OuterRef("pk"))
    holding = IncidentNode._base_manager.filter(incident=OuterRef("pk"), holds=True)
    is_live = Exists(reports) | Exists(holding)
    for touched in list(rows.filter(Exists(by_people) | is_live).annotate(is_live=is_live)):
        _spare(touched, source, is_live=touched.is_live)
        yield
    for incident in list(rows.filter(Exists(Taint.objects.filter(incident=OuterRef("pk"))))):
        incident.status = Incident.Status.DISMISSED
        taint.derive(incident)
        yield
    rows.only("id").delete()
    yield


def _spare(incident: Incident, source: Import, *, is_live: bool) -> None:
    """People's work stays on record. So does a suspicion that they may be relying on."""
    incident.import_batch = None
    incident.save(update_fields=["import_batch"])
    if incident.status not in Incident.STANDING:
        return
    if is_live or incident.cause in TAINTING_CAUSES or incident.merged.exists():
        fate = "It still counts: dismiss it if it is wrong."
        nodes = incident.node_links.values_list("node_id", flat=True)
        node_state.settle_states(nodes, actor=SYSTEM_ACTOR, reason=incident.title)
        taint.derive(incident)
    else:
        fate, changes = "It is dismissed.", {"status": Incident.Status.DISMISSED}
        text = f"Its row was withdrawn, with {source}."
        apply_changes(incident, changes, actor=SYSTEM_ACTOR, kind="note", text=text)
    if len(warnings := source.outcome["warnings"]) < _MAX_WARNINGS:
        about = f"{quote(incident.title)} ({incident.id})"
        warnings.append(f"{about} is kept, as it was worked on after its import. {fate}")
        source.save(update_fields=["outcome"])


def _delete_attempts(batch: ImportBatch) -> Iterator[None]:
    rows = Attempt._base_manager.filter(import_batch=batch)
    if not rows.exists():
        return
    _withdraw(attempts_in_use([batch.pk]))
    exposed = Exposure.objects.filter(attempt__in=rows).values("scope")
    bearing = Q(taint_scope__in=exposed) | Q(taint_scope__faulty_attempt__in=rows)
    affected = list(taint.standing_incidents().filter(bearing))
    guessing = updates.runs_with_guesses() & set(rows.values_list("run", flat=True))
    rows.only("id").delete()
    for run_id in guessing:
        updates.rearrange(run_id)
    taint.derive_all(affected)
    yield


def _withdraw(attempt_ids: list[uuid.UUID]) -> None:
    """Deleting an attempt would delete its checkpoints, so these hand theirs on first."""
    for ids in batched(attempt_ids):
        Attempt._base_manager.filter(id__in=ids).update(import_batch=None)
        for attempt in Attempt.objects.filter(id__in=ids, implicit=False):
            updates.withdraw_import(attempt)


def _unused(rows: QuerySet[Model]) -> QuerySet[Model]:
    """Those that no other record refers to."""
    for relation in rows.model._meta.related_objects:
        model = relation.related_model
        if not relation.many_to_many and model not in _DERIVED:
            using = model._base_manager.filter(**{relation.field.name: OuterRef("pk")})
            rows = rows.filter(~Exists(using))
    return rows
