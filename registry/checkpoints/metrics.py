"""A checkpoint's metrics: numbers by name, from its trainer or from an evaluation."""

import math
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Exists, OuterRef, Q

from kb.models.run import Run
from registry import follow_ups
from registry.models.checkpoint import Checkpoint, Metric, Status
from trainkeep.api.metrics import MAX_METRICS, MAX_NAME_LENGTH, NAME
from trainkeep_site.core.locks import lock_history

_TOO_MANY = f"A checkpoint can have at most {MAX_METRICS:,} metrics."


def check_name(name: str, field: str) -> str:
    if not NAME.fullmatch(name):
        raise ValidationError(
            {
                field: f"{name[:80]!r} is not a valid metric name. Use up to {MAX_NAME_LENGTH} "
                "letters, digits, spaces and _ . : / @ % + - ( ) [ ], beginning with a letter, "
                "a digit or _."
            }
        )
    return name


def checked(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the metrics as floats, or refuse the first bad one by name. None means no value."""
    if len(metrics) > MAX_METRICS:
        raise ValidationError({"metrics": _TOO_MANY})
    return {check_name(name, "metrics"): _value(name, value) for name, value in metrics.items()}


def _value(name: str, value: Any) -> float | None:
    if value is None:
        return None
    try:
        if not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    except (TypeError, OverflowError):
        pass
    message = f"{str(value)[:40]!r} is not a finite number. Send null for no value."
    raise ValidationError({f"metrics.{name}": message})


def store(checkpoint: Checkpoint, metrics: Mapping[str, float | None]) -> None:
    """Add checked metrics that the checkpoint does not have yet."""
    Metric.objects.bulk_create(
        Metric(
            checkpoint=checkpoint,
            run_id=checkpoint.run_id,
            step=checkpoint.step,
            name=name,
            value=value,
            ruled_out=checkpoint.tainted or checkpoint.status == Status.DELETED,
        )
        for name, value in metrics.items()
        if value is not None
    )


@transaction.atomic
def record_metrics(checkpoint: Checkpoint, metrics: Mapping[str, Any]) -> None:
    """Add or replace some metrics. None removes one, and those that are not named stay."""
    values = checked(metrics)
    lock_history(shared=True)
    locked = Checkpoint.objects.select_for_update(no_key=True).get(id=checkpoint.id)
    locked.metric_rows.filter(name__in=values).delete()
    store(locked, values)
    if locked.metric_rows.count() > MAX_METRICS:
        raise ValidationError({"metrics": _TOO_MANY})
    follow_ups.refresh_resume_soon(locked.run_id)


def follow_safety(checkpoint_ids: Collection[uuid.UUID]) -> None:
    """Keep `Metric.ruled_out` true, after these were tainted, deleted or brought back."""
    out = Checkpoint.objects.filter(
        Q(tainted=True) | Q(status=Status.DELETED), id=OuterRef("checkpoint")
    )
    Metric.objects.filter(checkpoint__in=checkpoint_ids).update(ruled_out=Exists(out))


def names_in(run: Run, limit: int = 100) -> list[str]:
    """The names of a run's metrics. It skips through the index, since DISTINCT reads every row."""
    ordered = Metric.objects.filter(run=run).order_by("name").values_list("name", flat=True)
    names: list[str] = []
    while len(names) < limit and (
        name := ordered.filter(name__gt=names[-1] if names else "").first()
    ):
        names.append(name)
    return names
