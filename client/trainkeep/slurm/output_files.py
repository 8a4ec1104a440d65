"""Finds a job's output files, and reads their ends."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from trainkeep.slurm import commands
from trainkeep.slurm.accounting import Row

_TAIL_BYTES = 128 * 1024
_OPTION = r"(?<!\S)(?:-{short} ?|--{long}[= ])(\S+)"
# A file that changed this long after the job's end now holds another job's output.
_LAST_WRITE_SECONDS = 600


def read_output(row: Row, *, ask_controller: bool) -> str:
    """The end of its standard output and error. Empty if neither can be found and read."""
    paths = _from_accounting(row) or (ask_controller and _from_controller(row)) or _guessed(row)
    places = dict.fromkeys(Path(row.cells["WorkDir"], _fill(path, row)) for path in paths)
    return "".join(_tail(place, row) for place in places)


def _from_accounting(row: Row) -> list[str]:
    return [path for name in ("StdOut", "StdErr") if (path := row.cells.get(name))]


def _from_controller(row: Row) -> list[str]:
    with suppress(commands.SlurmUnavailable):
        shown = commands.show_job(row.raw_id, timeout=10)
        return [path for name in ("StdOut", "StdErr") if (path := shown.get(name))]
    return []


def _guessed(row: Row) -> list[str]:
    """From sbatch's command line, else its default. An `#SBATCH` line is in no record."""
    line = row.cells.get("SubmitLine", "")
    output = re.search(_OPTION.format(short="o", long="output"), line)
    error = re.search(_OPTION.format(short="e", long="error"), line)
    named = [found[1] for found in (output, error) if found]
    return [f"slurm-{row.id if '_' in row.id else row.raw_id}.out", *named]


def _fill(pattern: str, row: Row) -> str:
    array, _, task = row.id.partition("_")
    values = {"j": row.raw_id, "J": row.raw_id, "A": array, "a": task, "%": "%"}
    values |= {"x": row.cells["JobName"], "u": row.cells["User"]}
    return re.sub(
        r"%(\d{0,2})([jJAaxu%])", lambda found: values[found[2]].zfill(int(found[1] or 0)), pattern
    )


def _tail(path: Path, row: Row) -> str:
    """A job can name any file as its output, so only one that its user owns is read."""
    try:
        if not path.is_file():
            return ""
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            facts = os.fstat(file.fileno())
            is_own = stat.S_ISREG(facts.st_mode) and str(facts.st_uid) == row.cells["UID"]
            latest = (row.ended_at or row.started_at) + _LAST_WRITE_SECONDS
            if not (is_own and row.started_at - 1 <= facts.st_mtime <= latest):
                return ""
            file.seek(max(0, facts.st_size - _TAIL_BYTES))
            return file.read(_TAIL_BYTES).decode(errors="replace").replace("\0", "")
    except (OSError, ValueError):
        return ""
