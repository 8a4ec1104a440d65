"""Trains, breaks and recovers a real run, through the public API and client alone."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trainkeep.api.client import Client, route, timestamp
from trainkeep.errors import TrainkeepError
from trainkeep_site.demo.records import PROGRAM, RECIPE, RUN
from trainkeep_site.polling import poll
from workers.drills.recipes import inherited_environment

_PATIENCE = 300
_KILL_AT = 65


def say(line: str) -> None:
    print(f"demo: {line}", flush=True)


class Story:
    def __init__(self, client: Client, token: str, directory: Path) -> None:
        self._client = client
        self._directory = directory
        self._login = {"TRAINKEEP_URL": client.url, "TRAINKEEP_TOKEN": token, "TRAINKEEP_RUN": RUN}

    def tell(self) -> None:
        say("Training a small transformer for 100 steps, with a checkpoint every 20.")
        with tempfile.TemporaryDirectory() as aside, _trainer(Path(aside), {}) as undisturbed:
            self._train_until_killed()
            self._log_incident()
            resumed = self._resume()
            if resumed != _final_weights(undisturbed):
                raise TrainkeepError("the resumed run ended with other weights")
        say(f"It ends bit for bit equal to a run that was never interrupted: {resumed[:23]}")
        self._drill()

    def _train_until_killed(self) -> None:
        env = {**self._login, "TRAINKEEP_NODE": "demo-node-1"}
        with _trainer(self._directory, env, "--pause=0.06", "--log-every=1") as trainer:
            _read_until(trainer, f"step {_KILL_AT} ")
            _wait_for("three checkpoints", lambda: len(self._checkpoints()) >= 3)
            trainer.kill()
        self._killed_at = timestamp()
        _wait_for(
            "verification", lambda: {c["status"] for c in self._checkpoints()} == {"verified"}
        )
        newest, *older = self._checkpoints()
        steps = ", ".join(str(each["step"]) for each in [*older[::-1], newest])
        say(f"Killed the trainer with SIGKILL. Steps {steps} are registered and verified.")

        _flip_one_bit(Path(newest["uri"], "model.pt"))
        address = route("checkpoints", newest["id"])
        self._client.post(route("checkpoints", newest["id"], "verify"), {})
        _wait_for("the damage to show", lambda: self._client.get(address)["status"] == "corrupt")
        say(f"Flipped one bit on disk in model.pt of step {newest['step']}. A worker found it.")

    def _log_incident(self) -> None:
        incident = {
            "title": "Demo: the trainer died on demo-node-1",
            "cause": "host",
            "run": RUN,
            "nodes": ["demo-node-1"],
            "occurred_at": self._killed_at,
            "detected_at": timestamp(),
            "localized_at": timestamp(),
            "root_cause": "The demo sent the trainer SIGKILL, to stand for a failing host.",
            "recovery_action": "Resumed on demo-node-2 from the newest safe checkpoint.",
        }
        self._client.post("incidents/", incident)
        answer = self._client.get(route("runs", RUN, "resume"))
        skipped = ", ".join(
            f"step {each['step']} is {each['reason']}" for each in answer["skipped"]
        )
        say(
            f"Logged the incident. Resume from step {answer['checkpoint']['step']} ({skipped}), "
            f"and keep off {', '.join(answer['exclude_nodes'])}."
        )

    def _resume(self) -> str:
        env = {**self._login, "TRAINKEEP_NODE": "demo-node-2"}
        with _trainer(self._directory, env) as trainer:
            step = _read_until(trainer, "starting at step ").split()[3]
            say(f"Started the same command again. It asked the registry and went on from {step}.")
            return _final_weights(trainer)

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
def _trainer(directory: Path, env: dict[str, str], *flags: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [sys.executable, "-P", *PROGRAM, f"--output-dir={directory}", *flags],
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
