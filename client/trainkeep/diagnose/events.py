"""A log line that matched a signature, with its writer and its time."""

from dataclasses import dataclass, replace
from datetime import datetime

from trainkeep.diagnose.signatures import Signature


@dataclass(eq=False)
class Event:
    signature: Signature
    # The signature's role, or a milder one where the line says that the error was handled.
    role: str
    file: str | None
    line: int
    text: str
    # The line as the log has it, without the field names that were added for matching.
    shown: str
    # Which of the outputs that were pasted together it is in.
    section: int = 0
    # The part of `text` that the signature matched.
    matched: str = ""
    writer: str | None = None
    writer_rank: int | None = None
    # The culprit that the line itself names.
    accused: str | None = None
    accused_rank: int | None = None
    # Its own time stamp, or else that of the nearest line above.
    time: datetime | None = None
    uptime: float | None = None

    @property
    def cause(self) -> str:
        return self.signature.cause

    @property
    def lasts(self) -> bool:
        """Whether training goes on through it, so that later steps show no recovery."""
        is_trend = not self.signature.pattern
        return is_trend or self.cause == "fail_slow" or self.signature.id == "loader-slow"

    @property
    def loose(self) -> bool:
        """Whether only the line's topic is known, with no sign that it stopped the job."""
        return self.signature.fallback and self.role in ("warning", "notice")

    def read_as(self, signature: Signature) -> "Event":
        return replace(self, signature=signature, role=signature.role)
