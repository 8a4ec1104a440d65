"""Whether a table is a later edition of one that was imported, and which rows it no longer has."""

import uuid
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from django.db.models import Q

from kb.importers.rows import ReadRow
from kb.importers.tables import ZONE_SLACK
from kb.models.imports import Import, ImportBatch, ImportCorrection
from kb.models.incident import Incident
from trainkeep_site.core.batches import batched

_NEIGHBOURS = 20
_SOURCE = "import_batch__source"


@dataclass
class EarlierEditions:
    batches: set[int] = field(default_factory=set)
    # The zone that the latest of them was read in.
    zone: str = ""
    # Their incidents that no row stands for as it is written, in the order of time.
    missing: list[tuple[datetime, uuid.UUID]] = field(default_factory=list)

    def missing_near(self, at: datetime) -> list[uuid.UUID]:
        index = bisect_left(self.missing, (at,))
        around = self.missing[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS]
        return [key for time, key in around if abs(time - at) <= ZONE_SLACK]


def earlier_editions(rows: Sequence[ReadRow]) -> EarlierEditions:
    """The imports of which at least half is among these rows, and those that went on from them."""
    done = Import.objects.filter(state=Import.State.DONE)
    fleets = {row.fleet for row in rows}
    imported = Incident.objects.filter(import_batch__isnull=False)
    if not any(imported.filter(fleet__name__in=some).exists() for some in batched(fleets)):
        return EarlierEditions()
    times = {row.values["id"]: row.values["occurred_at"] for row in rows}
    shared = Counter[int]()
    for some in batched(times):
        found = imported.filter(id__in=some).values_list("id", "occurred_at", _SOURCE)
        shared.update(source for key, at, source in found if abs(at - times[key]) <= ZONE_SLACK)
    mostly = [source for source, count in shared.items() if 2 * count >= _size(source, times)]
    sources = done.filter(Q(pk__in=mostly) | Q(builds_on__in=mostly))
    if not (ids := sorted(set(sources.values_list("id", flat=True)))):
        return EarlierEditions()
    theirs = imported.filter(**{f"{_SOURCE}__in": ids}).values_list("occurred_at", "id")
    return EarlierEditions(
        batches=set(ImportBatch.objects.filter(source__in=ids).values_list("id", flat=True)),
        zone=done.get(pk=ids[-1]).options.get("zone", ""),
        missing=sorted((at, key) for at, key in theirs.iterator() if key not in times),
    )


def _size(source: int, listed: Container[uuid.UUID]) -> int:
    """An import's incidents, less those whose rows a correction has given another id."""
    own = Incident.objects.filter(**{_SOURCE: source})
    corrected = ImportCorrection.objects.filter(
        incident__in=own,
        source__state=Import.State.DONE,
        changes__has_any_keys=["title", "nodes", "occurred_at"],
    )
    keys = corrected.values_list("incident", flat=True).distinct()
    return own.count() - sum(key not in listed for key in keys.iterator())
