"""Who answers a guard together: the ranks of a job, or a wrapper that reads the job's output."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from trainkeep.distributed.launch import node_name

T = TypeVar("T")


class Team(Protocol):
    """The part of `Ranks` that needs no torch."""

    size: int
    nodes: list[str]

    @property
    def is_first(self) -> bool: ...

    def on_first(self, action: Callable[[], T]) -> T: ...


class Alone:
    size, is_first = 1, True

    def __init__(self) -> None:
        self.nodes = [node_name()]

    def on_first(self, action: Callable[[], T]) -> T:
        return action()
