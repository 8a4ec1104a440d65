"""The kinds of file that can be imported."""

from collections.abc import Callable
from dataclasses import dataclass

from django.core.exceptions import ValidationError

from kb.importers import dmesg, incidents, infinitehbd
from kb.importers.base import MAX_FILE_BYTES, Options, refuse
from kb.importers.staging import Staging
from registry.importers import sacct


@dataclass(frozen=True)
class Format:
    label: str
    read: Callable[[bytes, Options, Staging], None]
    # The fields of Options that it takes.
    options: tuple[str, ...]


_TABLE = Format("Incidents as CSV or Excel", incidents.read_table, incidents.TABLE_OPTIONS)
FORMATS = {
    "csv": _TABLE,
    "xlsx": _TABLE,
    "json": Format("Incidents as JSON", incidents.read_json, incidents.OPTIONS),
    "sacct": Format("Slurm jobs, from sacct", sacct.read, sacct.OPTIONS),
    "dmesg": Format("A kernel log", dmesg.read, dmesg.OPTIONS),
    "infinitehbd": Format("The InfiniteHBD fault trace", infinitehbd.read, infinitehbd.OPTIONS),
}


def check_request(format: str, data: bytes, options: Options) -> None:
    """Refuse what is wrong before a line of the file is read."""
    if format not in FORMATS:
        raise ValidationError({"format": f"Must be one of: {', '.join(FORMATS)}."})
    for name in options.given():
        if name not in FORMATS[format].options:
            raise ValidationError({name: f"This option does not apply to a {format} import."})
    if len(data) > MAX_FILE_BYTES:
        raise refuse(f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")


def like(format: str) -> list[str]:
    """The names under which a file is read in the same way."""
    return [name for name, one in FORMATS.items() if one is FORMATS[format]]
