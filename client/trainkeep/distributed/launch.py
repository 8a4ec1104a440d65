"""What torchrun, Slurm and Kubernetes say about this start of a job."""

import os
import re
import socket
import subprocess
import time

from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import HostlistError, expand

_RECORDED_VARIABLES = (
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_JOB_PARTITION",
    "TORCHELASTIC_RUN_ID",
    "JOB_NAME",
    "POD_NAME",
    "POD_NAMESPACE",
)
_RESTART_COUNTERS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
# The variables that number a launcher's processes, innermost launcher first.
_PLACES = (
    ("RANK", "WORLD_SIZE"),
    ("PET_NODE_RANK", "PET_NNODES"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("JOB_COMPLETION_INDEX", "NNODES"),
)
# What launchers call a job that nobody named.
_UNNAMED = re.compile(
    r"none|bash|sh|zsh|interactive|wrap|sbatch|srun|torchrun|trainkeep|python[\d.]*"
    r"|.*\.(sh|sbatch|slurm|py)|[0-9a-f-]{36}|\d+"
)
_SLURM_STOPS = {
    "TIMEOUT": "time_limit",
    "DEADLINE": "time_limit",
    "PREEMPTED": "preempted",
    "CANCELLED": "cancelled",
    "NODE_FAIL": "failed",
    "OUT_OF_MEMORY": "failed",
}
# Slurm's warning signal may come a minute early, on top of the time that the user asked for.
_NEAR_THE_LIMIT_SECONDS = 300


def node_name() -> str:
    """The scheduler's name for this machine. In a pod, the host name is only the pod's."""
    names = (os.environ.get(name) for name in ("TRAINKEEP_NODE", "SLURMD_NODENAME", "NODE_NAME"))
    return next(filter(None, names), socket.gethostname())


def allocated_nodes() -> list[str]:
    """Every node of the job, as far as one process can tell without asking the others."""
    for variable in ("TRAINKEEP_NODES", "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"):
        if text := os.environ.get(variable):
            try:
                return expand(text)
            except HostlistError as error:
                raise TrainkeepError(f"{variable}: {error}") from error
    return [node_name()]


def place_in_launch() -> tuple[int, int]:
    """This process's index among those that the launcher started, and their number."""
    for index, count in _PLACES:
        if os.environ.get(index, "").isdigit() and os.environ.get(count, "").isdigit():
            return int(os.environ[index]), int(os.environ[count])
    return 0, 1


def job_name() -> str | None:
    """The name that the job was given, if it is one that outlasts a restart."""
    for variable in ("SLURM_JOB_NAME", "JOB_NAME", "TORCHELASTIC_RUN_ID"):
        name = os.environ.get(variable, "").strip()
        if name and not _UNNAMED.fullmatch(name):
            return name
    return None


def restart_count(variable: str) -> int:
    """Launchers set these only after a first restart."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdigit() else 0


def is_restart() -> bool:
    """Whether a launcher, rather than a person, began this start."""
    return any(map(restart_count, _RESTART_COUNTERS))


def describe_launch() -> dict[str, str | int]:
    facts: dict[str, str | int] = {
        name.lower(): os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ
    }
    for counter in _RESTART_COUNTERS:
        facts[counter.lower()] = restart_count(counter)
    return facts


def scheduler_stop_reason() -> str | None:
    """Why Slurm is ending this job, if it is."""
    job = os.environ.get("SLURM_JOB_ID", "")
    if not job.isdigit():
        return None
    try:
        shown = subprocess.run(
            ["scontrol", "show", "job", job], capture_output=True, text=True, timeout=3
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        shown = ""
    fields = dict(re.findall(r"\b(JobState|Reason|PreemptTime)=(\S+)", shown))
    if fields.get("JobState") in _SLURM_STOPS:
        return _SLURM_STOPS[fields["JobState"]]
    # While its processes are being signalled a job shows as COMPLETING, whatever the cause.
    if fields.get("PreemptTime", "None") != "None":
        return "preempted"
    if fields.get("Reason") == "TimeLimit":
        return "time_limit"
    if fields.get("Reason") == "NodeDown":
        return "failed"
    limit = os.environ.get("SLURM_JOB_END_TIME", "")
    if limit.isdigit() and abs(int(limit) - time.time()) < _NEAR_THE_LIMIT_SECONDS:
        return "time_limit"
    return None


def outside_stop_reason() -> str:
    """The reason for a request to stop that no scheduler explains."""
    return "preempted" if "KUBERNETES_SERVICE_HOST" in os.environ else "cancelled"
