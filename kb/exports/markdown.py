"""Writing Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from urllib.parse import quote

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|#(?=[\s#]|$)")
# Without the punctuation that may follow an address in a sentence.
_ADDRESS = re.compile(r"(https?://[^\s<>`\"]*[^\s<>`\"'.,;:!?)\]])")
_SAFE_IN_ADDRESS = "%/:?#[]@!$&'()*+,;="
_BLOCK_START = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+=]))")


def inline(text: object) -> str:
    """Text on one line, for a heading or a cell."""
    parts = _ADDRESS.split(" ".join(str(text).split()))
    return "".join(
        address(part) if index % 2 else _MARKUP.sub(r"\\\g<0>", part)
        for index, part in enumerate(parts)
    )


def address(url: str) -> str:
    """A link that shows where it leads. Backslashes would become part of it, so it has none."""
    return f"<{quote(url, safe=_SAFE_IN_ADDRESS)}>"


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
