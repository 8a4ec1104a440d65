"""Starts the game day's job: under a supervisor, and once more undisturbed."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import expand
from trainkeep.slurm import own_job
from trainkeep_site.demo.game_day.controls import Controls
from trainkeep_site.server.supervisor import TRAINKEEP

# Three is the fewest ranks among which a majority can say which one computes wrongly.
RANKS = 3
# It must not take itself for part of another job that the caller happens to be in.
_FOREIGN = ("TRAINKEEP_", "TORCHELASTIC_", "PET_", "OMPI_", "KUBERNETES_")
_ON_THIS_MACHINE = {"GLOO_SOCKET_IFNAME": "lo"}


def placement(name: str) -> list[str]:
    """The supervisor's options: the nodes of the Slurm job that this is in, or pretended ones."""
    if own_job.job_id() is None:
        return [f"--rehearse-on=game-{name}-[0-{RANKS}]", "--spares=1"]
    spares = len(expand(os.environ.get("SLURM_JOB_NODELIST", ""))) - RANKS
    if spares < 1:
        raise TrainkeepError(f"A game day needs {RANKS + 1} nodes: {RANKS} to train, and a spare.")
    return [f"--spares={spares}"]


class Job:
    def __init__(self, controls: Controls, checkpoints: Path) -> None:
        self.controls = controls
        self._command = [sys.executable, "-m", "trainkeep_site.demo.game_day.rank"]
        self._command += [str(controls.directory), str(checkpoints)]
        self._checkpoints = checkpoints
        self._processes: list[subprocess.Popen[bytes]] = []
        controls.directory.mkdir(parents=True)

    def supervise(self, options: Sequence[str], settings: Mapping[str, str]) -> None:
        command = [*TRAINKEEP, "supervise", f"--checkpoint-dir={self._checkpoints}", *options]
        here = {} if own_job.job_id() else _ON_THIS_MACHINE
        self._start([*command, "--hold=0", "--", *self._command], {**settings, **here})

    def run_undisturbed(self) -> None:
        for rank in range(RANKS):
            place = {"NODE_RANK": str(rank), "NNODES": str(RANKS), "SLURM_JOB_ID": ""}
            self._start(self._command, place | _ON_THIS_MACHINE)

    @property
    def ended(self) -> bool:
        return all(process.poll() is not None for process in self._processes)

    def stop(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait()

    def last_words(self) -> str:
        return "\n".join(self.controls.read("output").splitlines()[-15:])

    def _start(self, command: list[str], settings: Mapping[str, str]) -> None:
        common = {name: text for name, text in os.environ.items() if not name.startswith(_FOREIGN)}
        environment = {**common, **settings, "CUDA_VISIBLE_DEVICES": ""}
        with (self.controls.directory / "output").open("a") as log:
            self._processes.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            )
