"""Stores the order that `registry.rules.timeline` derives, so that queries can sort by it.

The derived columns are an attempt's `started_at` and the end of a lost one, a checkpoint's
`saved_at` and its attempt if it named none, and the rows of implicit chains.
"""

import uuid

from registry.history import facts
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.rules.timeline import Segment, Timeline
from trainkeep_site.core.batches import batched


def arrange(run_id: int) -> list[Attempt]:
    """Derive the run's order again and store it. Returns the attempts that this changed.

    Needs the history lock.
    """
    timeline = facts.timeline_of([run_id])
    run_ids = list(timeline.runs)
    stored = Attempt.objects.filter(run__in=run_ids).defer("environment").in_bulk()
    changed = {
        segment.id
        for segment in timeline.segments.values()
        if _store_segment(segment, stored.get(segment.id))
    }
    changed |= _store_checkpoints(timeline, run_ids)
    for batch in batched(stored.keys() - timeline.segments.keys()):
        Attempt.objects.filter(id__in=batch).delete()
    return list(Attempt.objects.select_related("run").in_bulk(changed).values())


def _store_segment(segment: Segment, row: Attempt | None) -> bool:
    if row is None:
        Attempt.objects.create(
            id=segment.id,
            run_id=segment.run,
            implicit=True,
            started_at=segment.started_at,
            parent_id=segment.parent,
        )
        return True
    ended_at = segment.ended_at and max(segment.ended_at, segment.started_at)
    wanted: dict[str, object] = {
        "started_at": segment.started_at,
        "ended_at": ended_at,
        "parent_id": segment.parent,
    }
    if segment.attempt:
        if segment.attempt.ended_at is None:
            wanted["reason"] = Attempt.Reason.LOST if ended_at else ""
        if segment.started_at != row.started_at:
            wanted["reported_started_at"] = segment.attempt.started_at
    changes = {name: value for name, value in wanted.items() if getattr(row, name) != value}
    return bool(changes and Attempt.objects.filter(id=row.id).update(**changes))


def _store_checkpoints(timeline: Timeline, run_ids: list[int]) -> set[uuid.UUID]:
    """Returns the attempts whose checkpoints changed."""
    moved, attempts = [], set()
    rows = Checkpoint.objects.filter(run__in=run_ids).values_list("id", "attempt", "saved_at")
    for key, attempt, saved_at in rows:
        segment, derived = timeline.segment_of[key], timeline.saved_at[key]
        if (attempt, saved_at) != (segment.id, derived):
            save = timeline.saves[key]
            attempts |= {attempt, segment.id}
            moved.append(
                Checkpoint(
                    id=key,
                    attempt_id=segment.id,
                    attempt_inferred=save.attempt is None,
                    saved_at=derived,
                    reported_saved_at=None if derived == save.saved_at else save.saved_at,
                )
            )
    fields = ["attempt", "attempt_inferred", "saved_at", "reported_saved_at"]
    Checkpoint.objects.bulk_update(moved, fields, batch_size=200)
    return attempts
