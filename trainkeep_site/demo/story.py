"""Trains, breaks and recovers a real run, through the public API and client alone."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from trainkeep.api.client import Client, route
from trainkeep.errors import TrainkeepError
from trainkeep_site.demo.polling import poll
from trainkeep_site.demo.records import PROGRAM, RECIPE, RUN
from trainkeep_site.server.supervisor import TRAINKEEP
from workers.drills.recipes import inherited_environment

_PATIENCE = 300
_KILL_AT = 65
_NODES = ("--rehearse-on=demo-node-[1-2]", "--spares=1", "--no-selfcheck", "--hold=0")
_DECIDES = "trainkeep supervise: "


def say(line: str) -> None:
    print(f"demo: {line}", flush=True)


class Story:
    def __init__(self, client: Client, token: str, directory: Path) -> None:
        self._client = client
        self._directory = directory
        self._login = {"TRAINKEEP_URL": client.url, "TRAINKEEP_TOKEN": token, "TRAINKEEP_RUN": RUN}

    def tell(self) -> None:
        say("Training a small transformer for 100 steps under a supervisor, with one spare node.")
        supervise = [*TRAINKEEP, "supervise", f"--checkpoint-dir={self._directory}", *_NODES, "--"]
        flags = ("--pause=0.06", "--log-every=1")
        with (
            tempfile.TemporaryDirectory() as aside,
            _trainer([], Path(aside), {}) as undisturbed,
            _trainer(supervise, self._directory, self._login, *flags) as supervisor,
        ):
            self._break(supervisor)
            decision = _read_until(supervisor, _DECIDES).removeprefix(_DECIDES)
            say(f"With nobody's help, the supervisor decided: {decision}")
            step = _read_until(supervisor, "starting at step ").split()[3]
            say(f"The job passed over the damaged checkpoint, and went on from step {step}.")
            resumed = _final_weights(supervisor)
            if resumed != _final_weights(undisturbed):
                raise TrainkeepError("the resumed run ended with other weights")
        say(f"It ends bit for bit equal to a run that was never interrupted: {resumed[:23]}")
        self._drill()

    def _break(self, supervisor: subprocess.Popen[str]) -> None:
        _read_until(supervisor, f"step {_KILL_AT} ")
        _wait_for("three checkpoints", lambda: len(self._checkpoints()) >= 3)
        node = psutil.Process(supervisor.pid).children(recursive=True)
        try:
            # So that it saves nothing newer while its last checkpoint is being damaged.
            for process in node:
                process.suspend()
            self._damage_the_newest()
        finally:
            for process in node:
                process.kill()
        say("Killed every process of demo-node-1, to stand for a failing host.")

    def _damage_the_newest(self) -> None:
        _wait_for(
            "verification", lambda: {c["status"] for c in self._checkpoints()} == {"verified"}
        )
        newest, *older = self._checkpoints()
        steps = ", ".join(str(each["step"]) for each in [*older[::-1], newest])
        say(f"Steps {steps} are registered and verified.")

        _flip_one_bit(Path(newest["uri"], "model.pt"))
        address = route("checkpoints", newest["id"])
        self._client.post(route("checkpoints", newest["id"], "verify"), {})
        _wait_for("the damage to show", lambda: self._client.get(address)["status"] == "corrupt")
        say(f"Flipped one bit on disk in model.pt of step {newest['step']}. A worker found it.")

    def _drill(self) -> None:
        oldest = self._checkpoints()[-1]
        self._client.patch(route("runs", RUN, "drill-schedule"), {"recipe": RECIPE})
        for kind, name in (("resume", "resume drill"), ("double_run", "double-run")):
            drill = self._finish_drill(oldest["id"], kind)
            if drill["status"] != "passed":
                raise TrainkeepError(f"the {name} was {drill['status']}: {drill['summary']}")
            say(f"A {name} of step {oldest['step']} passed on {drill['device']}.")

    def _finish_drill(self, checkpoint_id: str, kind: str) -> dict[str, Any]:
        body = {"kind": kind, "recipe": RECIPE}
        started = self._client.post(route("checkpoints", checkpoint_id, "drills"), body)
        address = route("drills", started["id"])
        _wait_for("the drill", lambda: self._client.get(address)["finished_at"])
        return dict(self._client.get(address))

    def _checkpoints(self) -> list[dict[str, Any]]:
        return list(self._client.results("checkpoints/", run=RUN))


@contextlib.contextmanager
def _trainer(
    launcher: list[str], directory: Path, env: dict[str, str], *flags: str
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [*launcher, sys.executable, "-P", *PROGRAM, f"--output-dir={directory}", *flags],
        env={**inherited_environment(), **env},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _read_until(trainer: subprocess.Popen[str], start: str) -> str:
    earlier = []
    for line in trainer.stdout or ():
        if line.startswith(start):
            return line.strip()
        earlier.append(line)
    raise TrainkeepError("the trainer ended early:\n" + "".join(earlier[-20:]))


def _final_weights(trainer: subprocess.Popen[str]) -> str:
    digest = _read_until(trainer, "final weights ").split()[-1]
    trainer.communicate()
    return digest


def _flip_one_bit(path: Path) -> None:
    """As a failing disk would: the file's size and time stay the same."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _wait_for(what: str, condition: Callable[[], object]) -> None:
    if not poll(condition, _PATIENCE):
        raise TrainkeepError(f"waited {_PATIENCE} s for {what}")
