"""Tables as people and spreadsheets save them: any separator, titles above, blank rows between."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain, islice

from django.core.exceptions import ValidationError
from django.utils import timezone

from kb.importers.base import MAX_ROWS, Options, Problems, quote, refuse
from trainkeep.times import TimeError, is_day_first, parse_time

SEPARATORS = (",", ";", "\t", "|")
HEADER_LINES = 40
_RULE = re.compile(r"[-=:+ ]*")
_UNIT = re.compile(
    r"(?i)s|secs?|seconds|mins?|minutes|h|hrs?|hours|d|days|%|(?:utc|gmt)(?:[+-][\d:]+)?"
    r"|hh?:mm(?::ss)?|秒|分钟|小时|天"
)
_SUM = re.compile(r"[\d.,:'’\s]+(?:[^\W\d]{1,8}|%)?")
NO_TIME = frozenset(
    {"", "-", "--", "—", "n/a", "na", "#n/a", "none", "null", "nan", "nat", "unknown"}
)
_SPREADSHEET_DAY = re.compile(r"[3-6]\d{4}(?:[.,]\d+)?")
_ISO = re.compile(
    r"(?:19[7-9]|2[01]\d)\d-\d\d-\d\d[T ]\d\d:\d\d(?::[\d.]{2,9})?(?:Z|[+-]\d\d:\d\d)?"
)
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# A time in the wrong zone can be this far ahead.
ZONE_SLACK = timedelta(hours=26)

csv.field_size_limit(2**24)

Cells = tuple[int, list[str]]
Row = tuple[int, dict[str, str]]


@dataclass
class Table:
    header: list[str]
    # The rows below it, each with the line on which it starts.
    body: Iterable[Cells]


def key_of(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_table(text: str, weigh: Callable[[str], float]) -> Table | None:
    """The separator and header row that give the most known columns."""
    head = "".join(line[0][:20_000] for line in islice(_LINE.finditer(text), HEADER_LINES))
    headers = {one: find_header(split_cells(head, one, strict=False), weigh) for one in SEPARATORS}
    separator = max(SEPARATORS, key=lambda one: headers[one][0])
    weight, index = headers[separator]
    return table_from(split_cells(text, separator), index) if weight else None


def find_header(rows: Iterable[Cells], weigh: Callable[[str], float]) -> tuple[float, int]:
    """The weight and the index of the row that looks most like the header."""
    weights = [
        sum({key_of(cell[:200]): weigh(cell) for cell in cells}.values())
        for _, cells in islice(rows, HEADER_LINES)
    ]
    return (max(weights), weights.index(max(weights))) if weights else (0, 0)


def table_from(rows: Iterable[Cells], header: int) -> Table:
    rows = islice(rows, header, None)
    headings, below = [cell.strip() for cell in next(rows)[1]], list(islice(rows, 1))
    units = [cell.strip(" ()[]-") for _, cells in below for cell in cells]
    if any(units) and all(map(_UNIT.fullmatch, filter(None, units))):
        # A row of units is part of the header.
        for index, unit in enumerate(units[: len(headings)]):
            if unit and headings[index] and not headings[index].endswith((")", "]")):
                headings[index] += f" ({unit})"
        below = []
    return Table(headings, chain(below, rows))


def split_cells(text: str, separator: str, strict: bool = True) -> Iterator[Cells]:
    ended = False

    def feed() -> Iterator[str]:
        nonlocal ended
        yield from (line[0].replace("\r", " ") for line in _LINE.finditer(text))
        ended = True

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            # The reader looks past the last line for a row only while a quote is open.
            if ended and strict:
                raise refuse(f"Line {start}: a quotation mark is opened and never closed.")
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise refuse(f"Line {start}: cannot be read as a table: {error}.") from error


def named_rows(table: Table, columns: list[str | None], problems: Problems) -> Iterator[Row]:
    """The rows that hold data, as cells by column. A column named None is left out."""
    header = [key_of(name) for name in table.header]
    width = max((index for index, name in enumerate(header) if name), default=0) + 1
    count = 0
    for line, raw in table.body:
        cells = list(map(str.strip, raw))
        filled = list(filter(None, cells))
        if all(map(_RULE.fullmatch, filled)) or _is_remark(cells, filled, width):
            continue
        if len(cells) >= width and _is_header(cells, header[:width]):
            continue
        if any(cells[len(header) :]):
            problems.add(
                line,
                f"it has {len(cells)} fields and the header has {len(header)}. "
                "Put quotation marks around a value that holds the separator.",
            )
            continue
        count += 1
        if count > MAX_ROWS:
            raise refuse(f"The file has more than {MAX_ROWS:,} rows. Split it.")
        pairs = zip(columns, cells, strict=False)
        yield line, {name: cell for name, cell in pairs if name and cell}


def _is_header(cells: list[str], keys: list[str]) -> bool:
    """A file that was joined from several repeats it."""
    return all(map(str.__eq__, map(key_of, cells), keys))


def _is_remark(cells: list[str], filled: list[str], width: int) -> bool:
    comment = cells[0].startswith("# ") and len(filled) < width
    has_sums = len(filled) <= 2 or all(map(_SUM.fullmatch, filled[1:]))
    return comment or (has_sums and key_of(filled[0]) in ("total", "totals", "合计"))


class TimeReader:
    """Reads a file's times. One date such as 30/03/2024 settles the order for all the others."""

    def __init__(self, options: Options, values: Iterable[str]) -> None:
        """`values` are all of the file's times. They are read only if a date needs that."""
        self.zone, self._stated_order, self._values = options.tzinfo, options.day_first, values
        self._now = timezone.now()

    @cached_property
    def _day_first(self) -> bool | None:
        if self._stated_order is not None:
            return self._stated_order
        orders = {order: one for one in self._values if (order := is_day_first(one)) is not None}
        if len(orders) == 2:
            raise refuse(
                f"The dates are in two orders: {quote(orders[True])} has the day first "
                f"and {quote(orders[False])} the month. Write them as YYYY-MM-DD."
            )
        return next(iter(orders), None)

    def check_past(self, time: datetime | None, column: str, slack: timedelta = ZONE_SLACK) -> None:
        if time and time - self._now > slack:
            shown = f"{time.astimezone(self.zone):%Y-%m-%d}"
            raise ValidationError({column: f"{shown} is in the future. Is the year right?"})

    def read(self, text: str, column: str, fold: int | None = None) -> datetime | None:
        if text.casefold() in NO_TIME:
            return None
        try:
            if _ISO.fullmatch(text) and (time := self._plain(text)):
                return time
            if _SPREADSHEET_DAY.fullmatch(text):
                seconds = round(float(text.replace(",", ".")) * 86400)
                text = (datetime(1899, 12, 30) + timedelta(seconds=seconds)).isoformat()
            order = None if text[4:5] == "-" and text[:4].isdecimal() else self._day_first
            return parse_time(text, self.zone, day_first=order, relative=False, fold=fold)
        except TimeError as error:
            unclear = "the month first" in str(error)
            hint = ", or set the option dates to day-first or month-first" if unclear else ""
            raise ValidationError({column: f"{error}{hint}."}) from error
        except ValueError as error:
            raise ValidationError({column: f"{quote(text)} is not a real time."}) from error

    def _plain(self, text: str) -> datetime | None:
        """Large files have millions of ISO times. None leaves a doubtful one to `parse_time`."""
        time = datetime.fromisoformat(text)
        if time.tzinfo:
            # Without seconds, `10:00-11:00` may be a range.
            return time.astimezone(UTC) if text[16] != "-" else None
        if self.zone is UTC:
            return datetime.fromisoformat(f"{text}Z")
        first, second = time.replace(tzinfo=self.zone), time.replace(tzinfo=self.zone, fold=1)
        return first.astimezone(UTC) if first.utcoffset() == second.utcoffset() else None
