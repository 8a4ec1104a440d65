"""What a diagnosis says."""

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Evidence:
    """A line of the log, with secrets masked. Lines count from 1."""

    line: int
    text: str
    file: str | None = None


@dataclass(frozen=True)
class Xid:
    """The lines that report one Xid or SXid code on one device; `line` is the first of them."""

    kind: str
    code: int
    device: str
    count: int
    line: int
    file: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a failure: one of `trainkeep.causes.CAUSES`, or `none` for a healthy log."""

    cause: str
    title: str
    advice: str
    # The machine at fault, never merely the one that complained.
    node: str | None = None
    rank: int | None = None
    # The line that shows the cause comes first.
    evidence: tuple[Evidence, ...] = ()
    signature: str | None = None
    occurred_at: datetime | None = None
    detected_at: datetime | None = None
    # Nothing stopped the job until a collective timed out.
    timeout_only: bool = False
    # The job went on training after the fault.
    recovered: bool = False
    xids: tuple[Xid, ...] = ()
    # A specific message proves the cause and, if one is named, the node.
    sure: bool = False
    # The same of the cause alone, for a caller that knows whose log it is.
    cause_is_sure: bool = False

    def to_dict(self) -> dict[str, Any]:
        """Return the form that `trainkeep diagnose --json` prints."""
        return {
            **asdict(self),
            "evidence": [asdict(line) for line in self.evidence],
            "xids": [asdict(xid) for xid in self.xids],
            "occurred_at": self.occurred_at and self.occurred_at.isoformat(),
            "detected_at": self.detected_at and self.detected_at.isoformat(),
        }
