"""Excel and OpenDocument workbooks, as rows of text."""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from kb.importers import workbook_reader
from kb.importers.base import MAX_FILE_BYTES, refuse
from kb.importers.tables import Cells

_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SECONDS = 300


@dataclass
class Sheet:
    name: str
    # One JSON array a row, which takes a fifth of the memory that lists would.
    lines: list[bytes]

    def rows(self) -> Iterator[Cells]:
        return enumerate(map(json.loads, self.lines), 1)


def is_workbook(data: bytes) -> bool:
    return data.startswith(_SIGNATURES)


def read_sheets(data: bytes) -> list[Sheet]:
    """The visible sheets.

    They are read in a child process, since the reader allocates every cell up to the furthest
    one, which can take gigabytes, and aborts if it cannot.
    """
    command = [sys.executable, "-P", workbook_reader.__file__, str(MAX_FILE_BYTES)]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise refuse("The workbook takes too long to read. Save the sheet as CSV.") from error
    if done.returncode == workbook_reader.DAMAGED:
        reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise refuse(f"This is no workbook that can be read ({reason}). Save the sheet as CSV.")
    if done.returncode:
        raise refuse(
            "The workbook is too large to read. Delete any cells far from the table, "
            "or save the sheet as CSV."
        )
    sheets: list[Sheet] = []
    for line in io.BytesIO(done.stdout):
        if line.startswith(b"["):
            sheets[-1].lines.append(line)
        else:
            sheets.append(Sheet(json.loads(line), []))
    return sheets
