"""One row of a table of incidents, as an incident."""

import json
import re
import uuid
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.core.exceptions import ValidationError
from rest_framework import serializers

from kb.fleet.inventory import node_names
from kb.importers.base import quote
from kb.importers.causes import cause_from_words
from kb.importers.columns import FLAG_COLUMNS, STILL_DOWN, TEXT_COLUMNS, TIME_COLUMNS
from kb.importers.storing import without_known_end
from kb.importers.tables import TimeReader, key_of
from kb.incidents import PastIncident
from kb.incidents.rules import MAX_TITLE_LENGTH, check_incident, clean_title
from kb.models.incident import Incident
from trainkeep.causes import CAUSES
from trainkeep_site.core.api.fields import MAX_STEP, Document
from trainkeep_site.core.names import check_name
from trainkeep_site.core.text import clean_text

# Marks a column that is none of ours. Its value is kept in the incident's details.
OTHER = "other:"

_NOTHING = frozenset({"-", "--", "—", "n/a", "#n/a", "na", "none", "null", "nan"})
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
_CHOICES["status"] |= dict.fromkeys(("closed", "done", "fixed", "recovered"), "resolved")
_CHOICES["status"] |= dict.fromkeys(("new", "ongoing", "inprogress", "investigating"), "open")
_CHOICES["kind"] |= {"maintenance": "planned", "scheduled": "planned", "failure": "unplanned"}
# Many sheets have one column for both why a node failed and that it was only serviced.
_PLANNED = re.compile(r"(?i)(?:planned|scheduled|maintenance)\b|计划内|计划维护")
_DOCUMENT = Document(max_bytes=2**20)


@dataclass
class ReadRow:
    line: int
    record: PastIncident
    fleet: str
    run: str
    # What the file calls it: a UUID, a ticket number, or nothing.
    given_id: str
    # Its word for the cause, if that is not one of ours.
    foreign_cause: str


def read_row(line: int, cells: dict[str, str], times: TimeReader) -> ReadRow:
    def name(column: str) -> str:
        text = cells.get(column, "")
        # Only in our own exports can `none` be a name.
        return "" if text.casefold() in _NOTHING and "created_at" not in cells else text

    written = cells.get("cause", "unknown")
    cause = written if written in CAUSES else cause_from_words(written)
    foreign = "" if key_of(written) in (key_of(cause), key_of(CAUSES[cause])) else written
    nodes = node_names(name("nodes"))
    title = cells.get("title", "").strip() or (foreign or CAUSES[cause])[:MAX_TITLE_LENGTH]
    incident = Incident(
        title=clean_title(title),
        cause=cause,
        kind=Incident.Kind.PLANNED if _PLANNED.match(foreign) else Incident.Kind.UNPLANNED,
        source=Incident.Source.IMPORT,
        step=_step(name("step")),
        attempt_id=_uuid(name("attempt_id"), "attempt_id"),
        merged_into_id=_uuid(name("merged_into"), "merged_into"),
        budgets=_budgets(cells.get("budgets", "")),
        details=_details(cells, foreign),
    )
    for column in cells.keys() & TIME_COLUMNS:
        if time := times.read(cells[column], column):
            setattr(incident, column, time)
    for column in cells.keys() & TEXT_COLUMNS:
        limit = Incident._meta.get_field(column).max_length or 100_000  # type: ignore[union-attr]
        setattr(incident, column, clean_text(cells[column], column, limit))
    for column in sorted(cells.keys() & {*_CHOICES, *FLAG_COLUMNS}):
        if name(column):
            _choose(incident, column, cells[column])
    check_incident(incident)

    record = PastIncident(incident, _cleared(cells.get("cleared_at", ""), nodes, incident, times))
    over = incident.status == Incident.Status.RESOLVED and not incident.recovered_at
    if over and "cleared_at" not in cells:
        record = without_known_end(incident, nodes)
    fleet, run = (name(column) and check_name(name(column), column) for column in ("fleet", "run"))
    return ReadRow(line, record, fleet, run, name("id"), foreign)


def _choose(incident: Incident, column: str, text: str) -> None:
    choices: dict[str, Any] = _FLAGS if column in FLAG_COLUMNS else _CHOICES[column]
    if key_of(text) in choices:
        setattr(incident, column, choices[key_of(text)])
    elif column in ("source", "remedy"):
        # Other systems have columns of these names too, with words of their own.
        incident.details[column] = text[:1000]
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


def _details(cells: dict[str, str], foreign_cause: str) -> dict[str, Any]:
    text = cells.get("details", "")
    details = _object(text, "details") if text[:1] in ("", "{") else {"details": text}
    kept = {
        name.removeprefix(OTHER): cell for name, cell in cells.items() if name.startswith(OTHER)
    }
    if foreign_cause:
        kept["cause_as_written"] = foreign_cause
    return {name: cell[:10_000] for name, cell in kept.items()} | details


def _cleared(
    text: str, nodes: list[str], incident: Incident, times: TimeReader
) -> dict[str, datetime | None]:
    """When each node was back: one time for all, or `gpu1=TIME; gpu[2-3]=down`."""
    cleared: dict[str, datetime | None] = dict.fromkeys(nodes, incident.recovered_at)
    for part in filter(str.strip, text.split(";")):
        hosts, _, written = (piece.strip() for piece in part.rpartition("="))
        down = written.casefold() == STILL_DOWN
        time = None if down else times.read(written, "cleared_at") or incident.recovered_at
        if time and time < incident.occurred_at:
            raise ValidationError({"cleared_at": "Cannot be before occurred_at."})
        for node in node_names(hosts, "cleared_at") if hosts else nodes:
            if node not in cleared:
                raise ValidationError({"cleared_at": f"{node} is not one of the row's nodes."})
            cleared[node] = time
    return cleared
