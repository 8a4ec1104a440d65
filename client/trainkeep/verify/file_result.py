"""What one pass over one file yields. It travels between workers as JSON."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainkeep.errors import TrainkeepError
from trainkeep.verify.report import Finding

_VERSION = 1


class TensorStats(NamedTuple):
    name: str
    dtype: str
    shape: Any
    offset: int  # In the file; -1 where it is not stored plainly, -2 where it has no data at all.
    shard: Any  # None, or the shard's corner and the shape of the whole.
    low: float
    high: float
    nan: int
    negative_inf: int
    positive_inf: int
    typical: float
    fingerprint: int
    zero_bytes: int
    is_sparse: bool
    holes: Any

    @property
    def elements(self) -> int:
        return int(math.prod(self.shape))

    @property
    def magnitude(self) -> float:
        return max(self.high, -self.low)


ENCODED, NO_DATA = -1, -2


@dataclass
class Facts:
    """What a file says about the training that it comes from."""

    step: int | None = None
    step_key: str | None = None
    epoch: int | None = None
    optimizer_steps: dict[str, int] = field(default_factory=dict)  # The furthest, by optimizer.
    scheduler_steps: dict[str, int] = field(default_factory=dict)
    may_skip_steps: bool = False  # A loss scaler drops the steps that overflow.
    # From the optimizers' settings. A decay rate is the share of an average that an update keeps.
    betas: list[list[float]] = field(default_factory=list)
    decay_rates: dict[str, float] = field(default_factory=dict)  # The lowest, by role.
    learning_rate: float | None = None  # The highest.
    parts: list[str] = field(default_factory=list)  # What it holds of an exact resume.
    settings: dict[str, Any] = field(default_factory=dict)
    index: dict[str, str] | None = None
    needs: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)


@dataclass
class FileResult:
    path: str
    format: str = "bytes"
    size: int = 0
    digest: str | None = None  # None if the file could not be read.
    version: str = ""
    modified_at: float = 0.0
    is_absent: bool = False
    findings: list[Finding] = field(default_factory=list)
    tensors: list[TensorStats] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_damaged(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def is_clean(self) -> bool:
        """It was read to its end, and has no finding of any kind."""
        return bool(self.digest) and not self.findings

    def to_dict(self) -> dict[str, Any]:
        findings = [finding.to_dict() for finding in self.findings]
        return {**vars(self), "scan": _VERSION, "findings": findings, "facts": vars(self.facts)}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "FileResult":
        fields = dict(data)
        if fields.pop("scan", None) != _VERSION:
            raise TrainkeepError("this scan was made by another release of trainkeep: scan again")
        fields["findings"] = [Finding.from_dict(finding) for finding in data["findings"]]
        fields["tensors"] = [TensorStats(*row) for row in data["tensors"]]
        fields["facts"] = Facts(**data["facts"])
        return cls(**fields)
