"""Brings lineage and taint up to date after a new fact about an attempt or a checkpoint.

A fact that arrives in order changes nothing earlier, and costs a few queries. After any other fact,
the run's order is derived again, and so is the taint of the incidents that the fact affects.
"""

from dataclasses import dataclass, field
from datetime import datetime

from django.db import transaction
from django.db.models import Max, Q

from kb.fleet import node_state
from kb.models.fleet import Node
from kb.models.incident import Incident, TimelineEntry
from kb.models.run import Run
from registry import follow_ups, taint
from registry.attempts import failures
from registry.history import facts
from registry.history.arrangement import arrange
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.models.taint import Exposure, PendingDerivation
from registry.reliability import changes
from registry.rules.facts import CLOCK_TOLERANCE, SILENCE_LIMIT
from registry.runs.waking import note_training
from registry.telemetry import heartbeats, slowdown_incidents
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR

_BY_PEOPLE = (TimelineEntry.Kind.COMMENT, TimelineEntry.Kind.EDIT)


@dataclass
class Consequences:
    """What else storing a checkpoint will change. Any such change needs the exclusive lock."""

    rearrange: bool = False
    # Incidents whose taint has to be derived again.
    incidents: set[Incident] = field(default_factory=set)
    # Incidents that taint the new checkpoint and nothing else that is new.
    exposures: list[Exposure] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.rearrange or self.incidents or self.exposures)


def attempt_recorded(attempt: Attempt, *, created: bool) -> None:
    """Update lineage and taint for a new or changed attempt. Needs the history lock."""
    if created:
        note_training(attempt.run, attempt.started_at)
    if created and _is_newest(attempt):
        changed = _close_as_lost(attempt)
    elif created or _may_reorder(attempt):
        changed = arrange(attempt.run_id)
        attempt.refresh_from_db()
    else:
        changed = []
    _follow(attempt, changed)
    _after_attempt(attempt, created=created)


def attempt_for(run: Run, saved_at: datetime) -> Attempt | None:
    """The attempt that a checkpoint with no attempt joins, if that is plain: the run's last one."""
    last = run.attempts.order_by("-started_at").defer("environment").first()
    if last is None or saved_at < last.started_at or last.ended_at:
        return None
    if last.implicit or saved_at <= (last.last_seen_at or last.started_at) + SILENCE_LIMIT:
        return last
    recent = last.checkpoints.filter(saved_at__gte=saved_at - SILENCE_LIMIT)
    return last if recent.exists() else None


def consequences_of(checkpoint: Checkpoint) -> Consequences:
    """Look at a checkpoint that is about to be stored. Needs at least the shared history lock."""
    attempt = checkpoint.attempt
    same_bytes = _same_bytes(checkpoint)
    consequences = Consequences(rearrange=_is_out_of_order(checkpoint))
    if same_bytes:
        consequences.rearrange |= _copies_a_step(checkpoint)
        consequences.incidents |= taint.incidents_tainting(same_bytes)
    if checkpoint.base_id:
        consequences.incidents |= taint.incidents_tainting(Q(id=checkpoint.base_id))
    exposures = list(attempt.exposures.prefetch_related("scope__incident"))
    if exposures or attempt.implicit:
        not_earlier = Q(step__gte=checkpoint.step) | Q(saved_at__gte=checkpoint.saved_at)
        if attempt.implicit:
            last = attempt.checkpoints.order_by(*Checkpoint.NEWEST_FIRST).values("id")[:1]
            not_earlier &= Q(id__in=last)
        if attempt.checkpoints.filter(not_earlier).exists():
            consequences.incidents |= taint.incidents_bearing_on(attempt)
    for exposure in exposures:
        is_plain = exposure.taints_from and exposure.taints_from <= checkpoint.saved_at
        if is_plain and not same_bytes and not consequences.rearrange:
            consequences.exposures.append(exposure)
        else:
            consequences.incidents.add(exposure.scope.incident)
    return consequences


def checkpoint_recorded(checkpoint: Checkpoint, consequences: Consequences) -> None:
    """Update lineage and taint for a checkpoint that was just stored."""
    note_training(checkpoint.run, checkpoint.saved_at)
    incidents = consequences.incidents
    if consequences.rearrange:
        changed = arrange(checkpoint.run_id)
        checkpoint.refresh_from_db(fields=["attempt", "saved_at", "reported_saved_at"])
        _follow(checkpoint.attempt, changed, incidents)
    else:
        taint.derive_all(incidents)
    for exposure in consequences.exposures:
        if exposure.scope.incident not in incidents:
            taint.extend(exposure, checkpoint)
    if consequences:
        checkpoint.refresh_from_db(fields=["tainted"])


def contents_known(checkpoint: Checkpoint) -> None:
    """Follow a change of `contents`, which may show the checkpoint to be a copy of another.

    Call it with the exclusive history lock if another checkpoint has the same contents.
    """
    if same_bytes := _same_bytes(checkpoint):
        lock_history()
        incidents = taint.incidents_tainting(same_bytes)
        changed = arrange(checkpoint.run_id) if _copies_a_step(checkpoint) else []
        checkpoint.refresh_from_db(fields=["attempt", "saved_at", "reported_saved_at"])
        _follow(checkpoint.attempt, changed, incidents)
        checkpoint.refresh_from_db(fields=["tainted"])


def attempts_imported(attempts: list[Attempt]) -> None:
    """Update lineage and taint for ended attempts that were stored in bulk.

    Needs the history lock.
    """
    for run_id in {attempt.run_id for attempt in attempts} & runs_with_guesses():
        rearrange(run_id)
    taint.derive_all(taint.standing_incidents())


def runs_with_guesses() -> set[int]:
    """Only checkpoints with no attempt, and attempts with no end, depend on their neighbours."""
    inferred = Checkpoint.objects.filter(attempt_inferred=True).values_list("run", flat=True)
    unended = Attempt.objects.filter(reason__in=["", Attempt.Reason.LOST])
    return {*inferred.distinct(), *unended.values_list("run", flat=True)}


def rearrange(run_id: int) -> None:
    """Derive a run's order again, after a change in bulk. Needs the history lock."""
    _announce(arrange(run_id))


def withdraw_import(attempt: Attempt) -> None:
    """Remove an imported attempt, since its job's own report has arrived. Needs the history lock.

    Its incident goes too, unless someone or something has added to it.
    """
    run, affected = attempt.run, taint.incidents_bearing_on(attempt)
    imported = run.incidents.filter(attempt_id=attempt.id, source=Incident.Source.IMPORT)
    affected -= set(bare := imported.filter(reports=None).exclude(timeline__kind__in=_BY_PEOPLE))
    Incident.objects.filter(id__in=[incident.id for incident in bare]).delete()
    # As an implicit chain, it hands on any checkpoints that were assigned to it by their time.
    row = Attempt.objects.filter(id=attempt.id)
    row.update(implicit=True, reason="", job_id=None, array_task=None, environment={})
    row.filter(checkpoints=None).delete()
    _announce(arrange(run.pk))
    taint.derive_all(affected)
    changes.note_bulk_change(run.fleet_id)
    if not (run.attempts.exists() or run.incidents.exists() or run.events.exists()):
        run.delete()


def finish_upgrade() -> None:
    """Derive all lineage and taint anew, if a migration has asked for that."""
    if not PendingDerivation.objects.exists():
        return
    with transaction.atomic():
        lock_history()
        for run in Run.objects.filter(attempts__isnull=False).distinct().select_related("fleet"):
            if changed := arrange(run.pk):
                _announce(changed)
                changes.note_bulk_change(run.fleet_id)
            follow_ups.refresh_resume_soon(run.pk)
        taint.derive_all(taint.standing_incidents())
        held = Node.objects.filter(state=Node.State.QUARANTINED).values_list("id", flat=True)
        node_state.settle_states(
            held, actor=SYSTEM_ACTOR, reason="No incident keeps the node out of service any longer."
        )
        PendingDerivation.objects.all().delete()


def _follow(
    attempt: Attempt, changed: list[Attempt], incidents: set[Incident] | None = None
) -> None:
    incidents = set(incidents or ())
    for each in {attempt, *changed}:
        incidents |= taint.incidents_bearing_on(each)
    taint.derive_all(incidents)
    _announce([each for each in changed if each != attempt])
    if any(each.implicit or each == attempt for each in changed):
        follow_ups.refresh_resume_soon(attempt.run_id)


def _announce(changed: list[Attempt]) -> None:
    for attempt in changed:
        if not attempt.implicit:
            _after_attempt(attempt, created=False)


def _after_attempt(attempt: Attempt, *, created: bool) -> None:
    """An attempt's start and end open and close incidents, and count in the metrics."""
    failures.follow_attempt(attempt, created=created)
    heartbeats.follow_attempt(attempt)
    slowdown_incidents.follow_attempt(attempt)
    if attempt.parent_id or attempt.reason == Attempt.Reason.COMPLETED:
        follow_ups.refresh_resume_soon(attempt.run_id)
    changes.note_run(attempt.run)


def _is_newest(attempt: Attempt) -> bool:
    """Whether it started after everything that is known of its run."""
    run, start = attempt.run, attempt.started_at
    return not (
        run.attempts.filter(started_at__gte=start).exclude(id=attempt.id).exists()
        or run.checkpoints.filter(saved_at__gte=start).exists()
        or (attempt.ended_at and attempt.reported_started_at != start)
    )


def _close_as_lost(attempt: Attempt) -> list[Attempt]:
    """Close the previous attempt as lost, if it has no end.

    A killed trainer reports no end, so the next start is used as its end.
    """
    earlier = attempt.run.attempts.filter(implicit=False).exclude(id=attempt.id)
    previous = earlier.order_by("-started_at").first()
    if previous is None or previous.ended_at:
        return []
    previous.ended_at, previous.reason = attempt.started_at, Attempt.Reason.LOST
    previous.save(update_fields=["ended_at", "reason"])
    return [previous]


def _may_reorder(attempt: Attempt) -> bool:
    """Whether the parent or the end of a changed attempt can move anything else in its run."""
    parent, start = attempt.parent, attempt.started_at
    was_corrected = start != (attempt.reported_started_at or attempt.received_at or start)
    movable = Q(attempt_inferred=True) | Q(reported_saved_at__isnull=False)
    return (
        was_corrected
        or bool(parent and max(parent.saved_at, parent.attempt.started_at) >= start)
        or attempt.run.checkpoints.filter(movable, saved_at__gte=start).exists()
    )


def _is_out_of_order(checkpoint: Checkpoint) -> bool:
    attempt, saved_at = checkpoint.attempt, checkpoint.saved_at
    if attempt.ended_at and saved_at > attempt.ended_at + CLOCK_TOLERANCE:
        return True
    if checkpoint.attempt_inferred:
        # Its attempt is the run's last. A checkpoint with a wrong clock may now be dated better.
        misdated = Q(reported_saved_at__isnull=False, saved_at__gt=saved_at)
        return attempt.implicit and (
            saved_at <= attempt.started_at or attempt.checkpoints.filter(misdated).exists()
        )
    if saved_at + CLOCK_TOLERANCE < checkpoint.registered_at and _is_behind(checkpoint):
        return True
    if saved_at < attempt.started_at:
        return not attempt.checkpoints.filter(saved_at__lte=saved_at).exists()
    latest = Attempt.objects.filter(run=attempt.run_id).aggregate(at=Max("started_at"))["at"]
    return bool(latest > attempt.started_at)


def _is_behind(checkpoint: Checkpoint) -> bool:
    """Whether it is stamped well before a checkpoint that it was trained from."""
    attempt = checkpoint.attempt
    later = Checkpoint.objects.filter(
        step__lt=checkpoint.step, saved_at__gt=checkpoint.saved_at + CLOCK_TOLERANCE
    )
    return later.filter(Q(attempt=attempt) | Q(id=attempt.parent_id)).exists()


def _same_bytes(checkpoint: Checkpoint) -> Q | None:
    """A filter for the checkpoints that have its contents, if it is not the only one."""
    same = Q(contents=checkpoint.contents)
    others = Checkpoint.objects.filter(same).exclude(id=checkpoint.id)
    return same if checkpoint.contents and others.exists() else None


def _copies_a_step(checkpoint: Checkpoint) -> bool:
    """Whether it is a copy of a known checkpoint, or a known one is a copy of it."""
    others = Checkpoint.objects.filter(contents=checkpoint.contents, step=checkpoint.step)
    others = others.exclude(id=checkpoint.id)
    was_found = checkpoint.attempt_inferred or checkpoint.saved_at < checkpoint.attempt.started_at
    return (others if was_found else others.filter(facts.FOUND)).exists()
