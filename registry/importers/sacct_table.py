"""The rows of `sacct` output: parsable with any delimiter, in columns, or saved as CSV."""

import re
from collections.abc import Iterator
from itertools import pairwise

from kb.importers.base import Problems, refuse
from kb.importers.tables import HEADER_LINES, Cells, Row, Table, find_table, key_of, named_rows

COLUMNS = frozenset(
    {"jobid", "jobidraw", "jobname", "state", "start", "end", "elapsed", "elapsedraw", "submit"}
    | {"eligible", "nodelist", "nnodes", "allocnodes", "alloctres", "failednode", "exitcode"}
    | {"cluster", "user", "account", "partition"}
)
# sacct escapes nothing, so these can hold a line break or the delimiter itself.
_FREE_TEXT = (
    *("jobname", "submitline", "comment", "constraints", "admincomment", "systemcomment"),
    *("workdir", "extra"),
)
_SHAPES = {
    "jobid": re.compile(r"\d[\w.+\[\],%-]*"),
    "state": re.compile(r"(?i)[a-z_]+\+?(?: by \S+)?"),
    **dict.fromkeys(("start", "end", "submit"), re.compile(r"(?i).*\d.*|unknown|none|")),
    **dict.fromkeys(("nnodes", "ncpus", "uid", "elapsedraw"), re.compile(r"[\d.K]*")),
}
_PIPES = re.compile(r"[^\w\s\"']*\|[^\w\s\"']*")
_OTHER_DELIMITER = re.compile(r"(?<=\w)[^\w\s\"',;]+(?=\w)")
HOW_TO_EXPORT = (
    "Export with: sacct --allusers --allocations --duplicates --parsable2 --starttime DATE "
    "--format JobID,JobIDRaw,Cluster,JobName,State,Submit,Eligible,Start,End,NodeList,AllocTRES"
)


def read_rows(text: str, problems: Problems) -> list[Row]:
    """The rows, as cells by the lower-case name of their column."""
    lines = text.split("\n")
    table = _unquoted(lines, problems) or find_table(text, lambda name: key_of(name) in COLUMNS)
    if table is None or sum(key_of(name) in COLUMNS for name in table.header) < 2:
        raise refuse(f"No header row with sacct's column names was found. {HOW_TO_EXPORT}")
    keys = [key_of(name) for name in table.header]
    needed = {
        "JobID": {"jobid", "jobidraw"},
        "State": {"state"},
        "Start": {"start"},
        "End": {"end", "elapsed", "elapsedraw"},
    }
    if lacking := [name for name, either in needed.items() if not either.intersection(keys)]:
        raise refuse(f"The file lacks the columns {', '.join(lacking)}. {HOW_TO_EXPORT}")
    return list(named_rows(table, [key if key in COLUMNS else None for key in keys], problems))


def _unquoted(lines: list[str], problems: Problems) -> Table | None:
    for index, line in enumerate(lines[:HEADER_LINES]):
        below = lines[index + 1] if index + 1 < len(lines) else ""
        if '"' in line or len(COLUMNS.intersection(re.findall(r"[a-z]+", line.lower()))) < 2:
            continue
        if re.fullmatch(r"(?:-+ )+-* *", below):
            return _in_columns(lines, index)
        if delimiter := _PIPES.search(line) or _OTHER_DELIMITER.search(line):
            header = [name.strip() for name in line.split(delimiter[0])]
            if sum(key_of(name) in COLUMNS for name in header) >= 2:
                return Table(header, _delimited(lines, index + 1, delimiter[0], header, problems))
    return None


def _in_columns(lines: list[str], header: int) -> Table:
    starts = [match.start() for match in re.finditer(r"-+", lines[header + 1])]
    spans = list(pairwise([*starts, None]))
    rows = [
        (number, [line[start:end].strip() for start, end in spans])
        for number, line in enumerate(lines[header:], header + 1)
    ]
    return Table(rows[0][1], rows[2:])


def _delimited(
    lines: list[str], first: int, delimiter: str, header: list[str], problems: Problems
) -> Iterator[Cells]:
    keys = [key_of(name) for name in header]
    # `sacct -p` ends each line with the delimiter, and an editor may trim it.
    width = len(keys) - (not keys[-1])
    index = first
    while index < len(lines):
        number, cells = index + 1, lines[index].split(delimiter)
        index += 1
        if not "".join(cells).strip() or lines[number - 1].startswith("# "):
            continue
        while len(cells) < width and keys[len(cells) - 1] in _FREE_TEXT and index < len(lines):
            more = lines[index].split(delimiter)
            if len(cells) + len(more) - 1 > len(keys) and len(more) >= width:
                break
            cells[-1:] = [f"{cells[-1]} {more[0]}", *more[1:]]
            index += 1
        if len(cells) > len(keys) and (any(cells[len(keys) :]) or not _is_plausible(cells, keys)):
            cells = _rejoined(cells, keys, delimiter)
        if len(cells) < width or any(cells[len(keys) :]):
            problems.add(number, f"it has {len(cells)} fields and the header has {width}.")
        else:
            yield number, cells


def _rejoined(cells: list[str], keys: list[str], delimiter: str) -> list[str]:
    """Put a delimiter back into the free-text field that leaves the others making sense."""
    surplus = len(cells) - len(keys)
    for at in (keys.index(name) for name in _FREE_TEXT if name in keys):
        end = at + surplus + 1
        joined = [*cells[:at], delimiter.join(cells[at:end]), *cells[end:]]
        if _is_plausible(joined, keys):
            return joined
    return cells


def _is_plausible(cells: list[str], keys: list[str]) -> bool:
    pairs = zip(keys, cells, strict=False)
    return all(_SHAPES[key].fullmatch(cell.strip()) for key, cell in pairs if key in _SHAPES)
