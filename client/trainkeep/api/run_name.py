"""Which run a job belongs to."""

import os
import re
from dataclasses import dataclass

from trainkeep.api.run_context import checked_run_name, is_switched_on
from trainkeep.distributed import launch
from trainkeep.errors import TrainkeepError

# `trainkeep run` passes the run name in TRAINKEEP_RUN, and also here if it only inferred the name.
INFERRED_VARIABLE = "TRAINKEEP_INFERRED_RUN"


@dataclass(frozen=True)
class RunName:
    name: str
    # The user gave no name, so this is the job's name, which an earlier job may also have had.
    is_inferred: bool = False
    # The name that was given, if this array task's id had to be added to it.
    array_run: str | None = None


def find_run_name(given: str | None, *, how_to_give: str) -> RunName:
    """The name that was given, else TRAINKEEP_RUN, else the job's. Each array task gets its own."""
    chosen = given or os.environ.get("TRAINKEEP_RUN")
    name = chosen or launch.job_name()
    if not name:
        raise TrainkeepError(f"The run has no name: set TRAINKEEP_RUN, or {how_to_give}.")
    is_inferred = not chosen or (not given and name == os.environ.get(INFERRED_VARIABLE))
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    if not task.isdigit() or is_switched_on("TRAINKEEP_ARRAY_SHARES_RUN"):
        return RunName(checked_run_name(name), is_inferred)
    if chosen and re.search(rf"(?<!\d)0*{task}$", name):
        return RunName(checked_run_name(name), is_inferred)
    return RunName(checked_run_name(f"{name}-{task}"), is_inferred, chosen)
