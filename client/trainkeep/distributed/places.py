"""Which of a launch's processes this is, and how many there are."""

import os
import re
from collections.abc import Sequence

from trainkeep.distributed.launch import is_in_kubernetes, is_under_torchrun
from trainkeep.errors import TrainkeepError

# The variables that number a launcher's processes. In a PyTorchJob, WORLD_SIZE counts the ranks
# that torchrun has yet to start, so the PET_ variables, which count pods, go before it.
_PLACES = (
    ("PET_NODE_RANK", "PET_NNODES"),
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def place_in_launch(command: Sequence[str]) -> tuple[int, int]:
    """This wrapper's index among those that were started with it, and their number."""
    if is_under_torchrun():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if is_in_kubernetes() and (place := _place_of_pod(" ".join(command))):
        return place
    return _first_place(_PLACES)


def count_processes() -> int:
    """For a trainer: how many processes its launcher says that the job has."""
    return _first_place([("RANK", "WORLD_SIZE"), *_PLACES, ("JOB_COMPLETION_INDEX", "NNODES")])[1]


def _first_place(places: Sequence[tuple[str, str]]) -> tuple[int, int]:
    for index, count in places:
        if os.environ.get(index, "").isdigit() and os.environ.get(count, "").isdigit():
            return int(os.environ[index]), int(os.environ[count])
    return 0, 1


def _place_of_pod(command: str) -> tuple[int, int] | None:
    """An Indexed Job or a JobSet numbers its pods, and only torchrun is told how many there are."""
    get = os.environ.get
    count = _option(command, "nnodes") or get("PET_NNODES") or get("NNODES")
    index = _option(command, "node[-_]rank") or get("PET_NODE_RANK") or get("NODE_RANK")
    index = index or get("JOB_COMPLETION_INDEX") or get("RANK") or ""
    if not (sizes := re.fullmatch(r"(\d+)(?::(\d+))?", count or "")):
        return None
    least, most = int(sizes[1]), int(sizes[2] or sizes[1])
    if most == 1:
        return 0, 1
    if least == most and index.isdigit() and int(index) < most:
        return int(index), most
    raise TrainkeepError(
        "The pods of this job come and go, or have no numbers, so one wrapper to a pod cannot give "
        "them all the same resume point. Put the wrapper inside torchrun: "
        "torchrun --no-python trainkeep run ... -- python train.py"
    )


def _option(command: str, name: str) -> str | None:
    """The value of one of torchrun's options, also where a shell has yet to expand it."""
    found = re.search(rf"--{name}[= ]+[\"']?([\w:${{}}]+)", command)
    value = os.path.expandvars(found[1]) if found else ""
    return value if re.fullmatch(r"[\d:]+", value) else None
