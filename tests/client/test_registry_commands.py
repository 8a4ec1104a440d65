"""The registry's commands, against a real server."""

import json
import shutil

import pytest

from tests.registry.story import flip_bit, write_weights
from tests.support.waiting import wait_until
from trainkeep.cli import main


@pytest.fixture
def trainkeep(server, monkeypatch, capsys):
    monkeypatch.setenv("TRAINKEEP_URL", server.url)
    monkeypatch.setenv("TRAINKEEP_TOKEN", server.token)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return status, (printed.err if status else printed.out).strip()

    return run


def save(server, run, step, loss):
    path = write_weights(server.storage_root / run / f"step-{step}" / "model.safetensors", step)
    body = {"run": run, "step": step, "uri": str(path.parent), "metrics": {"loss": loss}}
    key = server.post("checkpoints/", body).json()["id"]
    wait_until(lambda: server.get(f"checkpoints/{key}/").json()["status"] == "verified")
    return key, path


def test_from_an_alias_to_checked_files(server, trainkeep, tmp_path, monkeypatch):
    (first, older), (_, newer) = (save(server, "a@b", *each) for each in ((1, 0.5), (2, 0.7)))
    assert trainkeep("alias", "a@b@best", "--min", "loss")[0] == 0
    assert trainkeep("alias", "a@b@release", "--set", "a@b@best")[0] == 0
    assert trainkeep("resolve", "a@b@release") == (0, str(older.parent))
    assert [trainkeep("resolve", name)[0] for name in ("a@b@no", "no@best", "a@b@final")] == [3] * 3
    assert trainkeep("metrics", first, "acc=0.9", "--json")[1] == '{"acc": 0.9, "loss": 0.5}'
    listed = trainkeep("checkpoints", "a@b", "--max", "loss")[1].splitlines()
    assert [line.split()[:3] for line in listed[1:]] == [
        ["2", "verified", "0.7"],
        ["1", "verified", "0.5"],
    ]

    for _ in range(2):
        assert trainkeep("pull", "a@b@best", tmp_path / "got") == (0, str(tmp_path / "got"))
    assert (tmp_path / "got/model.safetensors").read_bytes() == older.read_bytes()
    status, message = trainkeep("pull", "a@b@latest", tmp_path / "got")
    assert status == 2 and "holds other files" in message

    flip_bit(older)
    status, message = trainkeep("pull", "a@b@release", tmp_path / "bad")
    assert status == 1 and "does not match its digest" in message
    assert [each.name for each in tmp_path.iterdir()] == ["got"]
    wait_until(lambda: trainkeep("resolve", "a@b@release")[0] == 1)
    assert trainkeep("resolve", "a@b@best") == (0, str(newer.parent))
    assert "a@b@release" in trainkeep("descendants", "a@b@release")[1]

    monkeypatch.setenv("TRAINKEEP_URL", f"{server.url}/elsewhere")
    assert trainkeep("resolve", "a@b@best")[0] == 2


def test_a_run_is_moved_archived_and_deleted(server, trainkeep):
    _, path = save(server, "junk", 3, 1)
    old, new = server.storage_root / "junk", server.storage_root / "junk-moved"
    status, message = trainkeep("relocate", "junk", old, new)
    assert status == 1 and "Nothing was changed" in message
    size = path.stat().st_size
    shutil.move(old, new)
    assert trainkeep("relocate", "junk", old, new)[0] == 0
    assert trainkeep("resolve", "junk@latest") == (0, str(new / "step-3"))
    assert json.loads(trainkeep("storage", "junk", "--json")[1])["results"][0]["bytes"] == size

    assert trainkeep("archive", "junk") == (0, "junk is archived.")
    assert "Nothing was deleted" in trainkeep("delete", "junk", "--files")[1]
    assert trainkeep("delete", "junk", "--files", "--yes")[0] == 0
    wait_until(lambda: server.get("runs/junk/").status_code == 404)
    assert list(new.rglob("*.safetensors")) == []
