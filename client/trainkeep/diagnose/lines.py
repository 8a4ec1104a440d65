"""The lines of a block: JSON records opened up, table cells named, progress bars split."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_MESSAGE_KEYS = ("message", "msg", "log", "MESSAGE", "text", "textPayload", "event", "line", "body")
_TRACE_KEYS = ("exc_info", "exception", "traceback", "stack_trace", "stack", "error", "err")
_HOST_KEYS = ("host", "hostname", "node", "_HOSTNAME", "node_name", "nodeName", "Hostname")
_RANK_KEYS = ("rank", "global_rank")
_TIME_KEYS = ("time", "timestamp", "ts", "@timestamp", "asctime", "__REALTIME_TIMESTAMP")
FRAME = re.compile(r'File "[^"]*", line \d+, in ')
_COLUMN = re.compile(r"(?i)\b(?:host|node|rank|gpu|index|step|iter|epoch|jobid)")
_VALUE = re.compile(r"(?<![A-Za-z])\d")
_NO_DIGITS = {digit: str.maketrans("0123456789", digit * 10) for digit in "01"}
_BAR_END = re.compile(r"(?:it/s|s/it)(?:, [^\[\]]{0,300})?\](?=[\w\[{/])")
# What launchers and log collectors put in front of each line.
_RELAYED = re.compile(
    r"(?:\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}(?:Z|[+-]\d\d:?\d\d)?\]?(?: std(?:out|err) [FP])?\s"
    r"|\[(?:rank|default)\d+\]: ?|\[\d+,\d+\]<std(?:out|err)>:|\([^()]{1,80}pid=[^()]{1,80}\) "
    r"| {0,4}\d{1,5}: )+"
)
_SOURCE_FILE = re.compile(r"""\.(?:py|cc|cpp|cu|cuh|c|h|hpp|go|rs|sh)(?:[:(]\d|", line |: line )""")
_SOURCE_PATH = re.compile(
    r"(?<![\w.+@/-])[\w.+@/-]{0,400}/(?P<name>[\w+-]{1,100}" + f"(?={_SOURCE_FILE.pattern}))"
)
_RULE = re.compile(r"[-=+| ]+")
_ESCAPED_COLOUR = re.compile(r"\x1b\[[0-9;]{0,40}[A-Za-z]")


class Line(NamedTuple):
    """One line, with the fields that its JSON record had, if it was one."""

    number: int
    text: str
    host: str | None = None
    rank: str | None = None
    stamp: str | None = None
    # What to quote, where `text` has had field names added to it.
    shown: str | None = None


def searchable(text: str) -> bytes:
    """A line and, if it was relayed, the line as first written, for patterns that begin with ^.

    Source files lose their directories, whose names say nothing of what went wrong.
    """
    text = _SOURCE_PATH.sub(_file_name, text) if _SOURCE_FILE.search(text) else text
    prefix = _RELAYED.match(text)
    body = text[prefix.end() :] if prefix else ""
    return (f"{text}\n{body}" if body else text).encode()


def _file_name(path: re.Match[str]) -> str:
    # Only its path tells that a message is Gloo's.
    return ("gloo/" if "gloo/transport/" in path[0] else "") + path["name"]


def shape_of(text: str, digit: str = "0") -> str:
    """Return a line's form without its digits, as a cache key: most lines differ only in digits."""
    return text.translate(_NO_DIGITS[digit])


def split_lines(block: bytes, first: int) -> Iterator[Line]:
    """Yield the non-blank lines of a block whose first line has the number `first`."""
    header: list[str] = []
    for number, raw in enumerate(block.decode().split("\n"), first):
        if raw.startswith('{"') and (record := _record(raw)):
            yield from _record_lines(record, number)
            continue
        # A progress bar ends no line, so whatever is written next is glued to it.
        parts = (_BAR_END.sub("\\g<0>\r", raw) if "it" in raw and "]" in raw else raw).split("\r")
        for text in filter(str.strip, parts):
            if header and (named := _named_cells(header, text)):
                yield Line(number, f"{text}  {named}", shown=text)
                continue
            if len(text) < 400 and not _RULE.fullmatch(text):
                header = _header(text)
            yield Line(number, text)


def _header(text: str) -> list[str]:
    if _VALUE.search(text) or not _COLUMN.search(text):
        return []
    return [re.sub(r"\s+", "_", re.sub(r" ?[\[(].*", "", cell)) for cell in _cells(text)]


def _named_cells(header: list[str], text: str) -> str:
    """A table's row as `name=value` pairs, so that it reads like any other line."""
    cells = _cells(text) if len(text) < 400 else []
    if len(header) < 2 or len(cells) != len(header) or not _VALUE.search(text):
        return ""
    return " ".join(f"{name}={cell}" for name, cell in zip(header, cells, strict=True))


def _cells(text: str) -> list[str]:
    if separator := next((mark for mark in "|," if mark in text), None):
        return [cell.strip() for cell in text.strip("|# ").split(separator)]
    return re.sub(r" (?=(?:MHz|ms|s|W|C|%|GB/s)(?: |$))", "", text.lstrip("# ")).split()


def _record(raw: str) -> dict[str, Any] | None:
    try:
        return _flattened(json.loads(raw))
    except (ValueError, RecursionError):
        return None


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            fields = {**_flattened(value), **fields}
        elif value is not None:
            fields[key] = value
    return fields


def _record_lines(record: dict[str, Any], number: int) -> Iterator[Line]:
    def take(keys: tuple[str, ...]) -> str | None:
        return next((str(record.pop(key)) for key in keys if key in record), None)

    host, rank, stamp = take(_HOST_KEYS), take(_RANK_KEYS), take(_TIME_KEYS)
    message, trace = take(_MESSAGE_KEYS), take(_TRACE_KEYS)
    record.pop("stream", None)
    rest = " ".join(f"{key}={value}" for key, value in record.items())
    text = _ESCAPED_COLOUR.sub("", f"{(message or '').rstrip()} {rest}\n{trace or ''}")
    # JSON can spell NULs and lone surrogates, which neither UTF-8 nor a database will take.
    for part in text.replace("\0", "").encode(errors="replace").decode().splitlines():
        if part.strip():
            shown = part.removesuffix(rest).strip() or None
            yield Line(number, part.strip(), host, rank, stamp, shown)
