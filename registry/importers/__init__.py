"""Import a file: all of it or none, and only once. The command, the API and the pages call this."""

from collections.abc import Callable
from dataclasses import dataclass, fields

from django.core.exceptions import ValidationError
from django.db import transaction

from kb.importers import dmesg, incidents, infinitehbd
from kb.importers.base import MAX_FILE_BYTES, Options, Outcome, Store, refuse
from registry.importers import sacct
from trainkeep_site.core.locks import lock_history

__all__ = ["FORMATS", "MAX_FILE_BYTES", "Format", "Options", "Outcome", "import_file"]


@dataclass(frozen=True)
class Format:
    label: str
    read: Callable[[bytes, Options], Store]
    # The fields of Options that it takes.
    options: tuple[str, ...]


FORMATS = {
    "csv": Format("Incidents as CSV", incidents.read_csv, incidents.OPTIONS),
    "json": Format("Incidents as JSON", incidents.read_json, incidents.OPTIONS),
    "sacct": Format("Slurm jobs, from sacct", sacct.read, sacct.OPTIONS),
    "dmesg": Format("A kernel log", dmesg.read, dmesg.OPTIONS),
    "infinitehbd": Format("The InfiniteHBD fault trace", infinitehbd.read, infinitehbd.OPTIONS),
}


def import_file(
    format: str, data: bytes, options: Options, *, actor: str, preview: bool = False
) -> Outcome:
    """Store what a file holds. A preview does the same, and then takes it back.

    Raises ValidationError, keyed by `file` (one message for each bad line) or by an option.
    """
    if format not in FORMATS:
        raise ValidationError({"format": f"Must be one of: {', '.join(FORMATS)}."})
    for option in fields(options):
        if getattr(options, option.name) and option.name not in FORMATS[format].options:
            raise ValidationError(
                {option.name: f"This option does not apply to a {format} import."}
            )
    if len(data) > MAX_FILE_BYTES:
        raise refuse(f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB. Split it.")
    store = FORMATS[format].read(data, options)
    with transaction.atomic():
        lock_history()
        outcome = store(actor)
        transaction.set_rollback(preview)
    outcome.preview = preview
    return outcome
