"""How `trainkeep run` and a trainer inside it that uses this library share one attempt."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeep.api.disk import read_record, write_record
from trainkeep.distributed.launch import restart_count

VARIABLE = "TRAINKEEP_HANDOVER"


class Handover:
    """A file that the wrapper writes, and in which the trainer notes what it has reported."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, home: Path, attempt: str) -> "Handover":
        return cls(home / "attempts" / f"{attempt}.json")

    @classmethod
    def from_environment(cls) -> "Handover | None":
        path = os.environ.get(VARIABLE)
        return cls(Path(path)) if path else None

    def begin(self, run: str, opening: dict[str, Any]) -> None:
        with suppress(OSError):  # The trainer then goes by TRAINKEEP_ATTEMPT.
            write_record(self.path, {"run": run, "opening": opening})

    def read(self) -> dict[str, Any]:
        with suppress(OSError):  # The storage may be what has failed.
            return read_record(self.path) or {}
        return {}

    def note(self, **facts: Any) -> None:
        if self.path.exists():
            with suppress(OSError):
                write_record(self.path, {**self.read(), **facts})

    def claim(self, run: str) -> dict[str, Any] | None:
        """The request that opened the wrapper's attempt, if this start is still that attempt."""
        facts = self.read()
        if facts.get("claimed") or restart_count("TORCHELASTIC_RESTART_COUNT"):
            return None
        if not facts:  # The wrapper's directory cannot be seen from this node.
            attempt = os.environ.get("TRAINKEEP_ATTEMPT")
            return {"id": attempt} if attempt and os.environ.get("TRAINKEEP_RUN") == run else None
        if facts["run"] != run:
            return None
        self.note(claimed=True)
        return facts["opening"]
