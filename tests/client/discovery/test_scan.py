"""`trainkeep scan`, against a real server."""

import json
import os
import shutil
import time
from datetime import datetime
from types import SimpleNamespace

import pytest
import torch

from tests.client.verify.saves import Training, orbax_saves, save
from tests.client.verify.test_frameworks import write_megatron
from trainkeep.cli import main
from trainkeep.discovery.candidates import find_candidates
from trainkeep.discovery.lookalikes import find_lookalikes
from trainkeep.storage import FileInfo, open_location

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("checkpoint-1/model.safetensors model.safetensors config.json", ["checkpoint-1"]),
        ("checkpoint-1/config.json checkpoint-1/global_step1/a_model_states.pt", ["checkpoint-1"]),
        ("tmp-checkpoint-2/model.safetensors .staging/a.pt b.pt.tmp events.json", []),
        ("v0/checkpoints/epoch=1-step=9.ckpt v0/checkpoints/last.ckpt", None),
        ("checkpoints_2024/step_1.pt checkpoints_2024/step_2.pt", None),
        ("checkpoint-50/model.pt checkpoint-100/model.pt", ["checkpoint-50", "checkpoint-100"]),
        ("latest tag/mp_rank_00_model_states.pt", ["tag"]),
        ("10/model.pt 10/extra.pt best/model.pt best/optimizer.pt", ["10", "best"]),
        ("model_1.pt optim_1.pt model_2.pt optim_2.pt", ["model_1.pt", "model_2.pt"]),
        ("model.safetensors optimizer.pt trainer_state.json", [""]),
    ],
)
def test_files_are_grouped_into_saves(paths, expected):
    files = [FileInfo(path, 1, "", 0) for path in paths.split()]
    found = [candidate.label for candidate in find_candidates(files, "output")]
    assert found == (paths.split() if expected is None else expected)


class Run:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.directory = server.storage_root / name
        self.directory.mkdir()

    def scan(self):
        assert main(["scan", str(self.directory), "--run", self.name, "--settle", "0.05"]) == 0
        return self.steps()

    def checkpoints(self):
        return self.server.get(f"checkpoints/?run={self.name}").json()["results"]

    def steps(self):
        return sorted(row["step"] for row in self.checkpoints() if row["status"] != "deleted")

    def save(self, name, step, age=0):
        path = self.directory / name
        torch.save({"model": {"weight": torch.randn(4, 4)}, "step": step}, path)
        os.utime(path, (time.time() - age,) * 2)
        return path


@pytest.fixture
def run(server, request, monkeypatch):
    for name in ("TRAINKEEP_URL", "TRAINKEEP_TOKEN"):
        monkeypatch.setenv(name, server.env[name])
    return Run(server, request.node.name)


def test_steps_times_rotation_and_overwriting(run):
    oldest = run.save("a.pt", 10, age=300)
    newest = run.save("last.ckpt", 20, age=200)
    (run.directory / "link.ckpt").symlink_to(newest)
    assert run.scan() == run.scan() == [10, 20]
    saved_at = datetime.fromisoformat(run.checkpoints()[1]["saved_at"].replace("Z", "+00:00"))
    assert saved_at.timestamp() == pytest.approx(oldest.stat().st_mtime, abs=0.001)

    oldest.unlink()
    run.save("last.ckpt", 30)
    assert run.scan() == [30]
    run.server.wait_until(lambda: run.checkpoints()[0]["status"] == "verified")
    (run.directory / "last.ckpt").unlink()
    run.scan()
    run.server.wait_until(lambda: run.checkpoints()[0]["status"] == "missing")


def test_unfinished_saves_wait(run, capsys):
    whole = run.save("step_1.pt", 1).read_bytes()
    (run.directory / "step_1.pt").write_bytes(whole[:-30])
    distributed = save({"w": torch.ones(2), "step": 2}, run.directory / "step-2", "dcp").parent
    (distributed / ".metadata").rename(distributed / ".metadata.tmp")
    trainer = save({"w": torch.ones(2)}, run.directory / "checkpoint-3", "safetensors").parent
    torch.save({}, trainer / "training_args.bin")
    write_megatron(run.directory, 4)
    assert run.scan() == []
    assert "step-2: unfinished, waiting for .metadata" in capsys.readouterr().out

    (run.directory / "step_1.pt").write_bytes(whole)
    (distributed / ".metadata.tmp").rename(distributed / ".metadata")
    (trainer / "trainer_state.json").write_text(json.dumps({"global_step": 3}))
    (run.directory / "latest_checkpointed_iteration.txt").write_text("4")
    assert run.scan() == [1, 2, 3, 4]


def test_saves_that_share_a_directory(run):
    training = Training()
    for step in (5, 10):
        training.run(5)
        torch.save(training.model.state_dict(), run.directory / f"model_{step}.pt")
        torch.save(training.optimizer.state_dict(), run.directory / f"optim_{step}.pt")
        time.sleep(0.02)
    assert run.scan() == [5, 10]
    run.server.wait_until(lambda: {row["status"] for row in run.checkpoints()} == {"verified"})
    for path in run.directory.glob("*_5.pt"):
        path.unlink()
    assert run.scan() == [10]


def test_only_what_our_attempt_saved_is_given_to_it(run, monkeypatch):
    run.save("old.pt", 1, age=3600)
    attempt = run.server.post(f"runs/{run.name}/attempts/", {"nodes": ["scan-1"]}).json()["id"]
    monkeypatch.setenv("TRAINKEEP_ATTEMPT", attempt)
    run.save("new.pt", 2)
    run.scan()
    assert [row["attempt"] == attempt for row in run.checkpoints()] == [True, False]


def test_watching_outlasts_the_server_and_takes_a_last_look(start_server):
    with start_server() as server:
        run = Run(server, "watched")
        watcher = server.spawn(
            "scan", str(run.directory), "--run", run.name, "--watch", "--interval", "0.2"
        )
        run.save("step_1.pt", 1)
        server.wait_until(lambda: run.steps() == [1])
        server.process.terminate()
        server.process.wait()
        run.save("step_2.pt", 2)
        server.wait_until(lambda: "still trying" in server.log)
        server.start()
        server.wait_until(lambda: run.steps() == [1, 2])
        shutil.move(run.save("draft.tmp", 3), run.directory / "step_3.pt")
        watcher.terminate()
        assert watcher.wait(120) == 0
        assert run.steps() == [1, 2, 3]


def test_orbax_saves_are_registered_once_they_are_committed(run, tmp_path):
    saves = orbax_saves(tmp_path) / "adamw"
    shutil.copytree(saves / "40", run.directory / "40")
    staged = shutil.copytree(saves / "80", run.directory / "80.orbax-checkpoint-tmp-0")
    assert run.scan() == [40]

    staged.rename(run.directory / "80")
    assert run.scan() == [40, 80]
    run.server.wait_until(lambda: {row["status"] for row in run.checkpoints()} == {"verified"})
    assert run.checkpoints()[0]["uri"] == str(run.directory / "80")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("checkpoint_100", ["checkpoint_100"]),
        ("ckpt-5.data-00000-of-00001 step_9/a.pdparams", ["ckpt-5.data-00000-of-00001", "step_9"]),
        ("model_3.keras v1/last.msgpack", ["model_3.keras", "v1/last.msgpack"]),
        ("params_1000.msgpack params_2000.msgpack", ["params_1000.msgpack", "params_2000.msgpack"]),
        ("save-1000/params.msgpack save-2000/params.msgpack", ["save-1000", "save-2000"]),
        ("a-7b-000500.gguf a-7b-001000.gguf", ["a-7b-000500.gguf", "a-7b-001000.gguf"]),
        ("a-00001-of-00002.gguf a-00002-of-00002.gguf params_1.msgpack a_1.png a_2.png", []),
        ("events.out.tfevents.1 events.out.tfevents.2 1.log 2.log core.71 core.72", []),
        ("train_001.bin train_002.bin nccl_rank_0 nccl_rank_1 data/a1.h5 data/a2.h5", []),
        ("step_9/sample.png iteration_3/trace.json.gz tokenizer.model 7.tmp/a.dat", []),
        ("step_1/model.pt step_1/extra.dat config.json model-1-of-1.safetensors", []),
    ],
)
def test_saves_in_unknown_formats_are_told_from_other_output(tmp_path, paths, expected):
    for path in paths.split():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(bytes(range(256)))
    (tmp_path / "0").mkdir()
    (tmp_path / "0" / "stdout").write_text("step 1: é")
    location = open_location(tmp_path)
    files = location.files()
    assert find_lookalikes(location, files, find_candidates(files, "output")) == expected


def test_a_file_that_shrinks_while_it_is_read_is_passed_over(tmp_path):
    (path := tmp_path / "checkpoint_100").write_bytes(bytes(100))
    location = open_location(
        tmp_path, limiter=SimpleNamespace(acquire=lambda _: path.write_bytes(b""))
    )
    assert find_lookalikes(location, location.files(), []) == []
