"""What torchrun, Slurm and Kubernetes say about this start of a job."""

import os
import re
import socket
import sys
from pathlib import Path

from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import HostlistError, expand

_RECORDED_VARIABLES = (
    "SLURM_CLUSTER_NAME",
    "SLURM_JOB_ID",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_STEP_ID",
    "SLURM_JOB_PARTITION",
    "TORCHELASTIC_RUN_ID",
    "JOB_NAME",
    "POD_NAME",
    "POD_NAMESPACE",
)
_RESTART_COUNTERS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
# What launchers call a job that nobody named.
_UNNAMED = re.compile(
    r"none|bash|sh|zsh|interactive|wrap|sbatch|srun|torchrun|trainkeep|python[\d.]*"
    r"|.*\.(sh|sbatch|slurm|py)|[0-9a-f-]{36}|\d+"
)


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


def visible_gpus() -> int | None:
    """How many GPUs this node gives the job, without loading a driver. None if none is seen."""
    if (given := os.environ.get("SLURM_GPUS_ON_NODE", "")).isdigit():
        return int(given) or None
    for variable in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if variable in os.environ:
            names = os.environ[variable].split(",")
            return sum(name.strip() not in ("", "-1", "NoDevFiles") for name in names) or None
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) or None


def is_in_kubernetes() -> bool:
    """Slurm may itself run in pods. It is then Slurm that starts and stops the job."""
    is_pod = "KUBERNETES_SERVICE_HOST" in os.environ or "JOB_COMPLETION_INDEX" in os.environ
    return is_pod and "SLURM_JOB_ID" not in os.environ


def is_under_torchrun() -> bool:
    return all(name in os.environ for name in ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"))


def is_in_notebook() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def is_by_hand() -> bool:
    """Whether a person started this, as in a pod that is used for development."""
    return is_in_notebook() or os.isatty(0)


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


def is_counted_restart() -> bool:
    """Whether a launcher says that it began this start, rather than a person."""
    return any(map(restart_count, _RESTART_COUNTERS))


def describe_launch() -> dict[str, str | int]:
    facts: dict[str, str | int] = {
        name.lower(): os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ
    }
    for counter in _RESTART_COUNTERS:
        facts[counter.lower()] = restart_count(counter)
    return facts


def outside_stop_reason() -> str:
    """The reason for a request to stop that nothing explains. Slurm's accounting may, later."""
    if "SLURM_JOB_ID" in os.environ:
        return "lost"
    return "preempted" if is_in_kubernetes() else "cancelled"
