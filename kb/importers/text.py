"""An uploaded file as text, or as JSON that knows its line numbers."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import charset_normalizer
from django.core.exceptions import ValidationError

from kb.importers.base import MAX_FILE_BYTES, MAX_ROWS, Options, Outcome, quote, refuse, unreadable
from trainkeep.diagnose import LogError, read_text
from trainkeep.diagnose.reading import unpack

_SPREADSHEETS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Among all that it knows, charset-normalizer takes a short Russian or French table for Czech.
_TABLE_ENCODINGS = [
    *("ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"),
    *("cp1252", "cp1251", "cp932", "gb18030"),
]
_GAP = re.compile(r"\s*")


def decode(data: bytes, options: Options) -> str:
    """Unpack a file, and decode it as a log is decoded. Lines end in `\\n`."""
    with _refusing_unreadable(data):
        return _tidy(read_text(data, MAX_FILE_BYTES, whole=True, encoding=options.encoding))


def decode_table(data: bytes, options: Options, outcome: Outcome) -> str:
    """Like `decode`, but detect the encoding: spreadsheets save in their country's own."""
    if options.encoding:
        return decode(data, options)
    with _refusing_unreadable(data):
        data = b"".join(unpack(data, MAX_FILE_BYTES, whole=True))
    # No threshold: it would count a progress bar in a cell against UTF-8.
    found = charset_normalizer.from_bytes(
        data, cp_isolation=_TABLE_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    ).best()
    if found is None:
        raise ValidationError({"encoding": "The file's encoding cannot be detected. Name it."})
    text = _tidy(read_text(str(found)))
    if not found.encoding.startswith(("utf", "ascii")):
        example = re.search(r"\w{0,20}[^\0-\x7f][^,;|\t\n]{0,20}", text)
        outcome.notes.append(
            f"The file was read as {found.encoding}, which gives {quote(example and example[0])}. "
            "If that is garbled, set the option encoding."
        )
    return text


@contextmanager
def _refusing_unreadable(data: bytes) -> Iterator[None]:
    if data.startswith(_SPREADSHEETS):
        raise refuse("This is a workbook or a zip archive. Save the sheet as CSV and import that.")
    try:
        yield
    except LogError as error:
        raise unreadable(error) from error


def _tidy(text: str) -> str:
    if text.startswith("```"):
        text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
    if not text.strip():
        raise refuse("The file is empty.")
    return text if "\n" in text.rstrip() else text.replace("\r", "\n")


def json_document(text: str) -> Any:
    """Parse JSON, or JSON Lines into a list."""
    values = [value for _, value in _values(text, 0, "")]
    return values[0] if len(values) == 1 else values


def json_records(text: str, key: str) -> list[tuple[int, Any]]:
    """The items, each with its line, of a JSON array, of JSON Lines, or of an object's `key`."""
    document = json_document(text)
    if isinstance(document, dict) and isinstance(document.get(key), list):
        opening = re.search(rf'"{key}"\s*:\s*\[', text)
        items = _values(text, opening.end(), ",") if opening else iter(())
    elif text.lstrip().startswith("["):
        items = _values(text, text.index("[") + 1, ",")
    else:
        items = _values(text, 0, "")
    records, line, counted = [], 1, 0
    for offset, value in items:
        line, counted = line + text.count("\n", counted, offset), offset
        records.append((line, value))
        if len(records) > MAX_ROWS:
            raise refuse(f"The file has more than {MAX_ROWS:,} records. Split it.")
    return records


def _values(text: str, offset: int, separator: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder()
    while (offset := _after_gap(text, offset)) < len(text):
        if separator and text[offset] == "]":
            return
        try:
            value, end = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            raise refuse(f"Line {error.lineno}: not valid JSON: {error.msg}.") from error
        except (ValueError, RecursionError) as error:
            raise refuse("The JSON is nested too deeply, or has a number too long.") from error
        yield offset, value
        offset = _after_gap(text, end)
        offset += len(separator) * text.startswith(separator, offset)


def _after_gap(text: str, offset: int) -> int:
    gap = _GAP.match(text, offset)
    return gap.end() if gap else offset
