"""What is known about a hang: who is to blame, and the ranks grouped by where they stand."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from trainkeep import hostlist
from trainkeep.hangs.ranks import Frame, Rank, own_frame

_MOST_BYTES = 44_000
_MOST_GROUPS = 24
_MOST_LISTED = 128
_MOST_FRAMES = 24


@dataclass(frozen=True)
class StackGroup:
    """Ranks with the same stack, in the same state."""

    ranks: list[int]
    nodes: list[str]
    state: str
    stack: tuple[Frame, ...]
    is_culprit: bool

    def to_dict(self) -> dict[str, Any]:
        return {
            "count": len(self.ranks),
            "ranks": rank_ranges(self.ranks, 400),
            "nodes": shorten(hostlist.compress(self.nodes), 400),
            "state": shorten(self.state, 200),
            "culprit": self.is_culprit,
            "at": describe_frame(frame) if (frame := own_frame(self.stack)) else "",
            "stack": [describe_frame(frame) for frame in self.stack[:_MOST_FRAMES]],
        }


@dataclass(frozen=True)
class HangReport:
    """`ranks` and `nodes` are the culprits. Either is empty where the evidence is not enough."""

    ranks: list[int]
    nodes: list[str]
    summary: str
    # The culprits' groups come first, and then the smallest.
    groups: list[StackGroup] = field(default_factory=list)
    # Whether any rank was seen to wait for another, or to be frozen.
    is_stalled: bool = False

    def to_dict(self) -> dict[str, Any]:
        """A form that stays under 48 KB of JSON, whatever the size of the job."""
        shown = self.groups
        if len(shown) > _MOST_GROUPS:
            shown = [*shown[: _MOST_GROUPS - 1], shown[-1]]
        groups = [group.to_dict() for group in shown]
        result = {
            "summary": shorten(self.summary, 1000),
            "ranks": self.ranks[:_MOST_LISTED],
            "nodes": [shorten(node, 64) for node in self.nodes[:_MOST_LISTED]],
            "groups": groups,
            "groups_left_out": len(self.groups),
        }
        while groups and len(json.dumps(result)) > _MOST_BYTES:
            del groups[max(len(groups) - 2, 0)]  # The last one is where most ranks stand.
        return {**result, "groups_left_out": len(self.groups) - len(groups)}


def group_by_stack(ranks: list[Rank], culprits: Collection[int]) -> list[StackGroup]:
    alike = defaultdict(list)
    for rank in ranks:
        alike[rank.stack, _state(rank), rank.number in culprits].append(rank)
    groups = [
        StackGroup(
            sorted(rank.number for rank in members),
            sorted({rank.node for rank in members if rank.node}),
            state,
            stack,
            is_culprit,
        )
        for (stack, state, is_culprit), members in alike.items()
    ]
    return sorted(groups, key=lambda group: (not group.is_culprit, len(group.ranks), group.ranks))


def _state(rank: Rank) -> str:
    if rank.frozen:
        return "frozen"
    if not rank.asked:
        return "could not be asked"
    if not rank.answered:
        return "blocked in the kernel" if rank.state == "D" else "did not answer"
    if rank.waiting:
        return "waiting in " + ", ".join(sorted({one.operation for one in rank.waiting.values()}))
    return "waiting for another rank" if rank.is_waiting else "in no collective"


def describe_frame(frame: Frame) -> str:
    file = frame.file.rpartition("-packages/")[2]
    file = file if len(file) <= 120 else "..." + file[-117:]
    # A file's name may hold bytes that are not text, which a database would refuse.
    text = f"{file}:{frame.line} in {shorten(frame.function, 60)}"
    return "".join(character if character.isprintable() else "?" for character in text)


def rank_ranges(numbers: Iterable[int], longest: int) -> str:
    """Such as `0-2, 5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return text if len(text) <= longest else text[:longest].rpartition(", ")[0] + ", ..."


def shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."
