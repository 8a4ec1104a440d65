"""A program that turns the workbook on its standard input into JSON Lines.

Each visible sheet gives a line with its name, then one with the cells of each row, as text.
"""

import contextlib
import io
import json
import resource
import sys
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from typing import Any

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

MAX_MEMORY = 2 * 2**30
# The exit statuses of a file that cannot be read, and of one that holds too much.
DAMAGED, TOO_LARGE = 3, 4


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.replace("\0", "").replace("\r\n", "\n").replace("\N{NO-BREAK SPACE}", " ")
    if isinstance(cell, float):
        return f"{cell:.15g}"
    # A spreadsheet keeps times as fractions of a day, which seldom come out even.
    if isinstance(cell, datetime):
        return (cell + timedelta(seconds=0.5)).isoformat(" ", "seconds")
    if isinstance(cell, time):
        cell = datetime.combine(datetime.min, cell) - datetime.min
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    return str(cell)


def _rows(sheet: CalamineSheet) -> Iterator[list[str]]:
    """Cells that are merged down a column, such as a day's date, count for each of their rows."""
    if sheet.start is None:
        return
    left = sheet.start[1]
    merged: dict[int, list[tuple[int, int]]] = {}
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        merged.setdefault(top, []).append((column - left, bottom))
    held: dict[int, tuple[int, str]] = {}
    for index, row in enumerate(sheet.iter_rows()):
        cells = [_text(cell) for cell in row]
        for column, (bottom, value) in held.items() if any(cells) else ():
            if index <= bottom:
                cells[column] = value
        for column, bottom in merged.get(index, ()):
            if 0 <= column < len(cells):
                held[column] = (bottom, cells[column])
        while cells and not cells[-1]:
            cells.pop()
        yield cells


def _lines(data: bytes) -> Iterator[str]:
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    for sheet in book.sheets_metadata:
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet:
            yield json.dumps(sheet.name)
            for row in _rows(book.get_sheet_by_name(sheet.name)):
                yield json.dumps(row, ensure_ascii=False)


def main(room: int) -> int:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    try:
        for line in _lines(sys.stdin.buffer.read()):
            room -= sys.stdout.buffer.write(f"{line}\n".encode(errors="replace"))
            if room < 0:
                return TOO_LARGE
    except MemoryError:
        return TOO_LARGE
    except BaseException as error:  # A panic in the reader is no Exception.
        print(error, file=sys.stderr)
        return TOO_LARGE if "limit exceeded" in str(error) else DAMAGED
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
