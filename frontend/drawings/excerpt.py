"""The lines of a stored log that are shown: the evidence lines, and a few around each."""

from collections.abc import Iterator
from dataclasses import dataclass

from kb.models.evidence import Evidence

_AROUND, _TAIL, _LONGEST_LINE = 3, 15, 2000


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    telling: bool
    after_gap: bool = False


def excerpt(evidence: Evidence) -> list[Line]:
    stored = dict(_numbered(evidence))
    telling = {mark["line"]: mark["text"] for mark in evidence.marks}
    near = {line + step for line in telling for step in range(-_AROUND, _AROUND + 1)}
    numbers = sorted(near & stored.keys() | telling.keys()) or list(stored)[-_TAIL:]
    return [
        Line(
            number,
            telling.get(number, stored.get(number, ""))[:_LONGEST_LINE],
            number in telling,
            after_gap=index > 0 and number > numbers[index - 1] + 1,
        )
        for index, number in enumerate(numbers)
    ]


def whole_log(evidence: Evidence) -> list[Line]:
    telling = {mark["line"] for mark in evidence.marks}
    return [Line(number, text, number in telling) for number, text in _numbered(evidence)]


def _numbered(evidence: Evidence) -> Iterator[tuple[int, str]]:
    lines = evidence.text.rstrip("\n").split("\n")
    return ((evidence.line_number(index), text) for index, text in enumerate(lines))
