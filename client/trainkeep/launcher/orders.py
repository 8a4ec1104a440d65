"""A wrapper's side of `trainkeep supervise`.

The supervisor writes a line of JSON for each order to the wrapper's standard input, which srun
carries to every node. The first line is the plan. The end of the input means that it has died.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainkeep.api.run_context import RunContext
from trainkeep.distributed import launch
from trainkeep.errors import TrainkeepError
from trainkeep.hangs import probe, sampling
from trainkeep.launcher import leftovers
from trainkeep.launcher.signals import Signals
from trainkeep.launcher.wrapper_start import Plan
from trainkeep.training.supervision import BOARD_VARIABLE, MARKS_VARIABLE, Board, Marks

_GRACE_FOR_ORPHANS_SECONDS = 10.0


class Orders:
    def __init__(self, context: RunContext) -> None:
        self._lines = _read_lines(os.dup(sys.stdin.fileno()))
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), sys.stdin.fileno())
        if (first := next(self._lines, None)) is None:
            raise TrainkeepError("The supervisor has gone.")
        self._save_signal, nodes = first["save_signal"], first["plan"]["nodes"]
        self.plan = Plan(nodes.index(launch.node_name()), len(nodes), **first["plan"])
        self._attempt = self.plan.environment["TRAINKEEP_ATTEMPT"]
        self.board = Board.of(context.home, self._attempt)
        self._directory = Path(tempfile.mkdtemp(prefix="trainkeep-"))
        self.marks = Marks(self._directory)
        # Why the command was stopped: "crash" on another node, "order" or "orphaned".
        self.stopped_for: str | None = None
        if first["earlier_attempt"]:
            leftovers.kill_all(f"{first['earlier_attempt']}/")

    def environment(self, base: dict[str, str]) -> dict[str, str]:
        """For the command: its place among the nodes, as torchrun and most scripts look for it."""
        place = {"NODE_RANK": str(self.plan.index), "NNODES": str(self.plan.count)}
        place |= {name: base[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
        return {
            **place,
            **{f"PET_{name}": value for name, value in place.items()},
            **probe.environment(self._directory, base),
            BOARD_VARIABLE: str(self.board.directory),
            MARKS_VARIABLE: str(self._directory),
            leftovers.VARIABLE: self._started_by("command"),
        }

    def environment_of_watcher(self) -> dict[str, str]:
        return {leftovers.VARIABLE: self._started_by("watcher")}

    def follow(self, signals: Signals) -> None:
        threading.Thread(target=self._follow, args=[signals], daemon=True).start()

    def close(self, **ending: Any) -> None:
        """The command has ended."""
        leftovers.kill_all(self._started_by("command"))
        self.board.post(f"ended-{self.plan.index}", node=launch.node_name(), **ending)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _started_by(self, part: str) -> str:
        return leftovers.name_of(self._attempt, self.plan.index, part)

    def _follow(self, signals: Signals) -> None:
        for order in self._lines:
            if order["do"] == "sample":
                sample = sampling.take_sample(self._directory, os.getpid(), launch.node_name())
                self.board.post(f"sample-{order['number']}-{self.plan.index}", sample=sample)
            elif order["do"] == "save":
                self.marks.put(Marks.SAVE)
                if self._save_signal:
                    signals.send(self._save_signal)
            elif order["do"] == "leave" and not signals.was_told_to_stop:
                # The supervisor was told to stop, and this wrapper was not.
                self.marks.put(Marks.SAVE)
                os.kill(os.getpid(), signal.SIGTERM)
            elif order["do"] == "stop":
                self._stop(signals, order["why"], order["grace"])
        if not self.stopped_for and not signals.was_told_to_stop:
            self._stop(signals, "orphaned", _GRACE_FOR_ORPHANS_SECONDS)

    def _stop(self, signals: Signals, why: str, grace: float) -> None:
        self.stopped_for = self.stopped_for or why
        self.marks.put(Marks.STOP)
        signals.end_child(self._started_by("command"), grace)


def _read_lines(descriptor: int) -> Iterator[dict[str, Any]]:
    with os.fdopen(descriptor, "rb", buffering=0) as stream:
        pending = b""
        while chunk := stream.read(1 << 16):
            *lines, pending = (pending + chunk).split(b"\n")
            yield from map(json.loads, lines)
