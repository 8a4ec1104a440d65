"""What an attempt can say of the time before it began: its wait in the queue, and its start-up."""

import os
import time
from pathlib import Path
from typing import Any

from trainkeep.api.client import timestamp
from trainkeep.api.clock import now
from trainkeep.distributed import launch
from trainkeep.slurm import own_job

# The processes that have opened an attempt. Only the first attempt of each waited for its imports.
_have_begun: set[int] = set()


def describe_beginning(started_at: float, node_count: int, gpus: int | None) -> dict[str, Any]:
    """Fields of a new attempt. `gpus` are those that its processes can see, if they know."""
    start = own_job.find_start()
    allocated_at = min(start.allocated_at or _process_start() or started_at, started_at)
    _have_begun.add(os.getpid())
    return {
        "queued_at": start.queued_at and timestamp(min(start.queued_at, allocated_at)),
        "allocated_at": timestamp(allocated_at),
        "started_at": timestamp(started_at),
        "gpus": round(start.gpus_per_node * node_count) if start.gpus_per_node else gpus,
    }


def _process_start() -> float | None:
    """Known on Linux only. A notebook may have been idle for hours, so it does not count."""
    if os.getpid() in _have_begun or launch.is_in_notebook():
        return None
    try:
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    except OSError:
        return None
    return now() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
