"""Starts, breaks and stops the job's processes, as a cluster's scheduler would."""

import multiprocessing
import os
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

# Three is the fewest ranks among which a majority can say which one computes wrongly.
RANKS = 3
_RANK_MODULE = "trainkeep_site.demo.game_day.rank"
# Forked from one process that has imported torch, a restart takes a moment and not ten seconds.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([_RANK_MODULE])


def _shared_number(value: int) -> Any:
    # No lock: a rank that is killed while holding one would leave the others waiting.
    return _PROCESSES.RawValue("q", value)


@dataclass
class Controls:
    """What one start's ranks share with whoever started them."""

    directory: Path
    checkpoints: Path
    pause: float
    last_step: Any
    step: Any = field(default_factory=lambda: _shared_number(0))
    victim: Any = field(default_factory=lambda: _shared_number(-1))
    fault: Any = field(default_factory=lambda: _PROCESSES.RawArray("c", 16))
    pids: Any = field(default_factory=lambda: _PROCESSES.RawArray("q", RANKS))
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def rendezvous(self) -> Path:
        return self.directory / f"{self.name}.rendezvous"

    @property
    def digest_file(self) -> Path:
        return self.directory / f"{self.name}.digest"

    def fault_of(self, rank: int) -> str:
        return str(self.fault.value.decode()) if self.victim.value == rank else ""

    def clear_fault(self) -> None:
        self.victim.value = -1

    def ranks(self) -> list[int]:
        return list(self.pids)


class Job:
    """One start of the job, with a process for each of `nodes`."""

    def __init__(
        self,
        nodes: Sequence[str],
        *,
        directory: Path,
        checkpoints: Path,
        settings: Mapping[str, str],
        pause: float = 0.0,
        last_step: int = sys.maxsize,
    ) -> None:
        self.nodes = list(nodes)
        self.controls = Controls(directory, checkpoints, pause, _shared_number(last_step))
        self._processes: list[BaseProcess] = []
        # It must not take itself for part of a job that the caller happens to be in.
        foreign = ("TRAINKEEP_", "SLURM", "TORCHELASTIC_", "PET_", "OMPI_", "KUBERNETES_")
        common = {name: text for name, text in os.environ.items() if not name.startswith(foreign)}
        common.update(
            settings,
            WORLD_SIZE=str(len(nodes)),
            GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0",
            CUDA_VISIBLE_DEVICES="",
        )
        for rank, node in enumerate(nodes):
            environment = {**common, "RANK": str(rank), "TRAINKEEP_NODE": node}
            process = _PROCESSES.Process(
                target=_train, args=(rank, len(nodes), self.controls, environment), daemon=True
            )
            process.start()
            self.controls.pids[rank] = process.pid
            self._processes.append(process)

    @property
    def running(self) -> bool:
        return all(process.is_alive() for process in self._processes)

    @property
    def ended(self) -> bool:
        return not any(process.is_alive() for process in self._processes)

    def inject(self, kind: str, rank: int) -> None:
        if kind == "kill_node":
            self._processes[rank].kill()
        else:
            self.controls.fault.value = kind.encode()
            self.controls.victim.value = rank

    def stop(self, patience: float = 0.0) -> None:
        """Let ranks that are already leaving finish their reports, then kill the rest."""
        deadline = time.monotonic() + patience
        for process in self._processes:
            process.join(max(0.0, deadline - time.monotonic()))
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def last_words(self) -> str:
        logs = sorted(self.controls.directory.glob("rank-*.log"))
        return "\n".join(
            f"{log.stem}: {line}"
            for log in logs
            for line in log.read_text(errors="replace").splitlines()[-3:]
        )


def _train(*arguments: Any) -> None:
    from trainkeep_site.demo.game_day.rank import train

    train(*arguments)
