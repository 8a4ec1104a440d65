"""What was built on a checkpoint, across runs: the lineage, walked downwards."""

import uuid
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from django.db.models import Count, Exists, OuterRef, Q, QuerySet

from kb.models.run import Run
from registry.history.lineage import Segment
from registry.models.alias import Alias
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from trainkeep_site.core.batches import batched

_MAX_TWINS = 50


@dataclass
class Branch:
    """The part of another run that descends from the checkpoint."""

    run: Run
    # How it began: `resumed` or `weights` from `parent`, or `copy` if `parent` has the same bytes.
    link: str
    parent: Checkpoint
    checkpoints: int = 0
    tainted: int = 0


@dataclass
class Descendants:
    # Nearest first.
    runs: list[Branch] = field(default_factory=list)
    # Those that name the checkpoint or one of its descendants, in any run.
    aliases: list[Alias] = field(default_factory=list)


class _Reach:
    """The attempts that descend from a checkpoint: whole, or from one of their checkpoints on."""

    def __init__(self, origins: list[Checkpoint]) -> None:
        self.whole: dict[uuid.UUID, Attempt] = {}
        self.partly: dict[uuid.UUID, Checkpoint] = {}
        for origin in origins:
            if not self.holds(origin):
                self.partly[origin.attempt_id] = origin

    def holds(self, checkpoint: Checkpoint) -> bool:
        if checkpoint.attempt_id in self.whole:
            return True
        first = self.partly.get(checkpoint.attempt_id)
        return first is not None and Segment(first.attempt, checkpoint).holds(first)

    def grow(self, runs: set[int]) -> None:
        """Add every attempt that started from something within reach."""
        children: dict[uuid.UUID, list[Attempt]] = defaultdict(list)
        loaded: set[int] = set()
        level = list(self.partly)
        while level:
            if fresh := runs - loaded:
                loaded |= fresh
                for child in started_from(fresh):
                    children[child.parent.attempt_id].append(child)  # type: ignore[union-attr]
            found = [
                child
                for key in level
                for child in children[key]
                if child.id not in self.whole and child.parent and self.holds(child.parent)
            ]
            self.whole |= {child.id: child for child in found}
            runs = runs | {child.run_id for child in found}
            level = [child.id for child in found]


def started_from(runs: Collection[int]) -> QuerySet[Attempt]:
    """The attempts whose parent lies in one of these runs, oldest first."""
    # A subquery, since a join through the run would walk every checkpoint that it ever saved.
    inside = Checkpoint.objects.filter(id=OuterRef("parent"), run__in=runs)
    rows = Attempt.objects.filter(Exists(inside), parent__isnull=False)
    rows = rows.select_related("run", "parent__run").order_by("started_at")
    return rows.defer("environment", "parent__findings", "parent__metadata")


def descendants_of(checkpoint: Checkpoint) -> Descendants:
    """It includes what was built on a later checkpoint of the lineage, or on a copy of this one."""
    twins = _twins(checkpoint)
    reach = _Reach([checkpoint, *twins])
    reach.grow({each.run_id for each in (checkpoint, *twins)})

    branches = {each.run_id: Branch(each.run, "copy", each) for each in reversed(twins)}
    for attempt in reach.whole.values():
        link = "weights" if attempt.weights_only else "resumed"
        if attempt.parent:
            branches.setdefault(attempt.run_id, Branch(attempt.run, link, attempt.parent))
    branches.pop(checkpoint.run_id, None)
    _count(branches, reach)

    named = Alias.objects.filter(run__in=[checkpoint.run_id, *branches]).order_by("run", "name")
    aliases = named.select_related("run", "checkpoint")
    return Descendants(
        list(branches.values()),
        [alias for alias in aliases if alias.checkpoint and reach.holds(alias.checkpoint)],
    )


def _twins(checkpoint: Checkpoint) -> list[Checkpoint]:
    if not checkpoint.contents:
        return []
    same = Checkpoint.objects.filter(contents=checkpoint.contents).exclude(id=checkpoint.id)
    return list(same.select_related("run", "attempt").order_by("saved_at")[:_MAX_TWINS])


def _count(branches: dict[int, Branch], reach: _Reach) -> None:
    whole = [key for key, attempt in reach.whole.items() if attempt.run_id in branches]
    groups = [Q(attempt__in=batch) for batch in batched(whole)]
    for key, first in reach.partly.items():
        if first.run_id in branches and key not in reach.whole:
            order = Segment(first.attempt).order[0]
            groups.append(Q(attempt=key, **{f"{order}__gte": getattr(first, order)}))
    for group in groups:
        rows = Checkpoint.objects.filter(group).values_list("run")
        for run, total, tainted in rows.annotate(
            Count("id"), bad=Count("id", filter=Q(tainted=True))
        ):
            branches[run].checkpoints += total
            branches[run].tainted += tainted
