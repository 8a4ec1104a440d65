"""Which of the allocation's nodes train, and which wait as spares."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable

from trainkeep.supervisor.launchers import Launcher, Process
from trainkeep.supervisor.memory import Memory
from trainkeep.supervisor.standing import Standing

_CHECK_EVERY_SECONDS = 3600.0
_REFRESH_SECONDS = 60.0
_FAILED_CHECK = 1


class Pool:
    def __init__(
        self,
        launcher: Launcher,
        standing: Standing,
        memory: Memory,
        size: int,
        selfcheck: bool,
        least: int | None = None,
    ) -> None:
        """`size` is the number of nodes that train, and `least` the fewest that will do."""
        self._launcher, self._standing, self._memory = launcher, standing, memory
        self.size, self.least, self._selfcheck = size, least or size, selfcheck
        self.refresh([])
        # In the order of their ranks. A spare takes over the ranks of the node that it replaces.
        self.training: list[str] = []
        self._checks: dict[str, Process] = {}
        self._checked_at: dict[str, float] = {}
        self._untestable: set[str] = set()

    def refresh(self, down: list[str]) -> None:
        self.allocated = [node for node in self._launcher.nodes() if node not in down]
        self._drained = self._launcher.drained(self.allocated)
        self._refreshed_at = time.monotonic()

    def lost_spares(self) -> list[str]:
        """Those that Slurm has drained or marked down. It is asked once a minute."""
        if time.monotonic() - self._refreshed_at < _REFRESH_SECONDS:
            return []
        before = self.spares()
        self.refresh([])
        return sorted({*before} - {*self.spares()})

    def unfit(self) -> set[str]:
        """Once the server bars a node that was put aside, it also decides when that ends."""
        standing, aside = self._standing, self._memory.put_aside
        barred = {*standing["quarantined"], *standing["barred"]}
        for node, since in list(aside.items()):
            if node in barred and standing.complete_at > since:
                del aside[node]
        return barred | aside.keys()

    def spares(self) -> list[str]:
        """Those that are ready, best first."""
        taken, suspect = self.unfit() | {*self.training, *self._drained}, self._standing["suspect"]
        ready = (node for node in self.allocated if node not in taken)
        return sorted(ready, key=lambda node: (node in self._untestable, node in suspect))

    def put_aside(self, nodes: Iterable[str]) -> None:
        self._memory.put_aside.update(dict.fromkeys(nodes, time.time()))

    def arrange(self) -> bool:
        """Choose the nodes for the next attempt. False if too few are fit."""
        usable, spares = set(self.allocated) - self.unfit(), self.spares()
        places = [node if node in usable else None for node in self.training]
        places += [None] * (self.size - len(places))
        if places.count(None) - len(spares) > self.size - self.least:
            return False
        standing_in = iter(spares)
        self.training = list(filter(None, (node or next(standing_in, None) for node in places)))
        self.stop_checks(self.training)
        return True

    def check_spares(self) -> list[str]:
        """Keep a self-check going on each spare. Returns what is to be said of those just done."""
        done = [node for node, check in self._checks.items() if check.poll() is not None]
        news = [said for node in done if (said := self._judge_check(node))]
        for node in self.spares() if self._selfcheck else ():
            due_at = self._checked_at.get(node, -_CHECK_EVERY_SECONDS) + _CHECK_EVERY_SECONDS
            if node not in self._checks and time.monotonic() >= due_at:
                command = [sys.executable, "-m", "trainkeep", "selfcheck"]
                pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
                [self._checks[node]] = self._launcher.start([node], command, **pipes)
        return news

    def _judge_check(self, node: str) -> str | None:
        check = self._checks.pop(node)
        self._checked_at[node] = time.monotonic()
        if not _has_verdict(check):
            is_new = node not in self._untestable
            self._untestable.add(node)
            text = f"The self-check could not run on the spare {node}. It will be used last."
            return text if is_new else None
        self._untestable.discard(node)
        if check.returncode != _FAILED_CHECK:
            return None
        self.put_aside([node])
        return f"The spare {node} failed its self-check. Putting it aside."

    def stop_checks(self, nodes: Iterable[str]) -> None:
        for node in self._checks.keys() & set(nodes):
            check = self._checks.pop(node)
            check.terminate()
            check.communicate()


def _has_verdict(check: Process) -> bool:
    """srun, and Python after an error, also exit with 1. Only a check prints a result."""
    said = check.communicate()[0]
    os.write(sys.stderr.fileno(), said)
    return bool(said.strip())
