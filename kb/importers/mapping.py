"""Which field each column of a table holds: by its heading, or as the user says."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from django.core.exceptions import ValidationError

from kb.importers import columns
from kb.importers.base import Column, Options, Outcome, quote, refuse
from kb.importers.columns import FIELDS, IGNORE, KEEP, TIME_COLUMNS
from kb.importers.tables import key_of
from trainkeep.diagnose.secrets import mask_secrets
from trainkeep_site.core.text import storable

# Marks a column that is none of ours. Its value is kept in the incident's details.
OTHER = "other:"
# Marks the second of two columns that make one time: a date, and a time of day.
SECOND = "+"

_UNIT = re.compile(r"\s*[(\[]([^()\[\]]{1,40})[)\]]\s*$")
_DURATION_UNITS = {
    "duration_seconds": "seconds|secs?|s|秒",
    "duration_minutes": "minutes|mins?|m|mmss|分钟",
    "duration_hours": "hours|hrs?|h|小时",
    "duration_days": "days|d|天",
}
# These name a length of time only beside a unit: `Repair time` may be a time of day.
_LENGTHS = frozenset({"down", "outage", "repair", "repairtime", "recoverytime", "timedown"})
_FIELDS = {key_of(name): column for name, (column, _) in columns.NAMES.items()}
_FIELDS |= {key_of(field): field for field in FIELDS}


def weigh_heading(heading: str, options: Options) -> float:
    """How strongly a cell suggests that its row is the header."""
    named = {key_of(side) for pair in options.column for side in pair.rpartition("=")[::2]}
    return bool(_known(heading)) + 2 * (key_of(heading[:200]) in named - {""})


def map_columns(
    header: list[str], sample: Sequence[Sequence[str]], options: Options, outcome: Outcome
) -> list[str | None]:
    """The key under which each column's cells are read. `sample` holds the first rows."""
    values = [
        [row[index].strip() for row in sample if index < len(row) and row[index].strip()]
        for index in range(len(header))
    ]
    fields: dict[int, str] = {}
    try:
        fields |= _stated(header, options.column)
        fields |= _by_heading(header, values, fields)
    finally:
        # Also after a refusal, so that the page can offer the columns for mapping.
        outcome.columns = [
            Column(_name(header, i), fields.get(i, KEEP), _example(values[i]))
            for i in range(min(len(header), 200))
            if header[i] or values[i]
        ]
    if "occurred_at" not in fields.values():
        raise refuse(
            "No column says when each incident occurred: name one occurred_at, or map one to it. "
            f"The header has: {', '.join(map(quote, filter(None, header[:30])))}."
        )
    keys: list[str | None] = [OTHER + storable(name[:100]) if name else None for name in header]
    for index, field in fields.items():
        if field != KEEP:
            keys[index] = None if field == IGNORE else field + SECOND * (field in keys)
    _explain(header, fields, keys, outcome)
    return keys


def with_header_zone(header: list[str], keys: list[str | None], options: Options) -> Options:
    """Take the zone from a heading such as `Start (UTC+8)`."""
    timed = [h for h, key in zip(header, keys, strict=True) if _field(key or "") in TIME_COLUMNS]
    for unit in filter(None, map(_UNIT.search, timed)):
        if not options.zone and re.match(r"(?i)utc|gmt|[a-z]{2,3}t$|[a-z]{4,}/[a-z]{4}", unit[1]):
            return replace(options, zone=unit[1])
    return options


def _field(key: str) -> str:
    """The field that a key fills. All the units of a duration fill one."""
    return "duration" if key in columns.DURATIONS else key.removesuffix(SECOND)


def _name(header: list[str], index: int) -> str:
    """How the user can name a column: by its heading if that is clear, else by its number."""
    heading = header[index]
    is_clear = key_of(heading) and len(heading) <= 100 and header.count(heading) == 1
    return storable(heading) if is_clear else f"#{index + 1}"


def _bare(heading: str) -> str:
    return key_of(_UNIT.sub("", heading[:200]))


def _known(heading: str) -> tuple[str, int] | None:
    """The field that a heading names, and how far down that field's list of names it is."""
    key = key_of(heading[:200])
    for field, unit in _DURATION_UNITS.items():
        for pattern in (rf"(.+?)(?:in)?(?:{unit})", rf"(?:{unit})(?:of)?(.+)"):
            stem = match[1] if (match := re.fullmatch(pattern, key)) else ""
            column, rank = columns.NAMES.get(stem, ("", 100))
            # `Durations` is a plural, not a number of seconds.
            is_plural = key == f"{stem}s" and heading[-2:].isalpha()
            if (column == "duration" or stem in _LENGTHS) and not is_plural:
                return field, rank
    return columns.NAMES.get(_bare(heading))


def _stated(header: list[str], pairs: Sequence[str]) -> dict[int, str]:
    stated = {}
    for pair in pairs:
        left, _, right = (side.strip() for side in pair.rpartition("="))
        readings = [(_find(header, left), right), (_find(header, right), left)]
        found = [(index, _FIELDS.get(key_of(name))) for index, name in readings if index >= 0]
        if not left or not right:
            raise _refusal(
                f"Write {quote(pair)} as HEADING=FIELD, such as 'Went down=occurred_at'."
            )
        if not found:
            headings = ", ".join(map(quote, filter(None, header[:30])))
            raise _refusal(f"{quote(pair)} names no column. The header has: {headings}.")
        index, field = next((one for one in found if one[1]), found[0])
        if field is None:
            raise _refusal(f"{quote(pair)} names no field. The fields are: {', '.join(FIELDS)}.")
        stated[index] = field
    filled = [_field(field) for field in stated.values() if field not in (KEEP, IGNORE)]
    for field in filled:
        if filled.count(field) > 1 + (field in TIME_COLUMNS):
            raise _refusal(f"{filled.count(field)} columns are mapped to {field}.")
    return stated


def _refusal(message: str) -> ValidationError:
    return ValidationError({"column": message})


def _find(header: list[str], name: str) -> int:
    if re.fullmatch(r"#\d{1,4}", name):
        return int(name[1:]) - 1 if int(name[1:]) <= len(header) else -1
    for form in (str, key_of, _bare):
        if form(name) and form(name) in (headings := [form(heading) for heading in header]):
            return headings.index(form(name))
    return -1


def _by_heading(
    header: list[str], values: list[list[str]], stated: dict[int, str]
) -> dict[int, str]:
    """The other columns' fields, the best name for each field first."""
    candidates: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    for index, heading in enumerate(header):
        known = None if index in stated else _known(heading)
        if known and not (known[0] == "nodes" and _holds_counts(heading, values[index])):
            candidates[_field(known[0])].append((known[1], index, known[0]))
    chosen = {}
    for target, ranked in candidates.items():
        taken = [index for index, field in stated.items() if _field(field) == target]
        ranked.sort()
        if not taken:
            (rank, index, field), *ranked = ranked
            if ranked and (ranked[0][0], ranked[0][2]) == (rank, field):
                raise refuse(f"The header has the column {quote(header[ranked[0][1]])} twice.")
            chosen[index], taken = field, [index]
        if target in TIME_COLUMNS and len(taken) == 1:
            part = _part(header[taken[0]])
            others = [index for _, index, _ in ranked if _part(header[index]) not in ("", part)]
            chosen |= dict.fromkeys(others[:1], target)
    return chosen


def _part(heading: str) -> str:
    """Whether a heading names a date, a time of day, or neither."""
    key = _bare(heading)
    is_date, is_time = (bool(re.search(word, key)) for word in ("date|day|日期", "time|时间"))
    return "" if is_date == is_time or "stamp" in key else "date" if is_date else "time"


def _holds_counts(heading: str, values: list[str]) -> bool:
    """`Nodes affected` may say how many, and not which."""
    is_of_many = re.search(r"(?:affected|impacted|failed|faulty)\w+s$|saffected", _bare(heading))
    return bool(is_of_many and values and all(map(str.isdecimal, values)))


def _explain(
    header: list[str], fields: dict[int, str], keys: list[str | None], outcome: Outcome
) -> None:
    renamed = [
        f"{_name(header, index)} as {field}"
        for index, field in sorted(fields.items())
        if field not in (KEEP, IGNORE) and _bare(header[index]) != key_of(field)
    ]
    if renamed:
        outcome.notes.append(f"Columns were mapped as follows: {', '.join(renamed)}.")
    if kept := [key.removeprefix(OTHER) for key in keys if key and key.startswith(OTHER)]:
        shown = ", ".join(kept[:30])
        outcome.notes.append(f"Other columns are kept in each incident's details: {shown}.")


def _example(cells: Sequence[str]) -> str:
    """Masked first, as a secret that is cut short would no longer be recognised."""
    return mask_secrets(storable("".join(cells[:1])[:1_000]))[:60]
