"""What the samples say about each rank, and about the collectives that ranks wait in."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_WAITING_CODE = re.compile(
    r"torch/distributed/(distributed_c10d|rendezvous|_functional_collectives|pipelining/\w+)\.py$"
)
_LIBRARY_CODE = re.compile(r"/(site|dist)-packages/|/lib/python3[\d.]*/|/trainkeep/|^<")
DEFAULT_GROUP = "0"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Collective(NamedTuple):
    number: int
    operation: str
    input: str


@dataclass(eq=False)
class Rank:
    """One entry of a sample's `ranks`, with its node."""

    number: int
    node: str | None
    state: str = ""
    frozen: bool = False
    asked: bool = True
    answered: bool = True
    world_size: int | None = None
    # Innermost first.
    stack: tuple[Frame, ...] = ()
    # A dump has only the stack at which the rank called a collective.
    stack_is_current: bool = True
    # By group name: the group's lowest rank and its size.
    member_of: dict[str, tuple[int, int]] = field(default_factory=dict)
    # By group name and backend.
    last: dict[tuple[str, str], Collective] = field(default_factory=dict)
    waiting: dict[tuple[str, str], Collective] = field(default_factory=dict)
    forgotten: int = 0
    in_transfer: bool = False

    @classmethod
    def from_sample(cls, given: dict[str, Any], node: str | None) -> "Rank":
        recorder = given.get("recorder") or {}
        groups = {(one["name"], one["backend"]): one for one in recorder.get("groups", [])}
        return cls(
            given["rank"],
            node,
            state=given.get("state", ""),
            frozen=given.get("frozen", False),
            asked=given.get("asked", True),
            answered=given.get("answered", True),
            world_size=given.get("world_size"),
            stack=tuple(map(Frame._make, given.get("stack", []))),
            member_of={name: tuple(span) for name, span in given.get("member_of", {}).items()},
            last={key: Collective(**one["last"]) for key, one in groups.items()},
            waiting={
                key: Collective(**one["waiting"]) for key, one in groups.items() if one["waiting"]
            },
            forgotten=recorder.get("forgotten", 0),
            in_transfer=recorder.get("in_transfer") or given.get("in_wait", False),
        )

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for other ranks. Of a send or receive on gloo, only the stack tells."""
        innermost = self.stack[0].file if self.stack and self.stack_is_current else ""
        in_waiting_code = _WAITING_CODE.search(innermost)
        return bool(self.waiting or self.in_transfer or in_waiting_code)


def own_frame(stack: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame in the user's code, or else the innermost of all."""
    own = (frame for frame in stack if not _LIBRARY_CODE.search(frame.file))
    return next(own, stack[0] if stack else None)


@dataclass
class Stall:
    """The oldest unfinished collective of a process group."""

    group: str
    number: int
    # The ranks that wait in it, by what they called.
    calls: dict[Collective, list[Rank]]
    # The members that answered, and have not reached it.
    missing: list[Rank]
    # Whether the group has members that did not answer. None if its size is unknown.
    has_unseen_members: bool | None

    @property
    def waiting(self) -> list[Rank]:
        return [rank for ranks in self.calls.values() for rank in ranks]


def find_stalls(ranks: list[Rank]) -> list[Stall]:
    """Return the stalls, those with the most waiting ranks first."""
    # Groups that were split from one parent may share a name, but not their lowest rank.
    members: dict[tuple[str, Any], list[Rank]] = defaultdict(list)
    for rank in ranks:
        if rank.answered:
            for name in {DEFAULT_GROUP, *rank.member_of, *(name for name, _ in rank.last)}:
                span = None if name == DEFAULT_GROUP else rank.member_of.get(name)
                members[name, span].append(rank)
    stalls = []
    for (name, _), group in members.items():
        for key in sorted({key for rank in group for key in rank.waiting if key[0] == name}):
            stalls.append(_stall(key, group))
    return sorted(stalls, key=lambda stall: (-len(stall.waiting), stall.group))


def _stall(key: tuple[str, str], members: list[Rank]) -> Stall:
    number = min(rank.waiting[key].number for rank in members if key in rank.waiting)
    calls, missing = defaultdict(list), []
    for rank in members:
        if key in rank.waiting and rank.waiting[key].number == number:
            calls[rank.waiting[key]].append(rank)
        elif (rank.last[key].number if key in rank.last else rank.forgotten) < number:
            missing.append(rank)
    size = max(rank.member_of.get(key[0], (0, 0))[1] for rank in members)
    return Stall(key[0], number, dict(calls), missing, len(members) < size if size else None)
