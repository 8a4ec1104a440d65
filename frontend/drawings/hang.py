"""The groups of ranks in a hang's details. Anyone may write those, so no shape is trusted."""

from dataclasses import dataclass
from typing import Any

_MOST_GROUPS = 50
_MOST_FRAMES = 50
_LONGEST_TEXT = 1000


@dataclass(frozen=True)
class RankGroup:
    count: int | None
    ranks: str
    nodes: str
    state: str
    is_culprit: bool
    at: str
    stack: list[str]


@dataclass(frozen=True)
class Hang:
    summary: str
    groups: list[RankGroup]
    groups_left_out: int


def split_details(details: Any) -> tuple[Hang | None, Any]:
    """Return the hang, if `details` holds a report of one, and the other details."""
    report = details.get("hang") if isinstance(details, dict) else None
    if not isinstance(report, dict) or not isinstance(report.get("groups"), list):
        return None, details
    groups = [group for group in report["groups"] if isinstance(group, dict)]
    left_out = (_count(report.get("groups_left_out")) or 0) + len(groups[_MOST_GROUPS:])
    hang = Hang(_text(report.get("summary")), list(map(_group, groups[:_MOST_GROUPS])), left_out)
    return hang, {key: value for key, value in details.items() if key != "hang"}


def _group(group: dict[str, Any]) -> RankGroup:
    stack = group.get("stack")
    return RankGroup(
        count=_count(group.get("count")),
        ranks=_text(group.get("ranks")),
        nodes=_text(group.get("nodes")),
        state=_text(group.get("state")),
        is_culprit=group.get("culprit") is True,
        at=_text(group.get("at")),
        stack=list(map(_text, stack[:_MOST_FRAMES])) if isinstance(stack, list) else [],
    )


def _text(value: Any) -> str:
    return "" if value is None else str(value)[:_LONGEST_TEXT]


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 10**9 else None
