"""The wrappers of one attempt, as their supervisor starts, orders and stops them."""

import json
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trainkeep.launcher import leftovers
from trainkeep.supervisor.launchers import Launcher
from trainkeep.training.supervision import Board, Note

# Beyond the grace that the command gets: for a wrapper to leave its last words.
_STOP_SECONDS = 10.0
# For the first wrapper's last look at the checkpoints, under --watch.
_LAST_LOOK_SECONDS = 660.0
_SAMPLE_SECONDS = 10.0
# How often the scheduler is asked about the nodes whose wrappers have not ended.
_ASK_AFTER_SECONDS = 1.0


class Wrappers:
    def __init__(
        self, launcher: Launcher, command: Sequence[str], board: Board, opening: dict[str, Any]
    ) -> None:
        self.board, self.nodes = board, list(opening["plan"]["nodes"])
        self._attempt = opening["plan"]["environment"]["TRAINKEEP_ATTEMPT"]
        self._launcher = launcher
        self._processes = launcher.start(self.nodes, command, stdin=subprocess.PIPE)
        self._ended: dict[str, Note] = {}
        self._samples_taken = 0
        self.tell(**opening)

    def tell(self, **order: Any) -> None:
        for process in self._processes:
            assert process.stdin
            with suppress(OSError):
                process.stdin.write(json.dumps(order).encode() + b"\n")
                process.stdin.flush()

    def endings(self) -> list[Note]:
        self._ended |= self.board.read("ended-", skip=self._ended)
        return list(self._ended.values())

    def silent_nodes(self) -> list[str]:
        """Those whose wrapper has not said that its command ended."""
        heard = {note["node"] for note in self.endings()}
        return [node for node in self.nodes if node not in heard]

    def statuses(self) -> list[int | None]:
        return [process.poll() for process in self._processes]

    def have_exited(self) -> bool:
        return None not in self.statuses()

    def sample(self) -> tuple[list[Note], list[str]]:
        """Each node's look at its ranks, and the nodes that gave none."""
        self._samples_taken += 1
        self.tell(do="sample", number=self._samples_taken)
        deadline, notes = time.monotonic() + _SAMPLE_SECONDS, dict[str, Note]()
        while len(notes) < len(self.silent_nodes()) and time.monotonic() < deadline:
            time.sleep(0.05)
            notes |= self.board.read(f"sample-{self._samples_taken}-", skip=notes)
        heard = {self.nodes[int(name.rpartition("-")[2])] for name in notes}
        samples = [note["sample"] for note in notes.values()]
        return samples, [node for node in self.silent_nodes() if node not in heard]

    def stop(self, why: str, grace: float) -> None:
        """Returns when they are gone. The command gets SIGTERM, and after `grace` SIGKILL."""
        self.tell(do="stop", why=why, grace=grace)
        self.wait(grace + _STOP_SECONDS)

    def wait(self, seconds: float) -> None:
        """Wait for them to end by themselves, then end what is left."""
        deadline = time.monotonic() + seconds
        while not (self.have_exited() or time.monotonic() > deadline):
            self._wait(min(_ASK_AFTER_SECONDS, seconds))
            if not self.have_exited() and self._are_the_rest_down():
                # srun would wait for them. Its SIGTERM would wait too.
                for process in self._processes:
                    process.kill()
                self._wait(3.0)
        if not self.silent_nodes():
            self._wait(_LAST_LOOK_SECONDS)
        for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
            for process in self._processes:
                end(process)
            self._wait(3.0)
        for process in self._processes:
            with suppress(OSError):
                assert process.stdin
                process.stdin.close()
        leftovers.kill_all(f"{self._attempt}/")

    def _are_the_rest_down(self) -> bool:
        silent = self.silent_nodes()
        return bool(silent) and self._launcher.are_down(silent)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.have_exited() and time.monotonic() < deadline:
            time.sleep(0.02)
