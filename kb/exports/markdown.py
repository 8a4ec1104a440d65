"""Writing Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|#(?=[\s#]|$)")
_BLOCK_START = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+=]))")


def inline(text: object) -> str:
    """Text on one line, for a heading or a cell."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(text).split()))


def paragraph(text: str) -> str:
    """Text with its line breaks."""
    lines = (_BLOCK_START.sub(r"\1\\", inline(line)) for line in text.splitlines())
    return "  \n".join(lines)


def code(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.rstrip()}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([inline(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def moment(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if time else ""
