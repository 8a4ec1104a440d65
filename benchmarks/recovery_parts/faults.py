"""Breaks things, and repairs each of them a while later."""

import contextlib
import os
import signal
import threading

import psutil

from benchmarks.recovery_parts.journal import now
from benchmarks.recovery_parts.schedule import REPAIR_SECONDS

# The batch script and the peers' rendezvous live on one node, and no way is asked to do without it.
_SPARE_THE_BATCH_NODE = ("killed_node", "hardware_crash")


class Faults:
    """`service` is trainkeep's server, or None for the ways that have none."""

    def __init__(self, job, service):
        self.job, self.service = job, service
        self._due = {}  # When each node is repaired.
        self._down = set()
        self._outage = None
        self._looked_at = 0

    def inject(self, fault):
        """Returns what was done."""
        job, kind = self.job, fault.kind
        spared = job.batch_node() if kind in _SPARE_THE_BATCH_NODE else None
        ranks = [each for _, each in sorted(job.journal.ranks.items()) if each["node"] != spared]
        victim = ranks[fault.victim % len(ranks)]
        node, pid = victim["node"], victim["pid"]
        done = {"kind": kind, "node": node, "step": job.journal.step["step"], "at": now()}
        if kind == "killed_node":
            self._kill_node(node, pid)
        elif kind == "frozen_rank":
            os.kill(pid, signal.SIGSTOP)
        elif kind == "damaged_checkpoint":
            done["damaged_step"], path = job.checkpoints()[-1]
            os.truncate(path / "model.pt", (path / "model.pt").stat().st_size // 2)
            os.kill(pid, signal.SIGKILL)  # Only a restart meets the damage.
        elif kind == "server_outage":
            self._stop_server()
            os.kill(pid, signal.SIGKILL)  # Only a restart needs the server.
        else:
            job.tell(f"faults/{node}", kind)
        if kind in ("hardware_crash", "killed_node", "slow_node", "flipped_bit"):
            self._due[node] = now() + REPAIR_SECONDS
        return done

    def is_server_away(self):
        return bool(self._outage and self._outage.is_alive())

    def is_broken(self, node):
        return (self.job.home / "faults" / node).exists()

    def repair_what_is_due(self):
        asks = self.service and not self.is_server_away()
        if asks and now() - self._looked_at > 3:
            self._looked_at = now()
            for node in self.service.nodes_out_of_service():
                self._due.setdefault(node, now() + REPAIR_SECONDS)
        for node in [node for node, moment in self._due.items() if moment < now()]:
            del self._due[node]
            (self.job.home / "faults" / node).unlink(missing_ok=True)
            if node in self._down:
                self._down.remove(node)
                self.job.slurm.set_node(node, "RESUME")
            if asks:
                self.service.return_to_service(node)

    def close(self):
        if self._outage:
            self._outage.join()
        for node in self._down:
            self.job.slurm.set_node(node, "RESUME")

    def _kill_node(self, node, pid):
        """Everything that the job runs there dies with no last word, and Slurm knows at once."""
        top = psutil.Process(pid)
        while top.parent().name() != "slurmstepd":
            top = top.parent()
        processes = [top, *top.children(recursive=True)]
        _signal(processes, signal.SIGSTOP)
        self.job.slurm.set_node(node, "DOWN", "Not responding")
        _signal(processes, signal.SIGKILL)
        self._down.add(node)

    def _stop_server(self):
        if self.service:
            self.service.kill()
            self._outage = threading.Timer(REPAIR_SECONDS, self.service.start)
            self._outage.start()


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
