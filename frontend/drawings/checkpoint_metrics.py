"""One metric of a run's checkpoints, by step."""

from django.db.models import OuterRef, Subquery

from frontend.charts import Axis, Chart, Series
from kb.models.run import Run
from registry.history import lineage
from registry.models.checkpoint import Checkpoint, DrillState, Metric, Status

MOST_POINTS = 1000
_SERIES = {
    "On the lineage": ("line", "info"),
    "Left behind by a rollback": ("mark", "quiet"),
    "Tainted or damaged": ("mark", "bad"),
}


def metric_chart(run: Run, name: str) -> Chart:
    value = Metric.objects.filter(checkpoint=OuterRef("pk"), name=name).values("value")
    rows = run.checkpoints.annotate(value=Subquery(value)).filter(value__isnull=False)
    newest = list(rows.defer("findings", "metadata").order_by("-step")[:MOST_POINTS])
    behind = lineage.left_behind(newest)
    sound, left, bad = _SERIES
    points: dict[str, list[tuple[int, float]]] = {label: [] for label in _SERIES}
    for each in reversed(newest):
        label = bad if _is_bad(each) else left if each.id in behind else sound
        points[label].append((each.step, each.value))
    series = [
        # A line through one point would draw nothing.
        Series(label, points[label], style if len(points[label]) > 1 else "mark", tone)
        for label, (style, tone) in _SERIES.items()
        if points[label]
    ]
    step = Axis("Step", "step", from_zero=False)
    return Chart(f"{name} by step", step, Axis(name, "metric", from_zero=False), series)


def _is_bad(checkpoint: Checkpoint) -> bool:
    is_damaged = checkpoint.status == Status.CORRUPT or checkpoint.drill == DrillState.FAILED
    return checkpoint.tainted or is_damaged
