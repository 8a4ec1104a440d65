"""The examples for Accelerate and DeepSpeed, as the recipes of drills."""

import json

import pytest

from trainkeep.drill.mismatch import first_difference
from trainkeep.drill.mode import ENVIRONMENT_VARIABLE, DrillRequest, Injection
from trainkeep.drill.resume import judge_resume
from trainkeep.drill.sketches import sketch_path
from trainkeep.drill.verdict import Replay

PARTS = ["step", "weights", "optimizer", "scheduler", "rng", "data"]


@pytest.mark.parametrize(
    ("example", "flags", "fault"),
    [
        ("train_accelerate.py", [], None),
        ("train_deepspeed.py", ["--stage=2"], None),
        ("train_deepspeed.py", ["--stage=3"], Injection("gradient", step=2, bit=20, rank=1)),
    ],
    ids=["accelerate", "zero2", "zero3"],
)
def test_an_example_replays_bit_for_bit(run, launch, tmp_path, example, flags, fault):
    flags = [*flags, "--steps=5", "--save-every=2"]
    launch(example, f"--output-dir={run.directory}", *flags, ranks=2).wait()
    saved = run.verified()[0]
    witness = run.server.get(f"checkpoints/{saved['id']}/witness/").json()

    def replay(worker, **request):
        scratch = tmp_path / worker
        scratch.mkdir()
        request = DrillRequest(saved["uri"], str(scratch), str(scratch), **request)
        request.write(scratch / "request")
        env = {ENVIRONMENT_VARIABLE: str(scratch / "request"), "TRAINKEEP_NODE": worker}
        launch(example, f"--output-dir={scratch}", *flags, ranks=2, env=env).wait()
        paths = [request.record_path(rank) for rank in range(2)]
        sketches = [sketch_path(each).read_bytes() if request.double_run else b"" for each in paths]
        return Replay([json.loads(each.read_text()) for each in paths], sketches, worker, "cpu")

    sound = replay("a", double_run=bool(fault))
    verdict = judge_resume(witness, [sound.joined], step=saved["step"])

    assert (saved["status"], verdict.status) == ("verified", "passed"), verdict
    assert (verdict.details["bitwise"], verdict.details["checked"]) == (True, PARTS)
    if fault:
        found = first_difference(sound, replay("b", double_run=True, injection=fault))
        assert (found["step"], found["tensor"], found["ranks"]) == (4, "(master weights 0)", [1])
