"""Charts as data. The browser draws them, and the same points make the table behind each."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any

from frontend import formats

_FORMATS: dict[str, Callable[[Any], str]] = {
    "number": formats.number,
    "metric": formats.metric,
    "percent": formats.percent,
    "seconds": formats.duration,
    "day": lambda moment: formats.local_time(moment)[:10],
    "step": str,
    "text": str,
}


@dataclass(frozen=True)
class Axis:
    title: str
    unit: str = "number"
    log: bool = False
    from_zero: bool = True
    most: float | None = None


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[Any, float | None]]
    # line, steps, area, bar, limit (a dashed line) or mark (single points)
    style: str = "line"
    tone: str = ""
    right: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series] = field(default_factory=list)
    right: Axis | None = None

    @property
    def is_empty(self) -> bool:
        return not any(y is not None for one in self.series for _, y in one.points)

    @property
    def spec(self) -> str:
        axes = {"x": self.x, "y": self.y, "right": self.right}
        series = [
            {**vars(one), "points": [(_plotted(x), _plotted(y)) for x, y in one.points]}
            for one in self.series
        ]
        return json.dumps(
            {"series": series, **{name: axis and asdict(axis) for name, axis in axes.items()}},
            separators=(",", ":"),
        )

    @property
    def rows(self) -> list[list[str]]:
        cells: dict[Any, list[str]] = {}
        for column, one in enumerate(self.series):
            show = _FORMATS[(self.right if one.right and self.right else self.y).unit]
            for x, y in one.points:
                row = cells.setdefault(x, [""] * len(self.series))
                row[column] = formats.NOTHING if y is None else show(y)
        order = list(cells) if self.x.unit == "text" else sorted(cells)
        return [[_FORMATS[self.x.unit](x), *cells[x]] for x in order]


def _plotted(value: Any) -> Any:
    if isinstance(value, datetime):
        return round(value.timestamp() * 1000)
    return None if isinstance(value, float) and not math.isfinite(value) else value
