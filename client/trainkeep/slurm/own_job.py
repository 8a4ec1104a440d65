"""What Slurm can tell a job about itself. Only one or two processes of a job should ask."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from trainkeep.hostlist import compress
from trainkeep.slurm import commands
from trainkeep.slurm.commands import SlurmUnavailable
from trainkeep.slurm.states import ENDINGS, NODE_FAILURES

# A stopping job has 30 s by default, and needs most of them to save.
_SECONDS = 5.0
# Only the accounting knows of a preemption, and on a busy cluster it hears of one late.
_ACCOUNTING_SECONDS = 10.0
# Slurm's warning signal may come a minute early, on top of the time that the user asked for.
_NEAR_THE_LIMIT_SECONDS, _NEAR_THE_LIMIT_SHARE = 900, 0.1
_REQUEUED_AT_LIMIT = "requeued at the limit"


@dataclass(frozen=True)
class Start:
    queued_at: float | None = None
    allocated_at: float | None = None
    gpus_per_node: float | None = None


@dataclass(frozen=True)
class Stop:
    """`reason` is None while Slurm is not ending the job, or does not say."""

    reason: str | None = None
    lost_nodes: tuple[str, ...] = ()
    is_near_limit: bool = False


def job_id() -> str | None:
    text = os.environ.get("SLURM_JOB_ID", "")
    return text if text.isdecimal() else None


def find_start() -> Start:
    shown = _shown()
    gpus = commands.gpus_in(shown.get("AllocTRES") or shown.get("TRES", ""))
    nodes = shown.get("NumNodes", "")
    return Start(
        queued_at=_time(shown.get("EligibleTime")),
        allocated_at=_time(shown.get("StartTime") or os.environ.get("SLURM_JOB_START_TIME")),
        gpus_per_node=gpus / int(nodes) if gpus and nodes.isdecimal() else None,
    )


def find_time_allowed() -> tuple[float, float] | None:
    """When the job began and when its time is up, if it has a limit."""
    return _time_allowed(_shown())


def why_not_requeueable() -> str | None:
    shown = _shown()
    if "0" in (shown.get("Requeue"), shown.get("BatchFlag")):
        return "This job cannot be requeued. Submit it with `sbatch --requeue`."
    return None


def is_requeued(shown: dict[str, str]) -> bool:
    """Whether Slurm has requeued the job since this process started. `shown` are its fields."""
    return shown.get("Restarts", "0") != os.environ.get("SLURM_RESTART_COUNT", "0")


def find_stop(nodes: list[str]) -> Stop:
    """Why Slurm is stopping the job, or the part of it that runs on these nodes."""
    if not (job := job_id()):
        return Stop()
    shown = _shown()
    if not shown:
        return Stop(is_near_limit=_is_near_limit(shown))
    was_requeued = is_requeued(shown)
    # While its processes are being signalled, a job shows as COMPLETING whatever the cause.
    is_ending = was_requeued or shown.get("JobState") not in ("RUNNING", "SUSPENDED")
    state = (_accounted_state(job) or shown.get("JobState")) if is_ending else None
    if (
        state in ENDINGS
        and ENDINGS[state][0] not in ("failed", "completed")
        and state != "REQUEUED"
    ):
        return Stop(ENDINGS[state][0])
    everywhere = os.environ.get("SLURM_JOB_NODELIST") if state in NODE_FAILURES else None
    if lost := down_among(compress(nodes)) or (everywhere and down_among(everywhere)):
        return Stop("failed", lost)
    if state == _REQUEUED_AT_LIMIT:
        return Stop("time_limit")
    if state in ENDINGS:
        return Stop("cancelled" if state == "COMPLETED" else ENDINGS[state][0])
    if shown.get("PreemptTime", "None") != "None":
        return Stop("preempted")
    if shown.get("Reason") in ("TimeLimit", "NodeDown"):
        return Stop("time_limit" if shown["Reason"] == "TimeLimit" else "failed")
    if is_ending:
        # Without accounting, a preemption looks like a lost node that the job did not train on.
        return Stop("lost" if was_requeued else "cancelled")
    return Stop(is_near_limit=_is_near_limit(shown))


def _shown() -> dict[str, str]:
    if job := job_id():
        with suppress(SlurmUnavailable):
            return commands.show_job(job, _SECONDS)
    return {}


def _accounted_state(job: str) -> str | None:
    """How the job's latest start ended. The accounting hears of that a moment after the job."""
    deadline = time.monotonic() + _ACCOUNTING_SECONDS
    query = ("--allocations", "--duplicates", "--noheader", "--parsable2", f"--jobs={job}")
    with suppress(SlurmUnavailable):
        while (left := deadline - time.monotonic()) > 0:
            columns = "--format=JobIDRaw,Start,State,TimelimitRaw"
            table = commands.ask("sacct", *query, columns, timeout=left)
            rows = [line.split("|") for line in table.splitlines()]
            started = [row for row in rows if len(row) == 4 and row[0] == job and _time(row[1])]
            state = started[-1][2].partition(" ")[0] if started else ""
            if state == "REQUEUED" and started[-1][3].isdecimal():
                # Many scripts requeue themselves when they are warned of the time limit.
                start, allowed = float(started[-1][1]), 60 * float(started[-1][3])
                if time.time() - start > max(allowed / 2, allowed - _margin(allowed)):
                    return _REQUEUED_AT_LIMIT
            if state in ENDINGS and state != "RESIZING":
                return state
            time.sleep(0.3)
    return None


def down_among(hosts: str, states: str = "down") -> tuple[str, ...]:
    if not hosts:
        return ()
    with suppress(SlurmUnavailable):
        query = ("--noheader", "--Node", f"--states={states}", f"--nodes={hosts}", "--format=%N")
        return tuple(sorted(set(commands.ask("sinfo", *query, timeout=_SECONDS).split())))
    return ()


def _time_allowed(shown: dict[str, str]) -> tuple[float, float] | None:
    limit = _time(shown.get("EndTime") or os.environ.get("SLURM_JOB_END_TIME"))
    start = _time(shown.get("StartTime") or os.environ.get("SLURM_JOB_START_TIME"))
    return None if limit is None else (start or limit, limit)


def _is_near_limit(shown: dict[str, str]) -> bool:
    if (allowed := _time_allowed(shown)) is None:
        return False
    start, limit = allowed
    return abs(limit - time.time()) < _margin(limit - start)


def _margin(allowed: float) -> float:
    return max(_NEAR_THE_LIMIT_SECONDS, _NEAR_THE_LIMIT_SHARE * allowed)


def _time(text: str | None) -> float | None:
    return float(text) if text and text.isdecimal() else None
