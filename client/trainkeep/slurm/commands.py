"""Runs Slurm's own commands, with every time as Unix seconds."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from datetime import datetime, timezone
from typing import IO

from trainkeep.errors import TrainkeepError
from trainkeep.slurm.signals import deaf_children

# A user's own settings for these commands would change their columns, or leave rows out.
_PREFERENCES = ("SACCT_", "SCONTROL_", "SINFO_", "SQUEUE_")


class SlurmUnavailable(TrainkeepError):
    """A command is missing, failed, or did not finish in time."""


def ask(*command: str, timeout: float) -> str:
    return "".join(read_lines(*command, timeout=timeout))


def read_lines(*command: str, timeout: float) -> Iterator[str]:
    """The command's output, which may be too long to hold in memory. It is whole, or none."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="\n") as output:
        try:
            status, errors = _run(command, output, timeout)
        except OSError as error:
            raise SlurmUnavailable(f"Cannot run {command[0]}: {error.strerror}.") from error
        except subprocess.TimeoutExpired as error:
            raise SlurmUnavailable(f"{command[0]} did not answer in {timeout:g} s.") from error
        if status:
            complaint = " ".join(errors.decode(errors="replace").split())[-300:]
            raise SlurmUnavailable(f"{command[0]} failed: {complaint or status}")
        output.seek(0)
        yield from output


def _run(command: tuple[str, ...], output: IO[str], timeout: float) -> tuple[int, bytes]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_PREFERENCES)}
    environment |= {"SLURM_TIME_FORMAT": "%s", "TZ": "UTC"}
    # A job asks most when Slurm is signalling all its processes.
    with deaf_children():
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
        )
    with process:
        try:
            errors = process.communicate(timeout=timeout)[1]
        finally:
            process.kill()
    return process.returncode, errors


def seconds(text: str | None) -> int | None:
    """A time that a command printed. None for `Unknown` and the like."""
    if (text or "").lower() in ("", "none", "unknown", "n/a"):
        return None
    if not re.fullmatch(r"\d{1,10}", text or ""):
        raise ValueError(f"{text!r:.40} is not a time")
    return int(text or "")


def as_argument(moment: float) -> str:
    return datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S")


def show_job(job_id: str, timeout: float) -> dict[str, str]:
    """The fields of `scontrol show job`. Slurm forgets a job five minutes after its end."""
    lines = ask("scontrol", "--oneliner", "show", "job", job_id, timeout=timeout).splitlines()
    # For the id of an array, it shows every task.
    line = next((each for each in lines if each.startswith(f"JobId={job_id} ")), "")
    return dict(re.findall(r"(?<!\S)([A-Z][\w/:]*)=(.*?)(?= [A-Z][\w/:]*=|\s*$)", line))


def gpus_in(resources: str) -> int | None:
    """The GPUs in a list such as `cpu=64,gres/gpu=8,gres/gpu:h100=8`."""
    if total := re.search(r"gres/gpu=(\d{1,7})\b", resources, re.IGNORECASE):
        return int(total[1])
    by_model = re.findall(r"gres/gpu:[^=,]+=(\d{1,7})\b", resources, re.IGNORECASE)
    return sum(map(int, by_model)) or None
