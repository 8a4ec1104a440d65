"""Filtering and sorting checkpoints by their metrics, for the API and the pages."""

import math
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Exists, OuterRef, Q, QuerySet

from kb.models.run import Run
from registry.checkpoints.metrics import check_name
from registry.models.checkpoint import Checkpoint, Metric

_LOOKUPS = {"<=": "lte", ">=": "gte", "<": "lt", ">": "gt", "=": "exact"}
_CONDITION = re.compile(r"([^<>=]*)(?:(<=|>=|<|>|=)(.*))?", re.DOTALL)
_MAX_CONDITIONS = 10


class Condition(NamedTuple):
    name: str
    test: Q


class Ordering(NamedTuple):
    name: str
    descending: bool


class Position(NamedTuple):
    """A checkpoint's place in a sorted list. `value` is None if it lacks the metric."""

    value: float | None
    step: int
    id: uuid.UUID


def parse_conditions(text: str) -> list[Condition]:
    """Read `loss<0.5,accuracy>=0.9`. A name alone asks for the checkpoints that have the metric."""
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if len(parts) > _MAX_CONDITIONS:
        raise ValidationError({"metrics": f"Give at most {_MAX_CONDITIONS} conditions."})
    return [_condition(part) for part in parts]


def _condition(text: str) -> Condition:
    name, sign, limit = _CONDITION.fullmatch(text).groups()  # type: ignore[union-attr]
    name = check_name(name.strip(), "metrics")
    if not sign:
        return Condition(name, Q())
    try:
        if math.isfinite(number := float(limit)):
            return Condition(name, Q(**{f"value__{_LOOKUPS[sign]}": number}))
    except ValueError:
        pass
    raise ValidationError({"metrics": f"{name} is compared with {limit[:40]!r}, not a number."})


def parse_ordering(text: str) -> Ordering:
    """Read `metrics.NAME`, or `-metrics.NAME` for the highest first."""
    prefix, dot, name = text.partition(".")
    if not dot or prefix not in ("metrics", "-metrics"):
        message = f"Cannot sort by {text[:80]!r}. Give metrics.NAME or -metrics.NAME."
        raise ValidationError({"ordering": message})
    return Ordering(check_name(name, "ordering"), prefix.startswith("-"))


def meeting(rows: QuerySet[Checkpoint], conditions: list[Condition]) -> QuerySet[Checkpoint]:
    for name, test in conditions:
        rows = rows.filter(_has(name, test))
    return rows


def _has(name: str, *tests: Q) -> Exists:
    return Exists(Metric.objects.filter(*tests, checkpoint=OuterRef("pk"), name=name))


@dataclass(frozen=True)
class SortedByMetric:
    """Checkpoints in order of a metric, then those that lack it. Take a slice, as of a query set.

    The order comes from the index of the metrics, so a page of one run costs the same at any size.
    """

    rows: QuerySet[Checkpoint]
    ordering: Ordering
    # The run that `rows` is limited to, and the conditions that it meets, if it has any.
    run: Run | None = None
    conditions: Sequence[Condition] = ()
    after: Position | None = None

    def __getitem__(self, span: slice) -> list[Checkpoint]:
        start, size = span.start or 0, span.stop - (span.start or 0)
        having = self._ids_having_it()
        ids = list(having[span])
        if len(ids) < size and all(each.name != self.ordering.name for each in self.conditions):
            skipped = 0 if ids or not start else start - having.count()
            ids += self._ids_lacking_it()[skipped : skipped + size - len(ids)]
        # Without the filters, which could lead SQLite to another index than the primary key.
        found = Checkpoint.objects.prefetch_related("run", "metric_rows").in_bulk(ids)
        return [found[key] for key in ids if key in found]

    def position_of(self, checkpoint: Checkpoint) -> Position:
        return Position(checkpoint.metrics.get(self.ordering.name), checkpoint.step, checkpoint.id)

    def _ids_having_it(self) -> QuerySet[Metric, uuid.UUID]:
        name, descending = self.ordering
        tests = [each.test for each in self.conditions if each.name == name]
        rows = Metric.objects.filter(Exists(self.rows.filter(pk=OuterRef("checkpoint"))), *tests)
        rows = rows.filter(name=name, **({"run": self.run} if self.run else {}))
        key = ("value", "step", "checkpoint_id")
        if self.after and self.after.value is None:
            rows = rows.none()
        elif self.after:
            rows = rows.filter(_beyond(key, self.after, descending))
        order = [f"-{field}" for field in key] if descending else key
        return rows.order_by(*order).values_list("checkpoint_id", flat=True)

    def _ids_lacking_it(self) -> QuerySet[Checkpoint, uuid.UUID]:
        rows = self.rows.filter(~_has(self.ordering.name))
        if self.after and self.after.value is None:
            rows = rows.filter(_beyond(("step", "id"), self.after[1:], descending=True))
        return rows.order_by("-step", "-id").values_list("id", flat=True)


def _beyond(fields: tuple[str, ...], values: tuple[Any, ...], descending: bool) -> Q:
    """The rows that sort after `values`, in a form that lets an index start there."""
    later = "lt" if descending else "gt"
    past = Q(**{f"{fields[0]}__{later}": values[0]})
    if len(fields) == 1:
        return past
    reached = Q(**{f"{fields[0]}__{later}e": values[0]})
    return reached & (past | _beyond(fields[1:], values[1:], descending))
