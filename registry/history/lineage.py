"""Walking from a run's newest checkpoint up through the ones that it descends from.

The order is the one that `registry.history.arrangement` stores, so a walk reads only what it needs.
"""

import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from django.db.models import Exists, OuterRef, Q, QuerySet

from kb.models.run import Run
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Segment:
    """The part of one attempt that lies on a lineage: all of it, or up to `last`."""

    attempt: Attempt
    last: Checkpoint | None = None

    @property
    def order(self) -> tuple[str, str, str]:
        """Return the sort order.

        An attempt only goes forward, so it is ordered by step before time. An implicit chain can
        roll back.
        """
        if self.attempt.implicit:
            return "saved_at", "step", "registered_at"
        return "step", "saved_at", "registered_at"

    def checkpoints(self) -> QuerySet[Checkpoint]:
        """Newest first."""
        rows = Checkpoint.objects.filter(attempt=self.attempt)
        rows = rows.order_by(*(f"-{name}" for name in self.order))
        if self.last is None:
            return rows
        (first, a), (second, b), (third, c) = zip(self.order, self.rank(self.last), strict=True)
        later = Q(**{f"{second}__gt": b}) | Q(**{second: b, f"{third}__gt": c})
        return rows.filter(**{f"{first}__lte": a}).exclude(later, **{first: a})

    def holds(self, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint of this attempt is among them."""
        return self.last is None or self.rank(checkpoint) <= self.rank(self.last)

    def rank(self, checkpoint: Checkpoint) -> tuple[Any, ...]:
        """Sorts this attempt's checkpoints, oldest first."""
        return tuple(getattr(checkpoint, name) for name in self.order)


def head_attempt(run: Run) -> Attempt | None:
    """The newest attempt, ignoring those that name no parent and have saved nothing."""
    saved = Exists(Checkpoint.objects.filter(attempt=OuterRef("pk")))
    counted = run.attempts.filter(Q(parent__isnull=False) | saved)
    return counted.order_by("-started_at", "-id").first()


def of_run(run: Run) -> Iterator[Segment]:
    """A run's lineage, across runs, as far up as training can be resumed."""
    head = head_attempt(run)
    return upward(Segment(head)) if head else iter(())


def left_behind(checkpoints: Collection[Checkpoint]) -> set[uuid.UUID]:
    """The ids of those that are not on their run's lineage, as after a rollback."""
    later = Attempt.objects.filter(run=OuterRef("run"), started_at__gte=OuterRef("started_at"))
    earlier = Attempt.objects.filter(
        Exists(later.exclude(id=OuterRef("id"))), id__in={each.attempt_id for each in checkpoints}
    )
    # All that a run's newest attempt saved is on the lineage, so most runs need no walk.
    runs = Run.objects.filter(id__in=earlier.values("run"))
    paths = {run.pk: {segment.attempt.id: segment for segment in of_run(run)} for run in runs}
    return {
        each.id
        for each in checkpoints
        if (path := paths.get(each.run_id)) is not None
        and not (each.attempt_id in path and path[each.attempt_id].holds(each))
    }


def ancestry(checkpoint: Checkpoint, *, through_weights: bool = False) -> Iterator[Segment]:
    """A checkpoint and those before it."""
    return upward(Segment(checkpoint.attempt, checkpoint), through_weights=through_weights)


def upward(segment: Segment, *, through_weights: bool = False) -> Iterator[Segment]:
    parents: dict[uuid.UUID, Checkpoint] = {}
    seen: set[uuid.UUID] = set()
    while segment.attempt.id not in seen:
        yield segment
        attempt = segment.attempt
        parent_id = attempt.parent_id
        if parent_id is None or (attempt.weights_only and not through_weights):
            return
        if parent_id not in parents:
            # Most walks end at the first parent. A longer one fetches the run's all at once.
            wanted = Q(children__run=attempt.run_id) if seen else Q(id=parent_id)
            rows = Checkpoint.objects.filter(wanted).select_related("attempt")
            parents = {row.id: row for row in rows.defer("findings", "metadata")}
        if parent_id not in parents:
            # The attempt was given another parent a moment ago.
            parents[parent_id] = Checkpoint.objects.get(id=parent_id)
        seen.add(attempt.id)
        segment = Segment(parents[parent_id].attempt, parents[parent_id])
