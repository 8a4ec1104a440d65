import json
import shutil

import torch

from tests.client.drill import lab
from trainkeep.drill import load
from trainkeep.manifest import hash_files

CPU = torch.device("cpu")


def drill_of(path, device=CPU):
    return load.load_drill(str(path), hash_files(path), device)


def copied(saved, directory):
    path = shutil.copytree(saved.path, directory / saved.path.name)
    shutil.copy(f"{saved.path}.witness.json", directory)
    return lab.Saved(path, saved.step)


def flip_a_bit(saved):
    data = bytearray((saved.path / "state.pt").read_bytes())
    data[len(data) // 2] ^= 1
    (saved.path / "state.pt").write_bytes(data)


def test_every_healthy_format_loads_and_no_pickle_runs(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = shared / "checkpoints" / "corpus"
    cases = json.loads((corpus / "cases.json").read_text())
    status = {case["name"]: drill_of(corpus / case["name"]).status for case in cases}
    assert {status[case["name"]] for case in cases if case["healthy"]} == {"passed"}
    assert {status[name] for name in status if name.startswith("truncated_")} == {"failed"}
    assert not list(tmp_path.iterdir())


def test_a_tensor_larger_than_the_device_goes_in_pieces(tmp_path, monkeypatch):
    torch.save(
        {"big": torch.randn(1000, 1000), "nan": torch.tensor(float("nan"))}, tmp_path / "a.pt"
    )
    sizes, survives = [], load._survives
    monkeypatch.setattr(load, "PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(load, "_survives", lambda t, d: sizes.append(t.nbytes) or survives(t, d))
    assert drill_of(tmp_path).details == {"tensors": 2, "bytes": 4_000_004}
    assert (max(sizes), sum(sizes)) == (1 << 16, 4_000_004)


def test_a_device_that_changes_a_tensor_is_accused_and_the_checkpoint_is_not(healthy, monkeypatch):
    to = torch.Tensor.to

    def faulty(tensor, *arguments, copy=False, **options):
        moved = to(tensor, *arguments, copy=copy, **options)
        if copy:
            moved.view(torch.uint8)[0] ^= 1
        return moved

    monkeypatch.setattr(torch.Tensor, "to", faulty)
    verdict = drill_of(healthy.path)
    assert (verdict.status, verdict.code) == ("failed", "bad_device")
    assert verdict.details["accused"]["nodes"]


def test_it_needs_no_set_up_and_catches_bytes_that_changed_after_verification(bench, healthy):
    saved = copied(healthy, bench.storage)
    checkpoint = bench.register(saved, witness=False)
    passed = bench.drill(checkpoint, "load")
    assert (passed["status"], passed["device"]) == ("passed", "cpu")
    assert bench.get(f"checkpoints/{checkpoint}/")["drill"] == "passed"

    flip_a_bit(saved)
    failed = bench.drill(checkpoint, "load")
    assert (failed["status"], failed["code"]) == ("failed", "bytes")
    found = bench.get(f"checkpoints/{checkpoint}/")
    assert (found["drill"], found["status"]) == ("failed", "corrupt")


def test_one_bad_copy_does_not_take_the_others_out_of_resume(bench, healthy):
    saved = copied(healthy, bench.storage)
    checkpoint = bench.register(saved)
    bench.api.post(
        f"/api/v1/checkpoints/{checkpoint}/copies/", {"uri": str(healthy.path), "tier": "local"}
    )
    bench.run_jobs()
    flip_a_bit(saved)
    drill = bench.drill(checkpoint)
    assert (drill["code"], drill["tier"], drill["standing"]) == ("bytes", "remote", False)
    assert bench.get("runs/toy-run/resume/")["copy"]["uri"] == str(healthy.path)


def test_a_checkpoint_that_was_rotated_away_fails_nothing(bench, healthy):
    saved = copied(healthy, bench.storage)
    checkpoint = bench.register(saved)
    shutil.rmtree(saved.path)
    drill = bench.drill(checkpoint)
    assert (drill["status"], drill["code"], drill["incident"]) == ("inconclusive", "gone", None)


def test_a_checkpoint_on_s3_is_loaded_and_resumed(bench, healthy, s3, settings):
    settings.STORAGE_ROOTS = [f"s3://{s3.bucket}"]
    checkpoint = bench.register(healthy, uri=s3.upload(healthy.path, "drills/step-4"))
    assert [bench.drill(checkpoint, kind)["code"] for kind in ("load", "resume")] == [
        "loaded",
        "bitwise",
    ]
