"""How the processes of a job that is ending find out why, without waiting for one another.

Each process that fails leaves its last words in a directory that all nodes share. The first with
words of each weight files them, so a job of any size sends only a few reports. The server joins
those into one incident, which takes its cause from the weightiest.
"""

import shutil
import socket
import time
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any

from trainkeep.api.client import timestamp
from trainkeep.api.disk import read_record, write_record
from trainkeep.api.errors import GuardTripped
from trainkeep.api.run_context import RunContext
from trainkeep.causes import MACHINE_CAUSES, SYMPTOMS, TAINTING_CAUSES
from trainkeep.diagnose import diagnose, mask_secrets
from trainkeep.distributed import launch
from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import compress
from trainkeep.slurm import own_job
from trainkeep.training.supervision import own_board

_FOLDER = "last-words"
_DELIVERY_SECONDS = 5.0
_KEPT_SECONDS = 86_400


class Weight(IntEnum):
    # Such as "connection closed by peer".
    SYMPTOM = 0
    CAUSE = 1
    # A fault of the very machine that tells of it.
    MACHINE = 2


class Crash:
    """A process's own account of its failure. `fields` are more of the incident's."""

    def __init__(self, title: str, log: str, *, is_local: bool = True, **fields: Any) -> None:
        """`is_local` says that the log has the output of this node alone."""
        self.title, self.log, self.fields = mask_secrets(title), mask_secrets(log), fields
        found = diagnose(self.log)
        self.weight = Weight.SYMPTOM if found.cause in (*SYMPTOMS, "none") else Weight.CAUSE
        self.cause = fields.get("cause") or ("unknown" if found.cause == "none" else found.cause)
        self.is_sure = found.cause_is_sure
        # The diagnosis, without a host's name that may not be the scheduler's.
        self.finding = found.title.removesuffix(f" on {found.node}") if self.weight else ""
        self.evidence = found.evidence[0].text.strip()[:300] if found.evidence else ""
        self.nodes: list[str] = []
        # A restart would end in the same way.
        self.is_halted = False
        if found.cause_is_sure and found.cause in MACHINE_CAUSES and not found.recovered:
            self.weight = Weight.MACHINE
            # A kernel's line says whose it is. A launcher's name for the host may be a pod's.
            here = {name.partition(".")[0] for name in (socket.gethostname(), launch.node_name())}
            is_anothers = found.xids and found.node and found.node.partition(".")[0] not in here
            self.nodes = [launch.node_name()] if is_local and not is_anothers else []

    def blame_no_machine(self) -> None:
        """The cause is certain, and every start would meet it, on any node."""
        self.weight, self.nodes = Weight.CAUSE, []
        self.is_sure = self.is_halted = True


class LastWords:
    """`role` is "rank", "wrapper" or "supervisor", and `index` tells those of one role apart."""

    def __init__(self, context: RunContext, nodes: list[str], role: str, index: int) -> None:
        self._context, self._nodes, self._role, self._index = context, nodes, role, index
        self._reporter = context.reporter
        self._directory = context.home / _FOLDER / str(context.reporter.attempt)

    def tell(self, crash: Crash, *, was_stopped: bool = False) -> str | None:
        """Leave the words, and file them if they are the first of their weight.

        Returns the attempt's reason if this process has reported it. With `was_stopped`, an error
        is a side effect of the stop, unless it is the machine's.
        """
        is_machines = crash.weight == Weight.MACHINE
        if was_stopped and not is_machines:
            return None
        was_evicted = self._has("stopped-*") and self._weight() is None
        self._leave(f"{self._role}-{self._index}", title=crash.title, weight=crash.weight.name)
        heaviest = self._weight()
        is_outweighed = heaviest is not None and heaviest > crash.weight
        if is_outweighed or (was_evicted and not is_machines):
            return None
        # A rank has the traceback and a wrapper the output around it, so one of each reports.
        if not self._claim(claim := f"first-{crash.weight:d}-{self._role}"):
            return None
        title = crash.title
        if self._role == "wrapper" and crash.finding:
            title = f"{title}: “{crash.evidence}”"
        said = {"title": title, "cause": crash.cause, "is_sure": crash.is_sure}
        nodes = [] if heaviest == crash.weight else crash.nodes
        self._leave(f"{claim}/words", nodes=nodes, is_halted=crash.is_halted, **said)
        stop = own_job.Stop() if is_machines else own_job.find_stop(self._nodes)
        if stop.lost_nodes:
            self._tell_of_lost(stop.lost_nodes)
        elif stop.reason not in (None, "failed", "lost"):
            return None
        else:
            log = crash.log if crash.log.strip() else None
            # The server finds the same cause in the log, so the next start must wait for this.
            taints = crash.cause in TAINTING_CAUSES
            self._file(crash.title, nodes=nodes or None, log=log, is_vital=taints, **crash.fields)
        return "failed"

    def note_guard(self, trip: GuardTripped) -> None:
        """A guard files its own incident. This is for a supervisor, whose server may be away."""
        if self._claim(claim := f"first-{Weight.MACHINE:d}-guard"):
            said = {"title": str(trip), "cause": trip.cause, "nodes": trip.nodes, "is_sure": True}
            self._leave(f"{claim}/words", is_guard=True, is_halted=trip.is_halted, **said)

    def claim_guarding(self) -> bool:
        """Whether this is the first wrapper to ask. Several may see the same losses."""
        self.forget_old()
        return self._claim("guarding")

    def first_cause(self) -> dict[str, Any] | None:
        """The weightiest words. Of equal ones, the first."""
        found = []
        with suppress(OSError, TrainkeepError):
            for path in self._find("first-*/words.json"):
                if words := read_record(path):
                    found.append((-int(path.parent.name.split("-")[1]), words["at"], words))
        return min(found, key=lambda each: each[:2])[2] if found else None

    def note_stop(self) -> None:
        """Say that this process was stopped from outside, so that its peers blame nobody."""
        self._leave(f"stopped-{self._index}")

    def why_ending(self, *, was_warned: bool = False) -> str | None:
        """Why the job is ending, if another process or Slurm says. This asks Slurm.

        `was_warned` says that a signal came which may have been the warning of the time limit.
        """
        if self._weight() == Weight.MACHINE:
            return "failed"
        stop = own_job.find_stop(self._nodes)
        if stop.lost_nodes:
            self._tell_of_lost(stop.lost_nodes)
        if stop.reason not in (None, "lost"):
            return stop.reason
        if self.has_failure():
            return "failed"
        return stop.reason or ("time_limit" if was_warned and stop.is_near_limit else None)

    def stand_in_for_first(self) -> None:
        """For the job's last process: report a lost node, in case it was the first process's."""
        if own_job.job_id() and (lost := own_job.find_stop(self._nodes).lost_nodes):
            self._tell_of_lost(lost)

    def has_failure(self) -> bool:
        return self._weight() is not None

    def has_cause(self) -> bool:
        return bool(self._weight())

    def has_stop(self) -> bool:
        return self._has("stopped-*")

    def were_heard(self, count: int, timeout: float) -> bool:
        """Wait until this many wrappers have been stopped or have failed."""
        deadline = time.monotonic() + timeout
        while True:
            said = [*self._find("stopped-*"), *self._find("wrapper-*")]
            if len({path.stem.partition("-")[2] for path in said}) >= count:
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)

    def forget_old(self) -> None:
        with suppress(OSError):
            for folder in self._directory.parent.iterdir():
                if folder.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)

    def _tell_of_lost(self, nodes: tuple[str, ...]) -> None:
        if self._claim(f"first-{Weight.MACHINE:d}-slurm"):
            title = f"Slurm marked {compress(nodes)} down under the job"
            self._file(title, cause="host", nodes=list(nodes))

    def _file(self, title: str, **fields: Any) -> None:
        """Also end the attempt and deliver, since the job's first process may be gone."""
        self._reporter.file_incident(title, source="crash", **fields)
        self._reporter.end_attempt("failed")
        if self._index and (client := self._context.client) and not own_board():
            with suppress(TrainkeepError, OSError):
                self._context.spool.deliver(client.with_timeout(_DELIVERY_SECONDS))

    def _leave(self, name: str, **words: Any) -> None:
        with suppress(OSError):
            facts = {"node": launch.node_name(), "at": timestamp(), **words}
            write_record(self._directory / f"{name}.json", facts)

    def _claim(self, name: str) -> bool:
        try:
            (self._directory / name).mkdir(parents=True)
        except FileExistsError:
            return False
        except OSError:
            pass  # The storage may be what failed. Too many reports are better than none.
        return True

    def _find(self, pattern: str) -> list[Path]:
        with suppress(OSError):
            return list(self._directory.glob(pattern))
        return []

    def _has(self, pattern: str) -> bool:
        return any(self._find(pattern))

    def _weight(self) -> Weight | None:
        """That of the weightiest words that have been filed."""
        claims = self._find("first-*")
        return max((Weight(int(path.name.split("-")[1])) for path in claims), default=None)
