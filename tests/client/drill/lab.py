"""Runs the toy script in forks of a process that has already imported torch."""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.client.drill import toy_training
from tests.support.forks import FORKS
from trainkeep.drill.double_run import Slot, judge_double_run
from trainkeep.drill.mode import ENVIRONMENT_VARIABLE, DrillRequest
from trainkeep.drill.resume import judge_resume
from trainkeep.drill.sketches import sketch_path
from trainkeep.drill.verdict import Replay
from trainkeep.manifest import read_manifest

SCRIPT = [sys.executable, toy_training.__file__]


@dataclass(frozen=True)
class Saved:
    path: Path
    step: int

    @property
    def witness(self):
        return json.loads(Path(f"{self.path}.witness.json").read_text())

    def registration(self, run):
        files = [record.to_dict() for record in read_manifest(self.path).files]
        return {"run": run, "step": self.step, "uri": str(self.path), "files": files}


def _fork(arguments, environment):
    environment = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **environment}
    child = FORKS.Process(target=toy_training.forked, args=([*map(str, arguments)], environment))
    child.start()
    child.join()
    assert child.exitcode == 0


def train(output, *options, steps=7):
    """The checkpoints of a real run, oldest first."""
    _fork(["--output", output, "--steps", steps, *options], {})
    found = [Saved(path, int(path.name[5:])) for path in output.glob("step-*") if path.is_dir()]
    return sorted(found, key=lambda saved: saved.step)


def replay(saved, *options, double_run=False, injection=None, worker="a"):
    with tempfile.TemporaryDirectory() as scratch:
        request = DrillRequest(
            str(saved.path), scratch, scratch, double_run=double_run, injection=injection
        )
        request.write(Path(scratch, "request"))
        _fork(
            options, {ENVIRONMENT_VARIABLE: f"{scratch}/request", "TRAINKEEP_NODE": f"n-{worker}"}
        )
        record = request.record_path(0)
        sketches = sketch_path(record).read_bytes() if double_run else b""
        return Replay([json.loads(record.read_text())], [sketches], worker, "cpu")


def resume_drill(saved, *options, witness=True, **judging):
    replays, verdict = [], None
    while verdict is None:
        replays.append(replay(saved, *options).joined)
        verdict = judge_resume(
            saved.witness if witness else None, replays, step=saved.step, **judging
        )
    return verdict


def double_run(saved, *options, workers="ab", fault=lambda worker, run: None, witness=True):
    """Returns the verdict and the runs. `fault` says what to inject into each."""
    slots = [Slot(worker, "cpu") for worker in workers]
    runs, decision = [], slots[0]
    while isinstance(decision, Slot):
        injection = fault(decision.worker, len(runs) + 1)
        runs.append(
            replay(saved, *options, double_run=True, injection=injection, worker=decision.worker)
        )
        decision = judge_double_run(runs, slots, saved.witness if witness else None)
    return decision, runs
