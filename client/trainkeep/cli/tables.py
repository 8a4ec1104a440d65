"""What the registry's commands share: naming a checkpoint, and printing tables."""

from collections.abc import Sequence

from trainkeep.api.aliases import is_reference, resolve
from trainkeep.api.client import Client


def checkpoint_id(client: Client, text: str) -> str:
    """The id that was given, or that of the checkpoint which `RUN@ALIAS` gives."""
    return resolve(text, client).id if is_reference(text) else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _printable(cell: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(cell))


def size(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:,.1f} {unit}"
    return f"{count:.0f} B"
