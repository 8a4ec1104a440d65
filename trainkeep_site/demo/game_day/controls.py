"""What the game day and its job's ranks tell each other, in files that all nodes see."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Controls:
    directory: Path

    def read(self, name: str) -> str:
        with suppress(FileNotFoundError):
            return (self.directory / name).read_text()
        return ""

    def write(self, name: str, value: object) -> None:
        draft = self.directory / f".{name}"
        draft.write_text(str(value))
        draft.replace(self.directory / name)

    def fault_on(self, node: str) -> str:
        kind, _, victim = self.read("fault").partition(" ")
        return kind if victim == node else ""

    @property
    def last_step(self) -> int:
        return int(self.read("last-step") or sys.maxsize)
