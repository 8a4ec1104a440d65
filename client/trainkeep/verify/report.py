"""What a verification found."""

import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from trainkeep.storage import NotFound, OutsideRoots, StorageError
from trainkeep.verify.advice import ADVICE
from trainkeep.verify.basis import BASIS, Basis, basis_of

Severity = Literal["error", "warning", "info"]
Status = Literal["verified", "corrupt", "unreachable"]

# The file could not be examined, which says nothing about its bytes.
UNREACHABLE_CODES = frozenset(
    {"unreachable", "outside_roots", "still_changing", "not_found", "no_baseline", "too_large"}
)

_VERSION = 1
_ONLY_LIKELY = " Damage is likely, but not proven."


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    file: str | None
    tensor: str | None
    message: str

    def __post_init__(self) -> None:
        # Names come from damaged files, and must survive a terminal, JSON and a database.
        for name in ("file", "tensor", "message"):
            text = getattr(self, name)
            if text is not None and not text.isprintable():
                object.__setattr__(self, name, printable(text))

    @property
    def key(self) -> str:
        """The same for the same finding in a later checkpoint, whose paths hold other numbers."""
        place = self.tensor or re.sub(r"\d+", "#", self.file or "")
        return f"{self.code}:{place}"

    @property
    def basis(self) -> Basis | None:
        """What an error rests on. Only `plausibility` leaves room for a sound checkpoint."""
        return basis_of(vars(self))

    def as_note(self, reason: str) -> "Finding":
        what = self.message.partition(_ONLY_LIKELY)[0]
        return replace(self, severity="info", message=f"{what} ({reason})")

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "key": self.key, "basis": self.basis}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Finding":
        return cls(data["severity"], data["code"], data["file"], data["tensor"], data["message"])


def _advised(code: str, message: str) -> str:
    return f"{message} {ADVICE[code]}" if code in ADVICE else message


def error(code: str, file: str | None, message: str, tensor: str | None = None) -> Finding:
    if BASIS.get(code) == "plausibility":
        message += _ONLY_LIKELY
    return Finding("error", code, file, tensor, _advised(code, message))


def warning(code: str, file: str | None, message: str, tensor: str | None = None) -> Finding:
    return Finding("warning", code, file, tensor, _advised(code, message))


def note(code: str, file: str | None, message: str, tensor: str | None = None) -> Finding:
    return Finding("info", code, file, tensor, message)


def storage_finding(problem: StorageError, file: str | None = None) -> Finding:
    codes = {NotFound: "not_found", OutsideRoots: "outside_roots"}
    return warning(codes.get(type(problem), "unreachable"), file, f"{problem}.")


@dataclass(frozen=True)
class CheckedFile:
    """A file as it was read."""

    path: str
    size: int
    digest: str
    version: str
    modified_at: float


@dataclass
class Report:
    uri: str
    format: str = "unknown"
    findings: list[Finding] = field(default_factory=list)
    files: list[CheckedFile] = field(default_factory=list)
    step: int | None = None  # As the checkpoint itself records it.
    tensor_count: int = 0
    profile: dict[str, Any] | None = None  # Plain JSON; pass it as the next `baseline`.

    @property
    def status(self) -> Status:
        """Proven damage outranks a file that could not be read."""
        if any(finding.severity == "error" for finding in self.findings):
            return "corrupt"
        if any(finding.code in UNREACHABLE_CODES for finding in self.findings):
            return "unreachable"
        return "verified"

    @property
    def gone(self) -> bool:
        """The storage answered, and none of the checkpoint is there."""
        return any(finding.code == "not_found" for finding in self.findings)

    @property
    def resume_lacks(self) -> list[str]:
        """Which of `optimizer`, `scheduler`, `rng` and `data_position` were not saved."""
        prefix = "resume_no_"
        return [f.code.removeprefix(prefix) for f in self.findings if f.code.startswith(prefix)]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the profile."""
        return {
            "version": _VERSION,
            "uri": self.uri,
            "status": self.status,
            "format": self.format,
            "step": self.step,
            "tensor_count": self.tensor_count,
            "findings": [finding.to_dict() for finding in self.findings],
            "files": [asdict(file) for file in self.files],
        }
