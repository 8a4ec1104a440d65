"""Keeps an attempt's loss and gradient norm, at less and less detail as it goes on."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from registry.models.attempt import Attempt
from registry.models.loss import LossCurve

MAX_POINTS = 400

# A count, a mean and the highest value.
_Tally = Sequence[float] | None


class Point(NamedTuple):
    """The steps up to `step`, since the point before."""

    step: int
    loss: float | None
    highest_loss: float | None
    grad_norm: float | None
    highest_grad_norm: float | None


def add_losses(attempt: Attempt, rows: Iterable[Sequence[Any]]) -> None:
    """Take in rows of step, loss and gradient norm, in any order. Needs a transaction."""
    curve, _ = LossCurve.objects.select_for_update().get_or_create(attempt=attempt)
    new = [
        [step, *(None if value is None else [1, value, value] for value in values)]
        for step, *values in rows
    ]
    curve.points = _merged([*curve.points, *new], curve.stride)
    while len(curve.points) > MAX_POINTS:
        curve.stride *= 2
        curve.points = _merged(curve.points, curve.stride)
    curve.save()


def points_of(curve: LossCurve) -> list[Point]:
    nothing = (0, None, None)
    return [
        Point(step, *(loss or nothing)[1:], *(norm or nothing)[1:])
        for step, loss, norm in curve.points
    ]


def _merged(points: list[list[Any]], stride: int) -> list[list[Any]]:
    spans: dict[int, list[Any]] = {}
    for point in points:
        span = point[0] // stride
        if known := spans.get(span):
            point = [max(known[0], point[0]), *map(_together, known[1:], point[1:])]
        spans[span] = point
    return [spans[span] for span in sorted(spans)]


def _together(one: _Tally, other: _Tally) -> _Tally:
    if one is None or other is None:
        return one or other
    count = one[0] + other[0]
    return [count, one[1] * (one[0] / count) + other[1] * (other[0] / count), max(one[2], other[2])]
