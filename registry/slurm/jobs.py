"""One start of a Slurm job, whether it came from a file or from `trainkeep slurm sync`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, ClassVar

from trainkeep.slurm.states import ending_of

# Slurm counts whole seconds, and its clock is compared with the server's to about as much.
SLACK = timedelta(seconds=2)


@dataclass
class Job:
    KEPT_COLUMNS: ClassVar = ("cluster", "user", "account", "partition", "exitcode", "jobname")

    # As sacct shows it: `12`, `12_3` for a task of an array, or `12+1` for a part of a job.
    id: str
    started_at: datetime
    # None while it runs.
    ended_at: datetime | None = None
    state: str = ""
    # The number that the job finds in SLURM_JOB_ID.
    raw_id: str = ""
    cluster: str = ""
    restart: int | None = None
    name: str = ""
    queued_at: datetime | None = None
    nodes: list[str] = field(default_factory=list)
    node_count: int = 0
    gpus: int | None = None
    # Its nodes that went down while it ran, and when.
    lost_nodes: dict[str, datetime] = field(default_factory=dict)
    had_failed_step: bool = False
    # The end of its output, if it failed.
    log: str = ""
    # The KEPT_COLUMNS, which are stored and not interpreted.
    facts: dict[str, str] = field(default_factory=dict)

    @property
    def ids(self) -> set[str]:
        return {self.id, self.raw_id} - {""}

    @property
    def ending(self) -> tuple[str, str | None]:
        return ending_of(self.state, lost_a_node=bool(self.lost_nodes))


def ids_in(environment: Mapping[str, Any]) -> dict[str, str | None]:
    """An attempt's `job_id` and `array_task`, from what it says of its launch or its import."""
    get = environment.get
    if "imported_from" in environment:
        shown = str(get("job_id"))
        number, task = get("raw_job_id") or ("" if "_" in shown else shown), shown
    else:
        number = get("slurm_job_id")
        task = f"{get('slurm_array_job_id')}_{get('slurm_array_task_id')}"
    return {
        "job_id": str(number) if re.fullmatch(r"[\d+]{1,30}", str(number)) else None,
        "array_task": task if re.fullmatch(r"\d{1,15}_\d{1,15}", task) else None,
    }


def cluster_in(environment: Mapping[str, Any]) -> str:
    return str(environment.get("slurm_cluster_name") or environment.get("cluster") or "")


def may_be_same_cluster(first: str, second: str) -> bool:
    return not (first and second) or first.casefold() == second.casefold()


def starts_by_job(rows: Iterable[Job]) -> list[list[Job]]:
    """Each job's starts, oldest first.

    A job that goes on after losing a node has a RESIZING row and then another. They are one start.
    """
    jobs: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.started_at, row.state != "RESIZING")):
        starts = jobs[row.cluster, row.id]
        if starts and starts[-1].state == "RESIZING":
            starts[-1] = replace(
                starts[-1],
                state=row.state,
                ended_at=row.ended_at,
                lost_nodes=row.lost_nodes | starts[-1].lost_nodes,
                had_failed_step=row.had_failed_step,
                log=row.log,
            )
        else:
            starts.append(row)
    return [
        [replace(one, state="", ended_at=None) if one.state == "RESIZING" else one for one in each]
        for each in jobs.values()
    ]
