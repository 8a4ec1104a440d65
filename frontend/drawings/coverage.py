"""Which dates some figures cover, and the gaps in them."""

from dataclasses import dataclass
from typing import Any

from registry.reliability.report.writing import coverage_sentence, dates
from registry.reliability.units import read_iso


@dataclass(frozen=True)
class Coverage:
    dates: str
    sentence: str
    # The left edge and the width of each observed span, in percent. Empty if there is no gap.
    bars: list[tuple[float, float]]


def draw_coverage(metrics: Any) -> Coverage | None:
    if not metrics:
        return None
    spans, gaps = metrics["observed"], metrics["gaps"]
    if not spans:
        return Coverage("", coverage_sentence(metrics), [])
    first = min(read_iso(each["since"]) for each in spans + gaps)
    length = max(read_iso(each["until"]) for each in spans + gaps) - first
    bars = [
        (
            round(min(99.7, 100 * (read_iso(span["since"]) - first) / length), 2),
            round(max(0.3, 100 * (read_iso(span["until"]) - read_iso(span["since"])) / length), 2),
        )
        for span in (spans if gaps else [])
    ]
    whole = {"since": spans[0]["since"], "until": spans[-1]["until"]}
    return Coverage(dates(whole), coverage_sentence(metrics), bars)
