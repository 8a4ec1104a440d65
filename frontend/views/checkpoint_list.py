from collections import Counter
from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponseBase
from django.shortcuts import render

from frontend.forms.registry import CheckpointFilters
from frontend.pages import chosen, page
from frontend.paging import paginate
from kb.models.run import Run
from registry.checkpoints import listing
from registry.history import lineage
from registry.models.alias import Alias
from registry.models.checkpoint import Checkpoint, DrillState

_ONLY = {
    "safe": Checkpoint.SAFE,
    "tainted": Q(tainted=True),
    "pinned": Q(pinned=True),
    "drill_failed": Q(drill=DrillState.FAILED),
}
# Counting further would cost more than the page.
_MOST_COUNTED = 10_000
_METRIC_COLUMNS = 4


@page()
def checkpoint_list(request: HttpRequest) -> HttpResponseBase:
    filters = CheckpointFilters(request.GET)
    wanted = chosen(filters)
    conditions, ordering = wanted.get("metrics", []), wanted.get("ordering")
    run, rows = _of_runs(wanted.get("run", ""))
    rows = listing.meeting(rows.filter(_ONLY.get(wanted.get("only", ""), Q())), conditions)
    lookups = {"status": "status", "incident": "taints__incident", "step": "step__range"}
    rows = rows.filter(**{lookups[name]: wanted[name] for name in lookups.keys() & wanted.keys()})
    if ordering:
        listed = paginate(request, listing.SortedByMetric(rows, ordering, run, conditions))
    else:
        order = ("-step", "-saved_at") if "step" in wanted else Checkpoint.NEWEST_FIRST
        newest = rows.defer("findings", "metadata").order_by(*order)
        listed = paginate(request, newest.prefetch_related("run", "metric_rows"))

    asked = [each.name for each in (ordering, *conditions) if each]
    common = Counter(name for each in listed.rows for name in each.metrics).most_common()
    names = list(dict.fromkeys([*asked, *(name for name, _ in common)]))[:_METRIC_COLUMNS]
    count = rows.values("id")[: _MOST_COUNTED + 1].count()
    context = {
        "filters": filters,
        "page": listed,
        "rows": _describe(listed.rows, names),
        "columns": [_column(name, ordering) for name in names],
        "count": min(count, _MOST_COUNTED),
        "more_than": count > _MOST_COUNTED,
    }
    return render(request, "frontend/checkpoints/list.html", context)


def _of_runs(text: str) -> tuple[Run | None, QuerySet[Checkpoint]]:
    """The checkpoints of the run with this name, else of those whose names contain it."""
    if not text:
        return None, Checkpoint.objects.all()
    alike = Run.objects.filter(name__icontains=text)
    found = list(Run.objects.filter(name=text)) or list(alike[:2])
    if len(found) == 1:
        return found[0], found[0].checkpoints.all()
    return None, Checkpoint.objects.filter(run__in=alike) if found else Checkpoint.objects.none()


def _column(name: str, ordering: listing.Ordering | None) -> dict[str, str]:
    """A click on its heading sorts upwards, and a second one downwards."""
    if ordering and ordering.name == name and not ordering.descending:
        return {"name": name, "sorted": "ascending", "ordering": f"-metrics.{name}"}
    direction = "descending" if ordering and ordering.name == name else ""
    return {"name": name, "sorted": direction, "ordering": f"metrics.{name}"}


def _describe(checkpoints: list[Checkpoint], names: list[str]) -> list[dict[str, Any]]:
    behind = lineage.left_behind(checkpoints)
    redone = {(each.run_id, each.step) for each in checkpoints if each.id in behind}
    aliases = list(Alias.objects.filter(checkpoint__in=checkpoints).order_by("name"))
    return [
        {
            "checkpoint": each,
            "left_behind": each.id in behind,
            "redone": (each.run_id, each.step) in redone,
            "aliases": [alias.name for alias in aliases if alias.checkpoint_id == each.id],
            "values": [(name, each.metrics.get(name)) for name in names],
        }
        for each in checkpoints
    ]
