"""Where a supervisor's wrappers run: on the nodes of a Slurm allocation, or on this machine."""

import os
import re
import socket
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from trainkeep.hostlist import compress, expand
from trainkeep.slurm import commands, own_job
from trainkeep.slurm.commands import SlurmUnavailable
from trainkeep.slurm.signals import deaf_children

_SLURM_SECONDS = 20.0
# Below the range that the kernel hands out by itself.
_FIRST_PORT, _PORTS = 20_000, 10_000
# These describe the allocation. srun would take them for the size of each step.
_SIZES = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_TASKS_PER_NODE", "SLURM_GPUS")

Process = subprocess.Popen[bytes]


class Launcher(Protocol):
    def nodes(self) -> list[str]:
        """Those that the job has now."""

    def start(self, nodes: Sequence[str], command: Sequence[str], **how: Any) -> list[Process]:
        """Run the command once on each node. `how` is for `subprocess.Popen`."""

    def meeting_place(self, first_node: str) -> tuple[str, int]:
        """An address and a port at which the ranks of a new attempt can find the first one."""

    def answers(self, node: str) -> bool: ...

    def are_down(self, nodes: Sequence[str]) -> bool:
        """Whether the scheduler has marked all of them down."""

    def drained(self, nodes: Sequence[str]) -> set[str]:
        """Those of them that the scheduler would give to no new job."""

    def time_allowed(self) -> tuple[float, float] | None:
        """When the allocation began and when it ends, if it has a limit."""

    def requeue(self, without: Sequence[str], again: Sequence[str]) -> str | None:
        """Returns why that is not possible, if it is not. `again` are no longer to be avoided."""


class SlurmLauncher:
    def __init__(self, job: str) -> None:
        self._job = job
        self._nodes = expand(os.environ.get("SLURM_JOB_NODELIST", ""))

    def nodes(self) -> list[str]:
        """With --no-kill, a node that goes down leaves the allocation."""
        with suppress(SlurmUnavailable):
            shown = commands.show_job(self._job, _SLURM_SECONDS)
            self._nodes = _nodes_in(shown, "NodeList") or self._nodes
        return self._nodes

    def start(self, nodes: Sequence[str], command: Sequence[str], **how: Any) -> list[Process]:
        size = (f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", "--ntasks-per-node=1")
        # The supervisor stops the other nodes itself, once they have left their last words.
        manners = ("--kill-on-bad-exit=0", "--wait=0", "--overlap", "--cpu-bind=none", "--quiet")
        step = ("srun", *size, f"--nodelist={compress(nodes)}", *manners, "--export=ALL")
        environment = {name: value for name, value in os.environ.items() if name not in _SIZES}
        return [subprocess.Popen([*step, *command], env=environment, **how)]

    def meeting_place(self, first_node: str) -> tuple[str, int]:
        address = first_node
        with suppress(SlurmUnavailable):
            shown = commands.ask("scontrol", "show", "node", first_node, timeout=_SLURM_SECONDS)
            address = next(iter(re.findall(r"\bNodeAddr=(\S+)", shown)), first_node)
        return address, _FIRST_PORT + uuid.uuid4().int % _PORTS

    def answers(self, node: str) -> bool:
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with deaf_children():
            [probe] = self.start([node], ["true"], **quiet)
        try:
            return probe.wait(_SLURM_SECONDS) == 0
        except subprocess.TimeoutExpired:
            probe.kill()
            probe.wait()
            return False

    def are_down(self, nodes: Sequence[str]) -> bool:
        return set(own_job.down_among(compress(nodes))) >= set(nodes)

    def drained(self, nodes: Sequence[str]) -> set[str]:
        return set(own_job.down_among(compress(nodes), "down,drain,fail"))

    def time_allowed(self) -> tuple[float, float] | None:
        return own_job.find_time_allowed()

    def requeue(self, without: Sequence[str], again: Sequence[str]) -> str | None:
        """The job is never held, so it starts again even if this process dies half way.

        Slurm takes exclusions only once the job is pending, and signals this process by then.
        """
        try:
            shown = commands.show_job(self._job, _SLURM_SECONDS)
            if not own_job.is_requeued(shown):
                commands.ask("scontrol", "requeue", self._job, timeout=_SLURM_SECONDS)
        except SlurmUnavailable as error:
            return str(error)
        excluded = set(_nodes_in(shown, "ExcNodeList"))
        if (wanted := (excluded - set(again)) | set(without)) != excluded:
            change = [f"JobId={self._job}", f"ExcNodeList={compress(wanted)}"]
            # A job that both asks for a node and excludes it would wait for ever.
            required = set(_nodes_in(shown, "ReqNodeList"))
            if required & wanted:
                change.append(f"ReqNodeList={compress(required - wanted)}")
            # If this fails, the next start finds the nodes unfit, and leaves them again.
            with suppress(SlurmUnavailable):
                commands.ask("scontrol", "update", *change, timeout=_SLURM_SECONDS)
        return None


def _nodes_in(shown: dict[str, str], field: str) -> list[str]:
    """Slurm shows an empty list of nodes as `(null)`."""
    return expand(shown.get(field, "").removeprefix("(null)"))


class LocalLauncher:
    """One node, or for a rehearsal several names that are all this machine."""

    def __init__(self, nodes: list[str]) -> None:
        self._nodes = nodes

    def nodes(self) -> list[str]:
        return self._nodes

    def start(self, nodes: Sequence[str], command: Sequence[str], **how: Any) -> list[Process]:
        return [
            subprocess.Popen(command, env={**os.environ, "TRAINKEEP_NODE": node}, **how)
            for node in nodes
        ]

    def meeting_place(self, first_node: str) -> tuple[str, int]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            return "127.0.0.1", free.getsockname()[1]

    def answers(self, node: str) -> bool:
        """A lone node is running the supervisor. In a rehearsal, a node is its wrapper."""
        return len(self._nodes) == 1

    def are_down(self, nodes: Sequence[str]) -> bool:
        return False

    def drained(self, nodes: Sequence[str]) -> set[str]:
        return set()

    def time_allowed(self) -> tuple[float, float] | None:
        return None

    def requeue(self, without: Sequence[str], again: Sequence[str]) -> str | None:
        return "there is no Slurm job"
