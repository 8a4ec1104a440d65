"""The user's own script is the recipe: a plain loop, either callback, or several ranks."""

import json
import subprocess
import sys

import pytest

from tests.support.paths import ROOT
from tests.workers.drills.service import finished, start

EXAMPLES = ROOT / "examples"
PLAIN = ["-m", "trainkeep.examples.tiny_transformer"]
TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
SCRIPTS = {
    "plain": PLAIN,
    "fsdp": [*TORCHRUN, *PLAIN, "--fsdp"],
    "transformers": [str(EXAMPLES / "train_transformers.py")],
    "lightning": [str(EXAMPLES / "train_lightning.py")],
}


def command(name, output):
    return [sys.executable, *SCRIPTS[name], f"--output-dir={output}", "--steps=8", "--save-every=4"]


@pytest.fixture(scope="module")
def service(start_server):
    recipes = "".join(f"{name} = {json.dumps(command(name, '{scratch}'))}\n" for name in SCRIPTS)
    with start_server(config=f"[recipes]\n{recipes}") as server:
        yield server


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_replays_bit_for_bit_and_writes_nothing_to_the_real_run(service, name):
    output = service.storage_root / name
    subprocess.run(command(name, output), env={**service.env, "TRAINKEEP_RUN": name}, check=True)

    def everything():
        listed = service.get(f"checkpoints/?run={name}").json()["results"]
        files = {path: path.stat().st_mtime_ns for path in output.rglob("*")}
        return [each["id"] for each in listed], files, service.get(f"runs/{name}/attempts/").json()

    before = everything()
    drill = finished(service, start(service, before[0][-1], "resume", name))

    assert (drill["code"], drill["device"]) == ("bitwise", "cpu"), json.dumps(drill, indent=1)
    assert drill["result"]["checked"] == [
        "step",
        "weights",
        "optimizer",
        "scheduler",
        "rng",
        "data",
    ]
    assert drill["runs"][0]["fingerprint"]["world_size"] == (2 if name == "fsdp" else 1)
    assert drill["timings"]["total_seconds"] > drill["timings"]["first_step_seconds"] > 0
    assert (drill["timings"]["budget_seconds"], drill["timings"]["over"]) == (600, False)
    assert everything() == before
    if name == "fsdp":
        on_one_rank = finished(service, start(service, before[0][-1], "resume", "plain"))
        assert on_one_rank["status"] == "inconclusive"
        assert "world size of 2" in on_one_rank["summary"]
        doubled = finished(service, start(service, before[0][-1], "double_run", name))
        assert doubled["status"] == "passed", json.dumps(doubled, indent=1)
