"""Tables of incidents: our own CSV and JSON exports, and other people's spreadsheets."""

import json
import re
import uuid
from collections import Counter, defaultdict
from dataclasses import replace
from datetime import UTC
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError

from kb.fleet.fleets import update_fleet
from kb.fleet.inventory import DEFAULT_FLEET, ensure_fleet, ensure_run
from kb.importers import columns
from kb.importers.base import Options, Outcome, Problems, Store, quote, record_id, refuse
from kb.importers.rows import OTHER, ReadRow, read_row
from kb.importers.storing import add_sample, extend_history, record_size, store_incidents
from kb.importers.tables import Row, TimeReader, find_table, key_of, named_rows
from kb.importers.text import decode, decode_table, json_document, json_records
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from trainkeep_site.core.text import counted, storable

OPTIONS = ("fleet", "nodes", "start", "zone", "dates", "encoding")
_UNIT = re.compile(r"\s*[(\[]([^()\[\]]{1,40})[)\]]\s*$")
_CLOCK_COLUMN = f"{OTHER}time"
_CLOCK = re.compile(r"(?i)\d\d?:\d\d[\d:.]*(?: ?[ap]m)?")


def read_csv(data: bytes, options: Options) -> Store:
    problems, outcome = Problems(), Outcome()
    text = decode_table(data, options, outcome)
    table = find_table(text, lambda name: _key(name) in columns.NAMES)
    if table is None:
        raise refuse(
            "No header row was found. It needs a column occurred_at, and may have: "
            f"{', '.join(columns.COLUMNS[:16])}."
        )
    rows = named_rows(table, list(_columns(table.header, outcome)), problems)
    for _, cells in rows:
        cells.update({name: columns.unescape_cell(cell) for name, cell in cells.items()})
    return _read(rows, _with_header_zone(table.header, options), problems, outcome)


def read_json(data: bytes, options: Options) -> Store:
    text = decode(data, options)
    document = json_document(text)
    envelope = document if isinstance(document, dict) and "incidents" in document else {}
    del document
    if envelope.get("version", columns.FORMAT_VERSION) != columns.FORMAT_VERSION:
        raise refuse(f"The export has version {quote(envelope['version'])}: upgrade trainkeep.")
    fleets = envelope.get("fleets", [])
    del envelope
    problems, outcome = Problems(), Outcome()
    records = json_records(text, "incidents")
    keys = list(dict.fromkeys(key for _, r in records if isinstance(r, dict) for key in r))
    names = dict(zip(keys, _columns(keys, outcome), strict=True)) if keys else {}
    rows: list[Row] = []
    for line, record in records:
        if isinstance(record, dict):
            cells = {names[key]: _cell(names[key], value) for key, value in record.items()}
            rows.append((line, {name: cell for name, cell in cells.items() if name and cell}))
        else:
            problems.add(line, "expected an incident, as a JSON object.")
    return _read(rows, options, problems, outcome, fleets)


def _key(name: str) -> str:
    return key_of(_UNIT.sub("", name[:200]))


def _with_header_zone(header: list[str], options: Options) -> Options:
    """Take the zone from a heading such as `Start (UTC+8)`."""
    timed = [
        name for name in header if columns.NAMES.get(_key(name), "?")[0] in columns.TIME_COLUMNS
    ]
    for unit in filter(None, map(_UNIT.search, timed)):
        if not options.zone and re.match(r"(?i)utc|gmt|[a-z]{2,3}t$|[a-z]{4,}/[a-z]{4}", unit[1]):
            return replace(options, zone=unit[1])
    return options


def _columns(header: list[str], outcome: Outcome) -> list[str | None]:
    """Our name for each column of the file."""
    chosen: dict[str, tuple[int, int]] = {}
    for index, name in enumerate(header):
        if known := columns.NAMES.get(_key(name)):
            column, rank = known
            if column in chosen and chosen[column][0] == rank:
                raise refuse(f"The header has the column {quote(name)} twice.")
            chosen[column] = min(chosen.get(column, (rank, index)), (rank, index))
    if "occurred_at" not in chosen:
        raise refuse(
            "No column says when each incident occurred: name one occurred_at. "
            f"The header has: {', '.join(map(quote, filter(None, header[:30])))}."
        )
    ours = {index: column for column, (_, index) in chosen.items()}
    renamed = [
        f"{header[i]} as {c}" for i, c in sorted(ours.items()) if _key(header[i]) != key_of(c)
    ]
    if renamed:
        outcome.notes.append(f"Columns were mapped as follows: {', '.join(renamed)}.")
    if _key(header[chosen["occurred_at"][1]]) == "date":
        ours |= {index: _CLOCK_COLUMN for index, name in enumerate(header) if _key(name) == "time"}
    others = {i: storable(name[:100]) for i, name in enumerate(header) if name and i not in ours}
    if others:
        kept = ", ".join(list(others.values())[:30])
        outcome.notes.append(f"Other columns are kept in each incident's details: {kept}.")
    return [ours.get(i) or (OTHER + others[i] if i in others else None) for i in range(len(header))]


def _cell(column: str | None, value: Any) -> str:
    if value is None or value == {}:
        return ""
    if column == "nodes" and isinstance(value, list):
        value = ",".join(map(str, value))
    elif column == "cleared_at" and isinstance(value, dict):
        value = ";".join(f"{node}={time or columns.STILL_DOWN}" for node, time in value.items())
    return storable(value if isinstance(value, str) else json.dumps(value)).strip()


def _read(
    rows: list[Row], options: Options, problems: Problems, outcome: Outcome, fleets: Any = ()
) -> Store:
    for _, cells in rows:
        _join_date_and_clocks(cells)
    written = (cells[name] for _, cells in rows for name in cells.keys() & columns.TIME_COLUMNS)
    times = TimeReader(options, written)
    read: dict[uuid.UUID, tuple[ReadRow, dict[str, str]]] = {}
    for line, cells in rows:
        with problems.at(line):
            row = read_row(line, cells, times)
            row.fleet = options.fleet or row.fleet or DEFAULT_FLEET
            if not _add(read, row, cells):
                outcome.skipped["repeated rows"] += 1
    problems.raise_if_any()
    accepted = [row for row, _ in read.values()]
    outcome.summary = f"{counted(len(accepted), 'incident')}."
    _note_assumptions(accepted, rows, options, outcome)
    return partial(_store, accepted, fleets, options, outcome)


def _join_date_and_clocks(cells: dict[str, str]) -> None:
    """Many sheets have one column for the day, and give only the time of day in the others."""
    dates = (cell for name, cell in cells.items() if name.lower() == f"{OTHER}date")
    day = next(dates, cells.get("occurred_at"))
    if _CLOCK_COLUMN in cells and "occurred_at" in cells:
        cells["occurred_at"] += f" {cells.pop(_CLOCK_COLUMN)}"
    if day is None or ":" in day:
        return
    for name in cells.keys() & columns.TIME_COLUMNS:
        if _CLOCK.fullmatch(cells[name]):
            cells[name] = f"{day} {cells[name]}"


def _store(
    accepted: list[ReadRow], fleets: Any, options: Options, outcome: Outcome, actor: str
) -> Outcome:
    _drop_absent_merge_targets(accepted)
    by_fleet: dict[str, list[ReadRow]] = defaultdict(list)
    for row in accepted:
        by_fleet[row.fleet].append(row)
        add_sample(outcome, row.line, row.record, row.run)
    if options.nodes and len(by_fleet) > 1:
        raise ValidationError(
            {"nodes": "The file has several fleets, and this is the size of one."}
        )
    if not options.fleet:
        _restore_fleets(fleets, TimeReader(options, ()), outcome)
    for name, own in by_fleet.items():
        _store_fleet(ensure_fleet(name), own, options, outcome, actor)
    return outcome


def _add(
    read: dict[uuid.UUID, tuple[ReadRow, dict[str, str]]], row: ReadRow, cells: dict[str, str]
) -> bool:
    """Give a row its id and keep it. Returns False for a repeat of an earlier row."""
    incident = row.record.incident
    if row.given_id:
        try:
            incident.id = uuid.UUID(row.given_id)
        except ValueError:
            incident.id = record_id("table", row.fleet, row.given_id)
            incident.details["id"] = row.given_id[:200]
        if incident.id in read and read[incident.id][1] != cells:
            other = read[incident.id][0].line
            raise ValidationError({"id": f"Line {other} has the same id and other values."})
    else:
        when = incident.occurred_at.astimezone(UTC).isoformat()
        marks = (row.fleet, when, incident.title.casefold(), row.run, sorted(row.record.nodes))
        # Rows that differ only in other columns are different incidents.
        for ordinal in range(1000):
            incident.id = record_id("table", *marks, ordinal)
            if incident.id not in read or read[incident.id][1] == cells:
                break
        else:
            raise ValidationError({"id": "1,000 rows have this title and time. Give each an id."})
    return read.setdefault(incident.id, (row, cells))[0] is row


def _note_assumptions(
    accepted: list[ReadRow], rows: list[Row], options: Options, outcome: Outcome
) -> None:
    zoneless = (not re.search(r"[Z+]|:\d\d ?-\d|UTC", cells["occurred_at"]) for _, cells in rows)
    if not options.zone and any(zoneless):
        outcome.notes.append("Times with no zone were read as UTC. The option zone changes that.")
    guessed = Counter((row.foreign_cause, row.record.incident.cause) for row in accepted)
    if shown := [f"{quote(word)} as {cause}" for (word, cause), _ in guessed.most_common() if word]:
        outcome.notes.append(f"Causes were mapped as follows: {', '.join(shown[:20])}.")
    incidents = [row.record.incident for row in accepted]
    if unended := sum(i.status == Incident.Status.OPEN and not i.recovered_at for i in incidents):
        outcome.notes.append(
            f"Still open, with their nodes counted as down: {counted(unended, 'incident')}. "
            "To close one, give it recovered_at, or the status resolved."
        )


def _drop_absent_merge_targets(rows: list[ReadRow]) -> None:
    """Keep a link only from a merged incident to one that is not, so that none can loop."""
    incidents = {row.record.incident.id: row.record.incident for row in rows}
    links = {key: one.merged_into_id for key, one in incidents.items() if one.merged_into_id}
    for key, target in links.items():
        for _ in range(100):
            target = links.get(target, target)
        known = target in incidents or Incident.objects.filter(id=target).exists()
        sound = known and target not in links and incidents[key].status == Incident.Status.MERGED
        incidents[key].merged_into_id = target if sound else None


def _restore_fleets(fleets: Any, times: TimeReader, outcome: Outcome) -> None:
    """Give fleets that are new here the sizes that an export has for them."""
    try:
        for described in fleets:
            if Fleet.objects.filter(name=described["name"]).exists():
                continue
            fleet = ensure_fleet(described["name"])
            fleet.demo = described.get("demo") is True
            fleet.save()
            update_fleet(fleet, gpus_per_node=_whole(described["gpus_per_node"]))
            if ends_at := times.read(described["history_ends_at"] or "", "history_ends_at"):
                extend_history(fleet, ends_at)
            for size in described["sizes"]:
                if since := times.read(size["since"], "since"):
                    record_size(fleet, since, _whole(size["nodes"]), outcome)
    except (AttributeError, KeyError, TypeError, ValueError, ValidationError) as error:
        raise refuse(f"The export's list of fleets is damaged: {error!r}.") from error


def _whole(number: Any) -> int:
    if type(number) is not int:
        raise ValueError(f"{quote(number)} is not a whole number")
    return number


def _store_fleet(
    fleet: Fleet, rows: list[ReadRow], options: Options, outcome: Outcome, actor: str
) -> None:
    runs: dict[str, Run] = {}
    for row in rows:
        if not row.run:
            continue
        run = runs[row.run] = runs.get(row.run) or ensure_run(row.run, fleet)
        if run.fleet_id != fleet.id:
            raise refuse(
                f"Line {row.line}: the run {run.name} is in the fleet {run.fleet.name}, "
                f"not {fleet.name}. Name that fleet in a column or in the option fleet."
            )
        row.record.incident.run = run
    if options.nodes:
        since = options.time("start") or min(row.record.incident.occurred_at for row in rows)
        record_size(fleet, since, options.nodes, outcome)
    elif options.start:
        raise ValidationError({"nodes": "Give the fleet's size together with its start."})
    store_incidents(fleet, [row.record for row in rows], outcome, actor)
