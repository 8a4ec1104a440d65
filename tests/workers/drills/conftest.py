import json
import os

import pytest

from tests.client.drill import lab


@pytest.fixture
def bench(api, run_jobs, settings, tmp_path, monkeypatch):
    return Bench(api, run_jobs, settings, tmp_path, monkeypatch)


class Bench:
    """The API and a worker in this process. Recipes run as real child processes."""

    def __init__(self, api, run_jobs, settings, tmp_path, monkeypatch):
        self.api, self.run_jobs = api, run_jobs
        self.storage, self.scratch = tmp_path / "storage", tmp_path / "scratch"
        self.config = tmp_path / "trainkeep.toml"
        settings.STORAGE_ROOTS = [str(tmp_path.parent)]
        monkeypatch.setenv("TRAINKEEP_CONFIG", str(self.config))
        monkeypatch.setenv("TRAINKEEP_SCRATCH_DIR", str(self.scratch))
        monkeypatch.setenv("TRAINKEEP_NODE", "drill-node")
        self.recipe(lab.SCRIPT)

    def recipe(self, command, **options):
        lines = [f"{key} = {json.dumps(value)}" for key, value in options.items()]
        command = [os.fspath(word) for word in command]
        self.config.write_text(
            "\n".join(["[recipes.toy]", f"command = {json.dumps(command)}", *lines])
        )
        self.run_jobs()

    def register(self, saved, run="toy-run", witness=True, **fields):
        answer = self.api.post("/api/v1/checkpoints/", {**saved.registration(run), **fields})
        assert answer.status_code == 201, answer.json()
        checkpoint = answer.json()["id"]
        if witness:
            stored = self.api.put(f"/api/v1/checkpoints/{checkpoint}/witness/", saved.witness)
            assert stored.status_code == 204, stored.json()
        self.run_jobs()
        return checkpoint

    def start(self, checkpoint, kind="resume", **fields):
        body = {"kind": kind, **({} if kind == "load" else {"recipe": "toy"}), **fields}
        answer = self.api.post(f"/api/v1/checkpoints/{checkpoint}/drills/", body)
        assert answer.status_code == 202, answer.json()
        return answer.json()["id"]

    def drill(self, checkpoint, kind="resume", **fields):
        started = self.start(checkpoint, kind, **fields)
        self.run_jobs()
        assert not list(self.scratch.glob("drill-*"))
        return self.get(f"drills/{started}/")

    def get(self, path):
        answer = self.api.get(f"/api/v1/{path}")
        assert answer.status_code == 200, answer.json()
        return answer.json()
