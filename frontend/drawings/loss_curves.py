"""A run's loss and gradient norm by step, with its checkpoints and incidents on them."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from frontend.charts import Axis, Chart, Series
from kb.models.incident import Incident
from kb.models.run import Run
from registry.models.checkpoint import GONE
from registry.models.loss import LossChange, LossCurve
from registry.telemetry.loss_curves import Point, points_of

_ATTEMPTS, _POINTS, _MARKS, _CHANGES = 30, 400, 40, 5
# A curve that spans more than this factor is drawn on a log scale.
_WIDE = 30

_Line = list[tuple[int, float | None]]


@dataclass(frozen=True)
class LossCard:
    loss: Chart
    grad_norm: Chart
    changes: list[LossChange]


def draw_loss(run: Run) -> LossCard | None:
    curves = LossCurve.objects.filter(attempt__run=run).order_by("-attempt__started_at")
    if not (attempts := [points_of(curve) for curve in curves[:_ATTEMPTS] if curve.points]):
        return None
    kept, undone = _split(attempts)
    first = kept[0].step - curves[0].stride
    saves = run.checkpoints.filter(step__gte=first).exclude(status__in=GONE).order_by("-saved_at")
    saved = list(saves.values_list("step", "tainted")[:_MARKS])
    faults = run.incidents.filter(step__gte=first, status__in=Incident.STANDING)
    steps = faults.order_by("-occurred_at").values_list("step", flat=True)[:_MARKS]
    marks = [
        ("Checkpoint", "good", [step for step, tainted in saved if not tainted]),
        ("Tainted checkpoint", "warn", [step for step, tainted in saved if tainted]),
        ("Incident", "bad", [step for step in steps if step is not None]),
    ]
    changes = LossChange.objects.filter(attempt__run=run).select_related("incident")
    return LossCard(
        _chart("Loss", "loss", kept, undone, marks),
        _chart("Gradient norm", "grad_norm", kept, undone, marks),
        list(changes.order_by("-created_at")[:_CHANGES]),
    )


def _split(attempts: list[list[Point]]) -> tuple[list[Point], list[Point]]:
    """The training that still counts, and the latest that a rollback undid. Newest comes first."""
    kept, undone = attempts[0], list[Point]()
    for points in attempts[1:]:
        start = kept[0].step
        later = [point for point in points if point.step >= start]
        undone = undone or later
        kept = points[: len(points) - len(later)] + kept
    return kept, undone


def _chart(
    title: str,
    name: str,
    kept: list[Point],
    undone: list[Point],
    marks: Sequence[tuple[str, str, list[int]]],
) -> Chart:
    mean, highest = _line(kept, name, False), _line(kept, f"highest_{name}", True)
    lost = _line(undone, name, False)
    series = [Series(title, mean, tone="info")]
    if highest != mean:
        series.append(Series("Highest", highest, tone="teal"))
    series.append(Series("Rolled back", lost, tone="quiet"))
    for label, tone, steps in marks:
        # What is suspect lies on the branch that was left, if there is one at its step.
        is_suspect = tone != "good"
        places = [
            (step, _height(lost if is_suspect and _covers(lost, step) else mean, step))
            for step in sorted(set(steps))
        ]
        series.append(Series(label, places, "mark", tone))
    values = [y for _, y in (*mean, *highest, *lost) if y is not None]
    is_wide = bool(values) and 0 < _WIDE * min(values) < max(values)
    y = Axis(title, log=is_wide, from_zero=False)
    drawn = [one for one in series if any(y is not None for _, y in one.points)]
    return Chart(f"{title} by step", Axis("Step", "step"), y, drawn)


def _line(points: list[Point], name: str, is_highest: bool) -> _Line:
    line: _Line = []
    size = len(points) // (_POINTS + 1) + 1
    for start in range(0, len(points), size):
        some = points[start : start + size]
        values: list[Any] = [value for one in some if (value := getattr(one, name)) is not None]
        value = (max(values) if is_highest else sum(values) / len(values)) if values else None
        line.append((some[-1].step, value and float(f"{value:.5g}")))
    return line


def _covers(line: _Line, step: int) -> bool:
    return bool(line) and line[0][0] <= step <= line[-1][0]


def _height(line: _Line, step: int) -> float | None:
    known = [(x, y) for x, y in line if y is not None]
    return known[min(bisect_left(known, (step,)), len(known) - 1)][1] if known else None
