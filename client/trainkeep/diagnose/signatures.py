"""Signatures: which lines mean what. Patterns run on RE2, in time linear in the log."""

import os
import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import re2

from trainkeep.causes import CAUSES, HARDWARE_CAUSES
from trainkeep.errors import TrainkeepError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
RULES = Path(__file__).with_name("rules")
MAX_PATTERN_LENGTH = 4000
# RE2 does at most this many steps for a byte of log.
_MAX_PROGRAM_SIZE = 4000
PATTERN_MEMORY = 2**21

# Where several signatures match one line, the one whose role comes first here wins.
ROLES = (
    "benign",  # Looks alarming, and means nothing.
    "recovery",  # Ends the signatures that it `clears`.
    "fault",  # Names a cause.
    "timeout",  # A collective gave up waiting: any other cause explains it.
    "symptom",  # Names a cause, unless one that it is `explained_by` is in the log too.
    "warning",  # Need not stop a job. Explains symptoms, and is the cause if nothing failed.
    "notice",  # Explains symptoms, but alone is not a fault.
    "echo",  # Follows any failure, so says only that there was one.
    "handled",  # The error on the same line was caught: it becomes a warning.
    "launch",  # Written once by each launch, so a second one begins another.
    "restart",  # The job was started again.
    "finish",  # The job ended well.
    "progress",  # A training step was done.
    "routine",  # Ordinary output of a healthy system.
)
_ROLES_WITH_CAUSE = frozenset({"fault", "timeout", "symptom", "warning", "notice"})


class SignatureError(TrainkeepError, ValueError):
    """A signature that is malformed, or whose pattern cannot be used."""


@dataclass(frozen=True)
class Signature:
    """A pattern for one line of a log (RE2 syntax, any letter case), and what that line means.

    The groups `(?P<node>...)` and `(?P<rank>...)` name who is at fault.
    """

    id: str
    pattern: str
    cause: str = "unknown"
    title: str = ""
    advice: str = ""
    role: str = "fault"
    # The line must not match this.
    unless: str = ""
    # The line must match this too, in any place.
    beside: str = ""
    # The line, or one shortly before it (as in a traceback), must match this.
    after: str = ""
    explained_by: tuple[str, ...] = ()
    clears: tuple[str, ...] = ()
    # Whether the machine that wrote the line is the one at fault; by default, for hardware.
    local: bool | None = None
    # Applies to a line only if no other signature matches it.
    fallback: bool = False
    # Also seen while a job is torn down, so it explains no failure that came before it.
    teardown: bool = False
    # Whether the line proves its cause; by default, for the role `fault`.
    sure: bool | None = None

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise SignatureError(f"role {self.role!r} is not one of {', '.join(ROLES)}")
        for cause in (self.cause, *self.explained_by):
            if cause not in CAUSES:
                raise SignatureError(f"cause {cause!r} is not one of {', '.join(CAUSES)}")

    @property
    def names_cause(self) -> bool:
        return self.role in _ROLES_WITH_CAUSE

    @property
    def blames_writer(self) -> bool:
        if self.local is None:
            return self.cause in HARDWARE_CAUSES or self.cause == "host_oom"
        return self.local

    @property
    def proves_cause(self) -> bool:
        if self.sure is None:
            return self.role == "fault" and not self.fallback and self.cause != "unknown"
        return self.sure

    def check(self) -> None:
        """Raise `SignatureError` unless every pattern is one that can be used."""
        for pattern in (self.pattern, *filter(None, (self.unless, self.beside, self.after))):
            if len(pattern) > MAX_PATTERN_LENGTH:
                raise SignatureError(f"the pattern is over {MAX_PATTERN_LENGTH:,} characters long")
            expression = compile_pattern(pattern)
            if expression.programsize > _MAX_PROGRAM_SIZE:
                raise SignatureError("the pattern is too complex: use .* for counts like .{0,500}")
            if expression.search(b""):
                raise SignatureError("the pattern matches an empty line, and so every log")


def engine_pattern(pattern: str) -> bytes:
    return b"(?m)" + pattern.encode(errors="replace")


def engine_options(memory: int) -> Any:
    options = re2.Options()
    options.case_sensitive = False
    options.never_nl = True
    options.log_errors = False
    options.max_mem = memory
    return options


@lru_cache(maxsize=2048)
def compile_pattern(pattern: str) -> Any:
    """Compile a signature's pattern, to search UTF-8 bytes with. A match stays in one line."""
    try:
        return re2.compile(engine_pattern(pattern), engine_options(PATTERN_MEMORY))
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").replace("(?m)", "")
        raise SignatureError(
            f"the pattern is not valid RE2, which has no look-around or back-references: {reason}"
        ) from None


def load_signatures(path: str | os.PathLike[str]) -> list[Signature]:
    """Read and check a TOML file of `[[signature]]` tables."""
    signatures = _read(Path(path))
    for signature in signatures:
        try:
            signature.check()
        except SignatureError as error:
            raise SignatureError(f"{path}: signature {signature.id}: {error}") from None
    return signatures


@cache
def builtin_signatures() -> tuple[Signature, ...]:
    """Return the signatures that come with trainkeep."""
    paths = sorted(RULES.glob("*.toml"))
    return tuple(signature for path in paths for signature in _read(path))


@cache
def advice_for(cause: str) -> str:
    """Return what to do about a cause, where a signature has nothing more exact to say."""
    return str(read_document(RULES.with_name("advice.toml"))["advice"][cause])


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise SignatureError(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SignatureError(f"{path} is not valid TOML: {error}") from None
    if document.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise SignatureError(f"{path} has version {document['version']}, not {FORMAT_VERSION}")
    return document


def _read(path: Path) -> list[Signature]:
    tables = read_document(path).get("signature")
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise SignatureError(f"{path} has no [[signature]] tables")
    signatures = []
    for number, table in enumerate(tables, 1):
        try:
            signatures.append(signature_from(table))
        except SignatureError as error:
            raise SignatureError(f"{path}: signature {table.get('id', number)}: {error}") from None
    return signatures


def signature_from(table: dict[str, Any]) -> Signature:
    fields: dict[str, Any] = {}
    for key, value in table.items():
        texts = value if isinstance(value, list) else [value]
        if key not in Signature.__dataclass_fields__:
            raise SignatureError(f"{key!r} is not a field of a signature")
        if key in ("local", "fallback", "teardown", "sure"):
            if not isinstance(value, bool):
                raise SignatureError(f"{key} must be true or false")
            fields[key] = value
        elif not all(isinstance(text, str) for text in texts):
            raise SignatureError(f"{key} must be text")
        else:
            fields[key] = tuple(texts) if key in ("explained_by", "clears") else "|".join(texts)
    if missing := {"id", "pattern"} - fields.keys():
        raise SignatureError(f"it lacks {' and '.join(sorted(missing))}")
    return Signature(**fields)
