"""An uploaded file as text."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import charset_normalizer
from django.core.exceptions import ValidationError

from kb.importers.base import MAX_FILE_BYTES, Options, Outcome, quote, refuse, unreadable
from kb.importers.workbooks import is_workbook
from trainkeep.diagnose import LogError, read_text
from trainkeep.diagnose.reading import unpack

# Among all that it knows, charset-normalizer takes a short Russian or French table for Czech.
_TABLE_ENCODINGS = ["ascii", "utf_8", "cp1252", "cp1251", "cp932", "gb18030"]
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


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
    # Every table in UTF-16 has NULs, but ASCII with colour codes can be taken for it.
    likely = _TABLE_ENCODINGS + _WIDE_ENCODINGS * (b"\0" in data)
    # No threshold: it would count a progress bar in a cell against UTF-8.
    matches = charset_normalizer.from_bytes(
        data, cp_isolation=likely, threshold=math.inf, preemptive_behaviour=False
    )
    # Text is not valid UTF-8 by chance, though a few words of it may look more like Russian.
    valid = [one for one in matches if one.encoding == "utf_8" and b"\0" not in data]
    found = valid[0] if valid else matches.best()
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
    if is_workbook(data):
        raise refuse("This is a workbook or a zip archive. Import a workbook of incidents as xlsx.")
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
