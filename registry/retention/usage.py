"""The bytes that runs hold in each tier, and what retention would free."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from django.db.models import Count, Exists, OuterRef, QuerySet, Sum
from django.utils import timezone

from kb.models.run import Run
from registry.models.checkpoint import GONE, STORED, Checkpoint, Copy, Tier
from registry.models.storage import PlanSummary
from registry.policies import policy_of
from registry.replication.choosing import kept_copies
from trainkeep_site.core.batches import batched


@dataclass
class Usage:
    run: Run
    bytes_by_tier: dict[str, int] = field(default_factory=lambda: dict.fromkeys(Tier.values, 0))
    copies: int = 0
    # Copies that were registered without their files and are not yet read, so of unknown size.
    unmeasured: int = 0
    freeable_bytes: int = 0
    planned_at: datetime | None = None

    @property
    def bytes(self) -> int:
        return sum(self.bytes_by_tier.values())


def held_copies() -> QuerySet[Copy]:
    """The copies whose files are there. Files that were registered twice count once."""
    again = Copy.objects.filter(
        place=OuterRef("place"),
        created_at__gt=OuterRef("created_at"),
        checkpoint__contents=OuterRef("checkpoint__contents"),
    ).exclude(status__in=GONE)
    return Copy.objects.filter(~Exists(again), status__in=STORED)


def usage_of(run: Run, surplus: Iterable[Checkpoint]) -> Usage:
    """`surplus` is what the run's plan drops."""
    usage = Usage(run, freeable_bytes=freeable_bytes(surplus), planned_at=timezone.now())
    for row in _totals(held_copies().filter(checkpoint__run=run)):
        _add(usage, row)
    return usage


def usage_by_run(runs: QuerySet[Run]) -> list[Usage]:
    """Those that hold anything, the largest first. What they could free is as last planned."""
    totals = defaultdict(list)
    for row in _totals(held_copies()):
        totals[row["checkpoint__run"]].append(row)
    usages = []
    for batch in batched(totals):
        for run in runs.filter(id__in=batch).select_related("plan_summary", "policy"):
            usage = Usage(run)
            for row in totals[run.pk]:
                _add(usage, row)
            if summary := getattr(run, "plan_summary", None):
                usage.freeable_bytes = min(summary.freeable_bytes, usage.bytes)
                usage.planned_at = summary.planned_at
            usages.append(usage)
    return sorted(usages, key=lambda usage: (-usage.bytes, usage.run.name))


def total_by_tier(usages: Iterable[Usage]) -> dict[str, int]:
    total = Counter(dict.fromkeys(Tier.values, 0))
    for usage in usages:
        total.update(usage.bytes_by_tier)
    return dict(total)


def freeable_bytes(surplus: Iterable[Checkpoint]) -> int:
    """On shared storage only, since the server cannot delete from a node's own disk."""
    if not (surplus := list(surplus)):
        return 0
    staying = kept_copies(policy_of(surplus[0].run))
    shared = held_copies().filter(hosts={}).exclude(id__in=staying)
    return sum(
        int(row["bytes"] or 0)
        for batch in batched(each.id for each in surplus)
        for row in _totals(shared.filter(checkpoint__in=batch))
    )


def store_summary(run: Run, surplus: Iterable[Checkpoint]) -> None:
    found = {"freeable_bytes": freeable_bytes(surplus), "planned_at": timezone.now()}
    PlanSummary.objects.update_or_create(run=run, defaults=found)


def _totals(copies: QuerySet[Copy]) -> Iterable[Mapping[str, Any]]:
    size = "checkpoint__size_bytes"
    grouped = copies.values("checkpoint__run", "tier")
    return grouped.annotate(bytes=Sum(size), copies=Count("id"), measured=Count(size))


def _add(usage: Usage, row: Mapping[str, Any]) -> None:
    usage.bytes_by_tier[row["tier"]] += int(row["bytes"] or 0)
    usage.copies += row["copies"]
    usage.unmeasured += row["copies"] - row["measured"]
