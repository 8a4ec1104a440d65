"""One row of a table of incidents, as an incident."""

import json
import re
import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, cast

from django.core.exceptions import ValidationError
from django.utils import timezone
from rest_framework import serializers

from kb.fleet.budgets import TIMES
from kb.fleet.inventory import node_names
from kb.importers.base import quote
from kb.importers.causes import cause_from_words
from kb.importers.columns import DURATIONS, FLAG_COLUMNS, PLACE_COLUMNS, STILL_DOWN, TEXT_COLUMNS
from kb.importers.mapping import OTHER
from kb.importers.row_times import RowTimes, read_times
from kb.importers.tables import ZONE_SLACK, TimeReader, key_of
from kb.incidents import PastIncident
from kb.incidents.history import REPAIR_UNKNOWN
from kb.incidents.rules import MAX_TITLE_LENGTH, check_incident, clean_title
from kb.models.incident import Incident
from trainkeep.causes import CAUSES
from trainkeep_site.core.api.fields import MAX_STEP, Document
from trainkeep_site.core.names import MAX_NAME_LENGTH, check_name
from trainkeep_site.core.text import clean_text, storable

_NOTHING = frozenset({"-", "--", "—", "n/a", "#n/a", "na", "none", "null", "nan"})
_NO_NODE = frozenset({"?", "all", "all nodes", "multiple", "several", "various", "tbd", "unknown"})
_AND = re.compile(r"(?i)\sand\s|[&/+]")
_FLAGS = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "n", "0"), False
)
_CHOICES = {
    column: {key_of(word): value for value, label in choices for word in (value, str(label))}
    for column, choices in (
        ("kind", Incident.Kind.choices),
        ("status", Incident.Status.choices),
        ("source", Incident.Source.choices),
        ("remedy", Incident.Remedy.choices),
    )
}
_STATUS_WORDS = {
    "resolved": "closed done fixed recovered completed complete finished ended solved repaired "
    "replaced restored mitigated 已解决 已恢复 已完成 已关闭",
    "open": "new ongoing inprogress investigating active pending waiting onhold monitoring "
    "inrepair reopened unresolved 处理中 未解决",
    "dismissed": "cancelled canceled falsealarm falsepositive invalid duplicate rejected 误报",
}
_CHOICES["status"] |= {w: status for status, words in _STATUS_WORDS.items() for w in words.split()}
_CHOICES["kind"] |= {"maintenance": "planned", "scheduled": "planned", "failure": "unplanned"}
# Many sheets have one column for both why a node failed and that it was only serviced.
_PLANNED = re.compile(r"(?i)(?:planned|scheduled|maintenance)\b|计划内|计划维护")
_DOCUMENT = Document(max_bytes=2**20)
_CHOSEN = frozenset({*_CHOICES, *FLAG_COLUMNS})
_PLANNED_AHEAD = timedelta(days=366)
_LENGTHS = {field.name: field.max_length for field in Incident._meta.concrete_fields}
_DEFAULTS = {field.attname: field.get_default() for field in Incident._meta.concrete_fields}
# Enough of an incident to be checked.
_Unsaved = type("_Unsaved", (SimpleNamespace,), _DEFAULTS)


@dataclass(slots=True)
class ReadRow:
    """It holds plain values: half a million model instances would take a gigabyte."""

    line: int
    # The incident's fields, where they are not the defaults.
    values: dict[str, Any]
    nodes: dict[str, datetime | None]
    fleet: str
    run: str
    # What the file calls it: a UUID, a ticket number, or nothing.
    given_id: str
    # Its word for the cause, if that is not one of ours.
    foreign_cause: str
    # The rack and the switch of its nodes, as far as it names them.
    places: dict[str, str] | None = None
    has_own_id: bool = False
    down_until: dict[str, datetime | None] | None = None

    def record(self) -> PastIncident:
        # By position, which spares Django working out each default again.
        values: dict[str, Any] = _DEFAULTS | {"details": {}} | self.values
        incident = Incident(*values.values())  # type: ignore[misc]
        if "created_at" not in self.values:
            incident.created_at = timezone.now()
        record = PastIncident(incident, self.nodes, run=self.run, has_own_id=self.has_own_id)
        record.down_until = self.down_until or {}
        return record


def read_row(line: int, cells: dict[str, str], reader: TimeReader) -> tuple[ReadRow, RowTimes]:
    # Other systems have a `created_at` too, but not this flag, which an export always fills.
    is_export = "created_at" in cells and "timeout_only" in cells

    def name(column: str) -> str:
        text = cells.get(column, "")
        # Only in our own exports can `none` be a name.
        return "" if text and not is_export and text.casefold() in _NOTHING else text

    cause, foreign = _cause(cells.get("cause", "unknown"))
    title = cells.get("title", "").strip() or (foreign or CAUSES[cause])[:MAX_TITLE_LENGTH]
    found = read_times(cells, reader)
    values: dict[str, Any] = {"title": clean_title(title), "cause": cause, "source": "import"}
    values |= found.times
    if _PLANNED.match(foreign):
        values["kind"] = Incident.Kind.PLANNED
    if details := _details(cells, foreign, found):
        values["details"] = details
    for column in cells:
        if column in TEXT_COLUMNS:
            values[column] = clean_text(cells[column], column, _LENGTHS[column] or 100_000)
        elif column in _CHOSEN and name(column):
            _choose(values, column, cells[column], is_export)
        elif column == "step":
            values[column] = _step(name(column))
        elif column in ("attempt_id", "merged_into"):
            values[column.removesuffix("_id") + "_id"] = _uuid(name(column), column)
        elif column == "budgets":
            values[column] = _budgets(cells[column])
    check_incident(cast(Incident, _Unsaved(**values)))

    hosts = "" if name("nodes").casefold() in _NO_NODE and not is_export else name("nodes")
    began, back = values["occurred_at"], dict.fromkeys(_nodes(hosts), values.get("recovered_at"))
    nodes = _node_times("cleared_at", cells, back, began, reader)
    if not is_export:
        _check_past(values, nodes, reader)
    if found.is_over:
        values.setdefault("status", Incident.Status.RESOLVED)
    over = values.get("status") == "resolved" and "recovered_at" not in values
    if over and nodes and "cleared_at" not in cells:
        values.setdefault("details", {})[REPAIR_UNKNOWN] = True
        nodes = dict.fromkeys(nodes, began)
    fleet, run = (name(column) and check_name(name(column), column) for column in ("fleet", "run"))
    row = ReadRow(line, values, nodes, fleet, run, name("id"), foreign)
    row.places = {one: _place(name(one), one) for one in PLACE_COLUMNS if name(one)} or None
    if "down_until" in cells:
        row.down_until = _node_times("down_until", cells, dict.fromkeys(nodes), began, reader)
    return row, found


@lru_cache(maxsize=4_096)
def _cause(written: str) -> tuple[str, str]:
    """Our cause, and the file's own word for it if that is another."""
    cause = written if written in CAUSES else cause_from_words(written)
    return cause, "" if key_of(written) in (key_of(cause), key_of(CAUSES[cause])) else written


def _nodes(hosts: str) -> list[str]:
    # Most rows name one node, which needs no expanding.
    is_one = hosts.isascii() and hosts.isalnum() and len(hosts) <= MAX_NAME_LENGTH
    return [hosts] if is_one else node_names(_AND.sub(",", hosts))


def _place(text: str, column: str) -> str:
    return clean_text(" ".join(storable(text).split()), column, MAX_NAME_LENGTH)


def _check_past(
    values: dict[str, Any], nodes: dict[str, datetime | None], reader: TimeReader
) -> None:
    slack = _PLANNED_AHEAD if values.get("kind") == "planned" else ZONE_SLACK
    for column in TIMES:
        reader.check_past(values.get(column), column, slack)
    for time in nodes.values():
        reader.check_past(time, "cleared_at", slack)


def _choose(values: dict[str, Any], column: str, text: str, is_export: bool) -> None:
    choices: dict[str, Any] = _FLAGS if column in FLAG_COLUMNS else _CHOICES[column]
    # The metrics read a row by its source, so a sheet's "Alert" must not pass for a live one.
    if key_of(text) in choices and (is_export or column != "source"):
        values[column] = choices[key_of(text)]
    elif column in ("source", "remedy"):
        # Other systems have columns of these names too, with words of their own.
        values.setdefault("details", {})[column] = text[:1000]
    else:
        allowed = ", ".join(dict.fromkeys(str(value).lower() for value in choices.values()))
        raise ValidationError({column: f"{quote(text)} is not one of: {allowed}."})


def _step(text: str) -> int | None:
    if not text:
        return None
    if re.fullmatch(r"\d(?:\.\d{1,15})?[eE]\+?\d\d?", text) and float(text).is_integer():
        text = f"{float(text):.0f}"
    grouped = re.fullmatch(r"\d{1,3}([,.'’_\s])\d{3}(?:\1\d{3})*", text)
    digits = re.sub(r"\D", "", text) if grouped else re.sub(r"[.,]0{1,2}$", "", text)
    if not (digits.isdecimal() and len(digits) < 20 and int(digits) <= MAX_STEP):
        raise ValidationError({"step": f"{quote(text)} is not a whole number, 0 or more."})
    return int(digits)


def _uuid(text: str, column: str) -> uuid.UUID | None:
    try:
        return uuid.UUID(text) if text else None
    except ValueError:
        raise ValidationError({column: f"{quote(text)} is not a UUID."}) from None


def _object(text: str, column: str) -> dict[str, Any]:
    try:
        return _DOCUMENT.to_internal_value(json.loads(text)) if text else {}
    except (ValueError, RecursionError, serializers.ValidationError):
        raise ValidationError(
            {column: f"{quote(text)} is not a JSON object we can store."}
        ) from None


def _budgets(text: str) -> dict[str, Any]:
    budgets = _object(text, "budgets")
    if not all(value is None or type(value) in (int, float) for value in budgets.values()):
        raise ValidationError({"budgets": "Expected the seconds allowed for each phase."})
    return {phase: seconds for phase, seconds in budgets.items() if seconds is not None}


def _details(cells: dict[str, str], foreign_cause: str, found: RowTimes) -> dict[str, Any]:
    text = cells.get("details", "")
    details = _object(text, "details") if text[:1] in ("", "{") else {"details": text}
    kept = {
        name.removeprefix(OTHER): cell for name, cell in cells.items() if name.startswith(OTHER)
    }
    if found.has_unclear_duration:
        kept["duration"] = next(cells[name] for name in DURATIONS if name in cells)
    if foreign_cause:
        kept["cause_as_written"] = foreign_cause
    return {name: cell[:10_000] for name, cell in kept.items()} | details


def _node_times(
    column: str,
    cells: dict[str, str],
    defaults: dict[str, datetime | None],
    occurred_at: datetime,
    reader: TimeReader,
) -> dict[str, datetime | None]:
    """Each node's time, from one time for all, or from `gpu1=TIME; gpu[2-3]=down`."""
    times = dict(defaults)
    for part in filter(str.strip, cells.get(column, "").split(";")):
        hosts, _, written = (piece.strip() for piece in part.rpartition("="))
        is_down = written.casefold() == STILL_DOWN
        time = None if is_down else reader.read(written, column)
        if time and time < occurred_at:
            raise ValidationError({column: "Cannot be before occurred_at."})
        for node in node_names(hosts, column) if hosts else defaults:
            if node not in defaults:
                raise ValidationError({column: f"{node} is not one of the row's nodes."})
            times[node] = None if is_down else time or defaults[node]
    return times
