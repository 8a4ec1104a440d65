"""What every importer is given, and what it answers."""

import hashlib
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta, tzinfo
from typing import Any

from django.core.exceptions import ValidationError

from kb.fleet.fleets import MAX_SIZE
from trainkeep.diagnose import LogError
from trainkeep.diagnose.reading import find_encoding
from trainkeep.diagnose.secrets import mask_secrets
from trainkeep.errors import TrainkeepError
from trainkeep.times import TimeError, parse_time, parse_zone

MAX_FILE_BYTES = 256 * 2**20
MAX_ROWS = 500_000
MAX_PROBLEMS = 20
SAMPLE_ROWS = 20


@dataclass(frozen=True)
class Options:
    """What a file does not say about itself. Each importer uses some of these."""

    fleet: str = ""
    # The fleet's size.
    nodes: int | None = None
    # The time that the file covers. By default from its first event to its last.
    start: str = ""
    end: str = ""
    # What a table's columns hold, each as `HEADING=FIELD`, and which sheet of a workbook it is.
    column: Sequence[str] = ()
    sheet: str = ""
    # Without it, that of a table is detected, and a log or JSON is read as UTF-8.
    encoding: str = ""
    # For times that name no zone.
    zone: str = ""
    # `day-first` or `month-first`, for dates such as 01/02/2024.
    dates: str = ""
    # What makes Slurm jobs one run: the same `job` id, or the same `name`.
    runs: str = ""
    # Whose kernel log it is, and when that machine booted.
    node: str = ""
    boot: str = ""

    def __post_init__(self) -> None:
        if self.nodes is not None and not 1 <= self.nodes <= MAX_SIZE:
            raise ValidationError({"nodes": f"A fleet has between 1 and {MAX_SIZE:,} nodes."})
        if self.dates not in ("", "day-first", "month-first"):
            raise ValidationError({"dates": "Must be day-first or month-first."})
        if self.runs not in ("", "job", "name"):
            raise ValidationError({"runs": "Must be job or name."})
        try:
            find_encoding(self.encoding)
        except LogError as error:
            raise ValidationError({"encoding": f"{error}."}) from error

    def given(self) -> dict[str, Any]:
        """Those that are set, as JSON."""
        values = asdict(self) | {"column": list(self.column)}
        return {name: value for name, value in values.items() if value}

    @property
    def tzinfo(self) -> tzinfo:
        try:
            return parse_zone(self.zone)
        except TimeError as error:
            raise ValidationError({"zone": f"{error}."}) from error

    @property
    def day_first(self) -> bool | None:
        return self.dates == "day-first" if self.dates else None

    def time(self, name: str) -> datetime | None:
        """The option `start`, `end` or `boot`, if it was given. An end includes its whole day."""
        text = getattr(self, name)
        try:
            zone, order = self.tzinfo, self.day_first
            time = parse_time(text, zone, day_first=order, relative=False) if text else None
        except TimeError as error:
            raise ValidationError({name: f"{error}."}) from error
        if time and name == "end" and not re.search(r"(?i):|\d{9}|\d ?[ap]m|noon|midnight", text):
            return (time.astimezone(zone) + timedelta(days=1)).astimezone(time.tzinfo)
        return time


@dataclass(frozen=True)
class SampleRow:
    """A record as it was understood, for a person to compare with the file."""

    line: int
    at: datetime
    title: str
    # An incident's cause, or why an attempt ended.
    cause: str
    run: str
    nodes: str
    ended_at: datetime | None = None


@dataclass(frozen=True)
class Column:
    """A column of a table, and the field that it was read as."""

    heading: str
    field: str
    example: str


@dataclass
class Tally:
    created: int = 0
    updated: int = 0
    unchanged: int = 0


@dataclass
class Outcome:
    """What an import did or, in a preview, would do."""

    # Of the import's record. None where it stored nothing.
    id: int | None = field(default=None, kw_only=True)
    # One sentence on what the file holds.
    summary: str = ""
    fleets: list[str] = field(default_factory=list)
    incidents: Tally = field(default_factory=Tally)
    attempts: Tally = field(default_factory=Tally)
    # How many rows were left out, by reason.
    skipped: Counter[str] = field(default_factory=Counter)
    # What was assumed, and what the file could not tell.
    notes: list[str] = field(default_factory=list)
    # Why rows will not count, or may be wrong.
    warnings: list[str] = field(default_factory=list)
    # The first corrections of incidents that were on record.
    corrections: list[str] = field(default_factory=list)
    # The import whose place it takes, and how many of that one's records go.
    replaces: int | None = None
    removed: int = 0
    columns: list[Column] = field(default_factory=list)
    sample: list[SampleRow] = field(default_factory=list)
    preview: bool = False

    def to_dict(self) -> dict[str, Any]:
        return asdict(replace(self, skipped=Counter())) | {"skipped": dict(self.skipped)}


class Problems:
    """The bad rows of a file, gathered so that they can be fixed in one go."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    def add(self, line: int, message: str) -> None:
        self._messages.append(f"Line {line}: {message}")
        if len(self._messages) >= MAX_PROBLEMS:
            self._messages.append(f"Stopped after {MAX_PROBLEMS} problems.")
            self.raise_if_any()

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Note what the block raises as a problem of this line, and go on."""
        try:
            yield
        except ValidationError as error:
            if "file" in error.message_dict:
                raise
            for name, messages in error.message_dict.items():
                self.add(line, f"{name}: {' '.join(messages)}")
        except TrainkeepError as error:
            self.add(line, f"{error}.")

    def raise_if_any(self) -> None:
        if self._messages:
            raise ValidationError({"file": self._messages})


def refuse(message: str) -> ValidationError:
    return ValidationError({"file": message})


def unreadable(error: LogError) -> ValidationError:
    return refuse(f"{str(error).replace('the log', 'The file', 1)}.")


def record_id(*parts: object) -> uuid.UUID:
    """Derive a record's id from these values.

    Changing the derivation would make every record import again as new.
    """
    digest = hashlib.sha256("\x1f".join(map(str, parts)).encode(errors="replace")).digest()
    return uuid.UUID(bytes=digest[:16], version=5)


def quote(text: object) -> str:
    # Masked first, as a secret that is cut short would no longer be recognised.
    shown = mask_secrets(str(text)[:1_000])
    return repr(shown if len(shown) <= 60 else f"{shown[:57]}...")
