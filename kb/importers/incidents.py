"""Tables of incidents: our own CSV and JSON exports, and other people's spreadsheets."""

import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, tzinfo

from django.core.exceptions import ValidationError

from kb.fleet.budgets import TIMES
from kb.fleet.inventory import DEFAULT_FLEET
from kb.importers.base import SAMPLE_ROWS, Options, Problems, record_id, refuse
from kb.importers.cautions import Cautions
from kb.importers.columns import TIME_COLUMNS
from kb.importers.editions import earlier_editions
from kb.importers.exported_fleets import restore_fleets
from kb.importers.mapping import SECOND
from kb.importers.rows import ReadRow, read_row
from kb.importers.sheets import Rows, json_rows, table_rows
from kb.importers.staging import Staging
from kb.importers.storing import add_sample
from kb.importers.tables import TimeReader
from kb.incidents import PastIncident
from kb.models.fleet import Fleet, NodeAlias
from kb.models.incident import Incident
from kb.models.run import Run
from trainkeep_site.core.batches import batched
from trainkeep_site.core.text import counted

OPTIONS = ("fleet", "nodes", "start", "end", "zone", "dates", "encoding", "column")
TABLE_OPTIONS = (*OPTIONS, "sheet")
# Of the whole, for the progress.
_READING = 0.25


def read_table(data: bytes, options: Options, staging: Staging) -> None:
    _import(table_rows(data, options, staging.outcome), staging)


def read_json(data: bytes, options: Options, staging: Staging) -> None:
    _import(json_rows(data, options, staging.outcome), staging)


def _import(file: Rows, staging: Staging) -> None:
    rows = _read_as_before(file, staging)
    options, outcome = file.options, staging.outcome
    outcome.summary = f"{counted(len(rows), 'incident')}."
    for row in rows[:SAMPLE_ROWS]:
        add_sample(outcome, row.line, row.record(), row.run)
    by_fleet: dict[str, list[ReadRow]] = defaultdict(list)
    for row in rows:
        by_fleet[row.fleet].append(row)
    if options.nodes and len(by_fleet) > 1:
        raise ValidationError(
            {"nodes": "The file has several fleets, and this is the size of one."}
        )
    _check_runs(rows)
    _drop_absent_merge_targets(rows)
    times = TimeReader(options, ())
    last = {name: _last_event(own) for name, own in by_fleet.items()}
    covered = set() if options.fleet else restore_fleets(file.fleets, last, times, staging)
    if not rows and options.start and options.end:
        by_fleet[options.fleet] = []  # A month without a fault is a record too.
    for name, own in by_fleet.items():
        _describe_fleet(staging.fleet(name), own, options, staging, has_spans=name in covered)
    _place_nodes(rows, staging)

    done = 0

    def records(some: list[ReadRow]) -> Iterator[PastIncident]:
        nonlocal done
        for row in some:
            done += 1
            staging.report(_READING + (1 - _READING) * done / len(rows))
            yield row.record()

    # Those that were merged come last, as they point to the others.
    for is_merged in (False, True):
        for name, own in by_fleet.items():
            some = [row for row in own if bool(row.values.get("merged_into_id")) == is_merged]
            staging.add_incidents(staging.fleet(name), records(some))


def _read_as_before(file: Rows, staging: Staging) -> list[ReadRow]:
    """A later edition of a table is in the zone of the earlier ones, unless it is given another."""
    rows, cautions = _read(file, staging)
    if not staging.source.replaces:
        staging.matcher.editions = editions = earlier_editions(rows)
        is_unsaid = cautions.has_zoneless_times and not file.options.zone and staging.corrects
        if editions.zone and is_unsaid:
            file.options = replace(file.options, zone=editions.zone)
            staging.source.options = staging.source.options | {"zone": editions.zone}
            staging.outcome.notes.append(
                f"Times were read in {editions.zone}, as when these rows were imported before."
            )
            del staging.outcome.skipped["repeated rows"], rows
            rows, cautions = _read(file, staging)
    cautions.report(staging.outcome)
    return rows


def _read(file: Rows, staging: Staging) -> tuple[list[ReadRow], Cautions]:
    options, problems = file.options, Problems()
    written = (
        cell
        for _, cells in file.read(Problems())
        for name, cell in cells.items()
        if name.removesuffix(SECOND) in TIME_COLUMNS
    )
    times, cautions = TimeReader(options, written), Cautions(options)
    read: dict[uuid.UUID, tuple[ReadRow, int]] = {}
    for line, cells in file.read(problems):
        staging.report(_READING * min(line / (file.lines + 1), 1))
        with problems.at(line):
            row, found = read_row(line, cells, times)
            row.fleet = options.fleet or row.fleet or DEFAULT_FLEET
            zone = UTC if found.has_own_zone else times.zone
            if _add(read, row, hash(frozenset(cells.items())), zone):
                cautions.see(row, found)
            else:
                staging.outcome.skipped["repeated rows"] += 1
    problems.raise_if_any()
    return [row for row, _ in read.values()], cautions


def _add(
    read: dict[uuid.UUID, tuple[ReadRow, int]], row: ReadRow, cells: int, zone: tzinfo
) -> bool:
    """Give a row its id and keep it. Returns False for a repeat of an earlier row."""
    if row.given_id:
        try:
            key, row.has_own_id = uuid.UUID(row.given_id), True
        except ValueError:
            key = record_id("table", row.fleet, row.given_id)
            row.values.setdefault("details", {})["id"] = row.given_id[:200]
        if key in read and read[key][1] != cells:
            other = read[key][0].line
            raise ValidationError({"id": f"Line {other} has the same id and other values."})
    else:
        # The time as it was written, so that the row is recognised when its zone is corrected.
        when = row.values["occurred_at"].astimezone(zone).replace(tzinfo=UTC).isoformat()
        marks = (row.fleet, when, row.values["title"].casefold(), row.run, sorted(row.nodes))
        # Rows that differ only in other columns are different incidents.
        for ordinal in range(1000):
            key = record_id("table", *marks, ordinal)
            if key not in read or read[key][1] == cells:
                break
        else:
            raise ValidationError({"id": "1,000 rows have this title and time. Give each an id."})
    row.values["id"] = key
    return read.setdefault(key, (row, cells))[0] is row


def _check_runs(rows: list[ReadRow]) -> None:
    fleets: dict[str, str] = {}
    for names in batched({row.run for row in rows if row.run}):
        fleets.update(Run.objects.filter(name__in=names).values_list("name", "fleet__name"))
    for row in rows:
        if row.run and (fleet := fleets.setdefault(row.run, row.fleet)) != row.fleet:
            raise refuse(
                f"Line {row.line}: the run {row.run} is in the fleet {fleet}, "
                f"not {row.fleet}. Name that fleet in a column or in the option fleet."
            )


def _drop_absent_merge_targets(rows: list[ReadRow]) -> None:
    """Keep a link only from a merged incident to one that is not, so that none can loop."""
    linked = [row.values for row in rows if row.values.get("merged_into_id")]
    links = {values["id"]: values["merged_into_id"] for values in linked}
    own = {row.values["id"] for row in rows if linked and row.has_own_id}
    for values in linked:
        target = values["merged_into_id"]
        for _ in range(100):
            target = links.get(target, target)
        known = target in own or Incident.objects.filter(id=target).exists()
        sound = known and target not in links and values.get("status") == Incident.Status.MERGED
        values["merged_into_id"] = target if sound else None


def _describe_fleet(
    fleet: Fleet, rows: list[ReadRow], options: Options, staging: Staging, *, has_spans: bool
) -> None:
    """Its size, and the time that the rows cover."""
    start, end = options.time("start"), options.time("end")
    first = min((row.values["occurred_at"] for row in rows), default=start)
    last = _last_event(rows) if rows else end
    assert first and last
    if start or end or not has_spans:
        staging.effects.cover(fleet, first, last, options)
    if options.nodes:
        staging.effects.set_size(fleet, start or first, options.nodes)
    elif not (has_spans or (fleet.pk and fleet.sizes.exists())):
        staging.outcome.warnings.append(
            f"The size of {fleet.name} is not known, so nodes that never failed do not count, and "
            "its MTBF comes out too low. Give the option nodes."
        )


def _last_event(rows: list[ReadRow]) -> datetime:
    times = ((*map(row.values.get, TIMES), *row.nodes.values()) for row in rows)
    return max(time for own in times for time in own if time)


def _place_nodes(rows: list[ReadRow], staging: Staging) -> None:
    """A node's latest row says where it is. A cell that lists several places says nothing."""
    places: dict[str, dict[str, str]] = defaultdict(dict)
    merged = dict(NodeAlias.objects.values_list("name", "node__name"))
    placed = [row for row in rows if row.places]
    for row in sorted(placed, key=lambda row: row.values["occurred_at"]):
        single = {k: v for k, v in (row.places or {}).items() if not set(v) & set(",;[")}
        for name in row.nodes:
            places[merged.get(name, name)] |= single
    staging.effects.place(places)
