"""Who acts together: the ranks of a job, or a command that has no torch and acts alone."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from trainkeep.distributed.launch import node_name

T = TypeVar("T")


class Team(Protocol):
    """The part of `Ranks` that needs no torch."""

    rank: int
    size: int
    nodes: list[str]

    @property
    def is_first(self) -> bool: ...

    @property
    def node(self) -> str: ...

    @property
    def neighbours(self) -> list[int]: ...

    def on_each(self, action: Callable[[], T]) -> list[T]: ...

    def on_first(self, action: Callable[[], T]) -> T: ...


class Alone:
    rank, size, is_first = 0, 1, True

    def __init__(self) -> None:
        self.node, self.neighbours = node_name(), [0]
        self.nodes = [self.node]

    def on_each(self, action: Callable[[], T]) -> list[T]:
        return [action()]

    def on_first(self, action: Callable[[], T]) -> T:
        return action()
