"""Reads the starts of jobs from `sacct`."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from trainkeep.slurm import commands
from trainkeep.slurm.states import UNFINISHED

_SECONDS = 600.0
_COLUMNS = (
    *("JobID", "JobIDRaw", "State", "Submit", "Eligible", "Start", "End", "NodeList", "AllocTRES"),
    *("ExitCode", "DerivedExitCode", "UID", "User", "Account", "Partition", "JobName", "WorkDir"),
)
# Slurm 22.05 has only the first of these.
_NEWER_COLUMNS = ("SubmitLine", "FailedNode", "Restarts", "StdOut", "StdErr")
_IDS_AT_ONCE = 500
# A requeue submits the job again at once. A much later row with the same id is another job.
_REQUEUED_WITHIN_SECONDS = 3600

Complain = Callable[[str], None]


@dataclass
class Row:
    """One start of a job. `cells` has every column, by its name."""

    id: str
    raw_id: str
    state: str
    submitted_at: int | None
    queued_at: int | None
    started_at: int
    # None while it runs.
    ended_at: int | None
    restart: int | None
    cells: dict[str, str]


class Accounting:
    """`complain` is told of each row that cannot be read, which is then left out."""

    def __init__(self, complain: Complain) -> None:
        self._complain = complain
        offered = commands.ask("sacct", "--helpformat", timeout=60).split()
        self._columns = [*_COLUMNS, *(name for name in _NEWER_COLUMNS if name in offered)]

    def of_jobs(self, job_ids: list[str]) -> Iterator[list[Row]]:
        """All starts of each of these jobs, oldest first."""
        for first in range(0, len(job_ids), _IDS_AT_ONCE):
            wanted = job_ids[first : first + _IDS_AT_ONCE]
            jobs: dict[str, list[Row]] = {key: [] for key in wanted}
            for row in self._rows(f"--jobs={','.join(wanted)}"):
                jobs.get(row.raw_id, []).append(row)
            for rows in filter(None, jobs.values()):
                yield _counting_restarts(sorted(rows, key=lambda row: row.started_at))

    def ended_between(self, since: float, until: float) -> Iterator[Row]:
        start, end = commands.as_argument(since), commands.as_argument(until)
        for row in self._rows(f"--starttime={start}", f"--endtime={end}"):
            if row.ended_at is not None and since <= row.ended_at <= until:
                yield row

    def _rows(self, *selection: str) -> Iterator[Row]:
        # sacct escapes nothing, and users choose their jobs' names. They cannot guess this.
        delimiter = f"|{secrets.token_hex(4)}|"
        lines = commands.read_lines(
            *("sacct", "--allusers", "--allocations", "--duplicates", "--noheader", "--parsable"),
            *(f"--delimiter={delimiter}", f"--format={','.join(self._columns)}", *selection),
            timeout=_SECONDS,
        )
        for text in _records(lines, delimiter, len(self._columns)):
            cells = text.removesuffix("\n").removesuffix(delimiter).split(delimiter)
            try:
                if len(cells) != len(self._columns):
                    raise ValueError(f"it has {len(cells)} fields, not {len(self._columns)}")
                if row := _row(dict(zip(self._columns, cells, strict=True))):
                    yield row
            except ValueError as error:
                self._complain(f"Skipped the accounting row {cells[0].strip()!r:.60}: {error}.")


def _records(lines: Iterable[str], delimiter: str, width: int) -> Iterator[str]:
    """A job's name or command may have line breaks, so a row can take several lines."""
    starts_row = re.compile(rf"\d[\w+\[\],%:-]*{re.escape(delimiter)}\d+{re.escape(delimiter)}")
    text = ""
    for line in lines:
        if text and starts_row.match(line):
            yield text
            text = ""
        text += line if text or line.strip() else ""
        if text.count(delimiter) >= width:
            yield text
            text = ""
    if text:
        yield text


def _row(cells: dict[str, str]) -> Row | None:
    """None for a job that has not started."""
    state = cells["State"].partition(" ")[0]
    started_at = commands.seconds(cells["Start"])
    if started_at is None or state == "PENDING" or cells["NodeList"] == "None assigned":
        return None
    submitted_at, restarts = commands.seconds(cells["Submit"]), cells.get("Restarts", "")
    return Row(
        id=cells["JobID"],
        raw_id=cells["JobIDRaw"],
        state=state,
        submitted_at=submitted_at,
        # A job that waited for another was not yet queueing for machines.
        queued_at=commands.seconds(cells["Eligible"]) or submitted_at,
        started_at=started_at,
        ended_at=None if state in UNFINISHED else commands.seconds(cells["End"]),
        restart=int(restarts) if restarts.isdecimal() else None,
        cells=cells,
    )


def _counting_restarts(rows: list[Row]) -> list[Row]:
    before = None
    for row in rows:
        if row.restart is None:
            gap = (row.submitted_at or 0) - (before.ended_at or 0) if before else None
            row.restart = 0
            if before and gap is not None and gap <= _REQUEUED_WITHIN_SECONDS:
                row.restart = (before.restart or 0) + (before.state != "RESIZING")
        before = row
    return rows
