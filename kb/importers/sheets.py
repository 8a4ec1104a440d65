"""The rows of a file of incidents, by field, whether it is CSV, a workbook or JSON."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError

from kb.importers import columns
from kb.importers.base import MAX_ROWS, Options, Outcome, Problems, quote, refuse
from kb.importers.json_records import JsonRecords
from kb.importers.mapping import map_columns, weigh_heading, with_header_zone
from kb.importers.tables import Row, Table, find_header, find_table, key_of, named_rows, table_from
from kb.importers.text import decode, decode_table
from kb.importers.workbooks import Sheet, is_workbook, read_sheets
from trainkeep_site.core.text import storable

_SAMPLE_ROWS = 200
Weigh = Callable[[str], float]


@dataclass
class Rows:
    # Gives the rows anew each time, so that they need not all be in memory.
    read: Callable[[Problems], Iterator[Row]]
    lines: int
    # With what the headings add.
    options: Options
    # What an export says about its fleets.
    fleets: Any = field(default_factory=list)


def table_rows(data: bytes, options: Options, outcome: Outcome) -> Rows:
    find: Callable[[Weigh], Table | None]
    if is_workbook(data):
        sheet = _choose_sheet(read_sheets(data), options, outcome)
        find, lines = partial(_table_in, sheet), len(sheet.lines)
    elif options.sheet:
        raise ValidationError({"sheet": "Only a workbook has sheets."})
    else:
        text = decode_table(data, options, outcome)
        find, lines = partial(find_table, text), text.count("\n")
    # With no heading that is known, the widest row is taken, so that its columns can be mapped.
    weigh: Weigh = partial(weigh_heading, options=options)
    if not (table := find(weigh) or find(weigh := lambda cell: any(map(str.isalpha, cell)))):
        raise refuse(
            "No header row was found. It needs a column occurred_at, and may have: "
            f"{', '.join(columns.COLUMNS[:16])}."
        )
    sample = [cells for _, cells in islice(table.body, _SAMPLE_ROWS)]
    keys = map_columns(table.header, sample, options, outcome)

    def read(problems: Problems) -> Iterator[Row]:
        for line, cells in named_rows(find(weigh) or table, keys, problems):
            for name, cell in cells.items():
                if cell[0] == "'":
                    cells[name] = columns.unescape_cell(cell)
            yield line, cells

    if lines > MAX_ROWS:
        deque(read(Problems()), 0)  # Counting is quicker than checking each row.
    return Rows(read, lines, with_header_zone(table.header, keys, options))


def json_rows(data: bytes, options: Options, outcome: Outcome) -> Rows:
    text = decode(data, options)
    records = JsonRecords(text, "incidents")
    names = list({name: None for _, one in records if isinstance(one, dict) for name in one})
    version = records.envelope.get("version", 1)
    if version not in (columns.FORMAT_VERSION, str(columns.FORMAT_VERSION)):
        raise refuse(f"The export has version {quote(version)}: upgrade trainkeep.")
    first = [one for _, one in islice(records, _SAMPLE_ROWS) if isinstance(one, dict)]
    sample = [[_cell(None, one.get(name)) for name in names] for one in first]
    mapped = map_columns(names, sample, options, outcome) if names else []
    keys = dict(zip(names, mapped, strict=True))

    def read(problems: Problems) -> Iterator[Row]:
        for line, record in records:
            if isinstance(record, dict):
                cells = {keys[name]: _cell(keys[name], value) for name, value in record.items()}
                yield line, {key: cell for key, cell in cells.items() if key and cell}
            else:
                problems.add(line, "expected an incident, as a JSON object.")

    return Rows(read, text.count("\n"), options, records.envelope.get("fleets", []))


def _choose_sheet(sheets: list[Sheet], options: Options, outcome: Outcome) -> Sheet:
    """The one that was named, else the one whose header has the most known columns."""
    if options.sheet:
        for form in (str, key_of):
            if named := [one for one in sheets if form(one.name) == form(options.sheet)]:
                return named[0]
        names = ", ".join(quote(one.name) for one in sheets[:30])
        raise ValidationError({"sheet": f"No sheet has this name. The workbook has: {names}."})
    if not (filled := [one for one in sheets if one.lines]):
        raise refuse("The workbook is empty.")
    weigh = partial(weigh_heading, options=options)
    weights = {one.name: find_header(one.rows(), weigh)[0] for one in filled}
    chosen = max(filled, key=lambda one: weights[one.name])
    others = [quote(name) for name, weight in weights.items() if weight > 1 and name != chosen.name]
    if others:
        outcome.warnings.append(
            f"Only the sheet {quote(chosen.name)} was read, and not {', '.join(others[:30])}. "
            "Import each of those with the option sheet."
        )
    return chosen


def _table_in(sheet: Sheet, weigh: Weigh) -> Table | None:
    weight, index = find_header(sheet.rows(), weigh)
    if not weight:
        return None
    table = table_from(sheet.rows(), index)
    # A remark beside the table is no sign of a stray separator here.
    return Table(table.header, ((line, cells[: len(table.header)]) for line, cells in table.body))


def _cell(column: str | None, value: Any) -> str:
    if value is None or value == {}:
        return ""
    if column == "nodes" and isinstance(value, list):
        value = ",".join(map(str, value))
    elif column in columns.NODE_TIME_COLUMNS and isinstance(value, dict):
        value = ";".join(f"{node}={time or columns.STILL_DOWN}" for node, time in value.items())
    return storable(value if isinstance(value, str) else json.dumps(value)).strip()
