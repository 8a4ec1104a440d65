"""The little that a drill needs of Slurm. Its job is found by a name made for the drill."""

import logging
import os
import re
import subprocess
from collections.abc import Sequence

logger = logging.getLogger(__name__)


def naming_environment(job_name: str) -> dict[str, str]:
    return {"SLURM_JOB_NAME": job_name, "SBATCH_JOB_NAME": job_name}


def asks_for_gpus(command: Sequence[str]) -> bool:
    options = r"(?:^| )(?:-G ?\w|--gpus|--ntasks-per-gpu|--(?:gres|tres-per-task)[= ]\S*gpu)"
    return bool(re.search(options, " ".join(command)))


def is_running(job_name: str, path: str) -> bool:
    return "RUNNING" in _ask(path, "squeue", job_name, "--noheader", "--format=%T")


def cancel(job_name: str, path: str) -> None:
    """Give the allocation back. A killed `srun` cannot do so itself."""
    _ask(path, "scancel", job_name)


def _ask(path: str, program: str, job_name: str, *arguments: str) -> str:
    try:
        return subprocess.run(  # noqa: S603
            [program, f"--name={job_name}", f"--user={os.getuid()}", *arguments],
            env={**os.environ, "PATH": path},
            capture_output=True,
            text=True,
            timeout=30,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning("%s failed for the job %s: %s", program, job_name, error)
        return ""
