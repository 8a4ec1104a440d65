"""What a row of `sacct` says about one start of a job."""

import re
import unicodedata
from datetime import datetime, timedelta

from django.core.exceptions import ValidationError

from kb.fleet.inventory import node_names
from kb.importers.base import quote
from kb.importers.tables import TimeReader
from registry.slurm.jobs import Job
from trainkeep.slurm.commands import gpus_in
from trainkeep.slurm.states import ENDINGS, UNFINISHED
from trainkeep.times import TimeError, parse_duration

_JOB_ID = re.compile(r"\d{1,12}(?:_(?:\d+|\[[\d,%:+-]*\]?)|\+\d+)?(\..+)?")


class Skip(Exception):
    """The row is sound but is no finished job. The argument says what it is."""


def read_job(cells: dict[str, str], times: TimeReader) -> Job:
    job_id = cells.get("jobid") or cells.get("jobidraw", "")
    if "." in job_id and job_id[:1].isdecimal() and _JOB_ID.fullmatch(job_id):
        raise Skip("job steps")
    if not _JOB_ID.fullmatch(job_id):
        raise ValidationError({"JobID": _unreadable(job_id, "a job id")})
    state = _state(cells.get("state", ""))
    if state in UNFINISHED:
        raise Skip("jobs still running")
    unplaced = cells.get("nodelist", "").casefold() == "none assigned"
    started_at = times.read(cells.get("start", ""), "Start", fold=0)
    if state == "PENDING" or unplaced or started_at is None:
        raise Skip("jobs that never started")
    started_at, ended_at = _span(started_at, cells, times)

    nodes = _hosts(cells.get("nodelist", ""), "NodeList")
    failed = _hosts(cells.get("failednode", ""), "FailedNode")
    if not failed and len(nodes) == 1 and ENDINGS.get(state, ("", ""))[1] == "host":
        failed = nodes
    # A job that waited for another was not yet queueing for machines.
    queued_at = times.read(cells.get("eligible", ""), "Eligible", fold=0)
    queued_at = queued_at or times.read(cells.get("submit", ""), "Submit", fold=0)
    counted = cells.get("nnodes") or cells.get("allocnodes", "")
    return Job(
        id=job_id,
        raw_id=raw_id if (raw_id := cells.get("jobidraw", "")).isdecimal() else "",
        cluster=cells.get("cluster", "")[:200],
        name=unicodedata.normalize("NFC", cells.get("jobname", "")).strip('"'),
        state=state,
        queued_at=queued_at if queued_at and queued_at <= started_at else None,
        started_at=started_at,
        ended_at=ended_at,
        nodes=nodes,
        node_count=len(nodes) or (int(counted) if re.fullmatch(r"\d{1,7}", counted) else 0),
        gpus=gpus_in(cells.get("alloctres", "")),
        lost_nodes=dict.fromkeys(failed, ended_at),
        facts={name: cells[name][:200] for name in Job.KEPT_COLUMNS if name in cells},
    )


def _state(text: str) -> str:
    words = re.sub(r"(?i) by .*", "", text).upper()
    if not re.fullmatch(r"[A-Z][A-Z_ -]{1,30}\+?", words):
        raise ValidationError({"State": _unreadable(text, "a job state")})
    state = re.sub(r"[ -]", "_", words.rstrip("+ ")).replace("CANCELED", "CANCELLED")
    whole = [name for name in (*ENDINGS, *UNFINISHED) if name.startswith(state)]
    return whole[0] if words.endswith("+") and len(whole) == 1 else state


def _span(start: datetime, cells: dict[str, str], times: TimeReader) -> tuple[datetime, datetime]:
    """The start and the end. In the hour that happens twice, the job's length tells which."""
    elapsed = _elapsed(cells.get("elapsedraw") or cells.get("elapsed", ""))
    end = times.read(cells.get("end", ""), "End", fold=0)
    if end is None:
        if "end" in cells or elapsed is None:
            raise Skip("jobs still running")
        return start, start + elapsed
    starts = {start, times.read(cells["start"], "Start", fold=1) or start}
    ends = {end, times.read(cells["end"], "End", fold=1) or end}
    spans = sorted((first, last) for first in starts for last in ends if first <= last)
    if not spans:
        raise ValidationError({"End": f"{quote(cells['end'])} is before the start."})
    return min(spans, key=lambda span: abs(span[1] - span[0] - (elapsed or timedelta())))


def _elapsed(text: str) -> timedelta | None:
    try:
        seconds = parse_duration(f"0:{text}" if text.count(":") == 1 else text)
    except TimeError:
        return None
    return timedelta(seconds=seconds) if seconds < 10**9 else None


def _hosts(text: str, column: str) -> list[str]:
    if text.endswith("+"):
        raise ValidationError({column: _unreadable(text, "a host list")})
    return [] if text.casefold() in ("none", "(null)", "n/a") else node_names(text, column)


def _unreadable(text: str, what: str) -> str:
    if text.endswith("+"):
        return f"{quote(text)} was cut short by sacct. Run it with --parsable2."
    return f"{quote(text)} is not {what}."
