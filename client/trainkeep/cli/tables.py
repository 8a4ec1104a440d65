"""Printing tables, and text that came from elsewhere."""

from collections.abc import Sequence


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def printable(cell: object) -> str:
    """Control characters must not drive the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(cell))
