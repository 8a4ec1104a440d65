"""Each kind of damage, in each format and type."""

import copy
import hashlib
import json
import os
import zipfile
import zlib

import numpy as np
import pytest
import torch
from torch import nn

from tests.client.verify.saves import (
    FORMATS,
    Training,
    alarms,
    alarms_at,
    overwrite,
    save,
    small_net,
)
from trainkeep.formats import iter_tensors
from trainkeep.manifest import hash_files, write_manifest
from trainkeep.storage.local import LocalReader
from trainkeep.verify import changed_tensors, compare_profiles, verify_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
NAN, INF = float("nan"), float("inf")
WIDE = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def weights(value=None, dtype=torch.float32, name="fc.weight", shape=(64, 96)):
    tensor = torch.randn(shape) * 0.05
    if value is not None:
        tensor.view(-1)[-5] = value
    return {name: tensor.to(dtype), "norm.weight": torch.ones(8)}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", WIDE + FP8[:2] + [torch.complex64])
def test_nan(check, format, dtype):
    if format == "legacy" and dtype in FP8:
        pytest.skip("torch cannot read fp8 back from the legacy format")
    assert alarms(check(weights(NAN, dtype), format)) == [("nan", "fc.weight")]


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_agrees_with_torch_on_every_code(check, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    values = codes.float()
    for first in range(0, 256, 16):
        state = {f"{n}.weight": codes[n : n + 1].clone() for n in range(first, first + 16)}
        report = check(state, same_layout=False)
        rows = report.profile["files"]["state.pt"]["tensors"]
        for row, value in zip(rows, values[first : first + 16].tolist(), strict=True):
            assert row[3] == pytest.approx(abs(value) if np.isfinite(value) else 0, rel=0.01)
        flagged = {name for code, name in alarms(report) if code in ("nan", "inf")}
        assert flagged == {
            f"{n}.weight" for n in range(first, first + 16) if not values[n].isfinite()
        }


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("value", [INF, -INF])
@pytest.mark.parametrize("name", ["fc.weight", "w", "best_model.score.weight", "blocks.0.A_log"])
def test_inf(check, dtype, value, name):
    assert alarms(check(weights(value, dtype, name))) == [("inf", name)]


def test_nan_in_masks_buffers_vectors_arrays_and_modules(check):
    module = small_net()
    module[1].running_mean[3] = NAN
    array = np.ones((100, 100), "float32")
    array[70, 1] = NAN
    state = {
        "mask": torch.tensor([0, -INF, NAN]),
        "module": module,
        "array": array,
        "sparse": torch.tensor([0, NAN]).to_sparse(),
        "logit_scale": torch.tensor(NAN),
        "columns": torch.from_numpy(array)[:, 1:3],
    }
    names = ["mask", "module.1.running_mean", "array", "sparse.values", "logit_scale", "columns"]
    assert alarms(check(state)) == [("nan", name) for name in names]


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.float64, torch.int64), (torch.float32, torch.int32), (torch.bfloat16, torch.int16)],
)
@pytest.mark.parametrize("where", ["weight", "bias", "exp_avg", "exp_avg_sq", "running_var"])
def test_a_flipped_exponent(check, dtype, bits, where):
    training = Training(small_net().to(dtype)).run(3, lambda: torch.randn(4, 64, dtype=dtype))
    state = training.state()
    tensors = {**state["optimizer"]["state"][0], **training.model[0].state_dict()}
    flat = tensors.get(where, training.model[1].running_var).view(-1)
    flat.view(bits)[flat.abs().argmin()] ^= 1 << (dtype.itemsize * 8 - 2)
    [(code, name)] = alarms(check(state))
    assert code == "impossible_value" and name.endswith(where)


def test_negative_variances(check):
    state = Training().run(3).state()
    state["optimizer"]["state"][0]["exp_avg_sq"][5, 5] *= -1
    state["optimizer"]["state"][1]["exp_avg_sq"][5] = -0.0
    state["model"]["1.running_var"][0] *= -1
    assert alarms(check(state)) == [
        ("negative_variance", "model.1.running_var"),
        ("negative_variance", "optimizer.state.0.exp_avg_sq"),
    ]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("format", FORMATS)
def test_tensors_that_span_chunks(tmp_path, format, threads):
    state = {"a": torch.ones(3, dtype=torch.bool), **weights(shape=(901, 1001))}
    before = save(state, tmp_path / "before", format)
    state["fc.weight"].view(-1)[200_000:600_001] = 0
    path = save(state, tmp_path / "after", format)
    report = verify_checkpoint(
        path.parent, baseline=before.parent, threads=threads, algorithm="sha256"
    )

    assert alarms(report) == [("zero_hole", "fc.weight")]
    assert "800,000 to 2,400,004" in report.findings[0].message
    assert report.files[-1].digest == "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.001, 0.05, 0.5, 0.9999])
def test_truncation(tmp_path, format, kept):
    path = save(weights(), tmp_path, format)
    os.truncate(path, int(path.stat().st_size * kept))
    assert [code for code, _ in alarms_at(tmp_path)] in (["truncated"], ["bad_pickle"])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("length", [1, 512, None])
def test_a_damaged_beginning(tmp_path, format, length):
    path = save(weights(), tmp_path, format)
    overwrite(path, 0, bytes(length or path.stat().st_size))
    assert verify_checkpoint(tmp_path).status == "corrupt"


@pytest.mark.parametrize(
    ("content", "code"),
    [
        (b"<!DOCTYPE html><html><body>Sign in</body></html>", "error_page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "error_page"),
        (b'{"error": "Repository not found"}', "error_page"),
        (b"Entry not found", "error_page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "lfs_pointer"),
        (b"", "empty_file"),
    ],
)
@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.safetensors", "model.onnx"])
def test_something_else_in_place_of_the_file(tmp_path, content, code, name):
    (tmp_path / name).write_bytes(content)
    assert alarms_at(tmp_path) == [(code, name)]


def test_other_files_are_checked_by_digest_and_the_report_says_so(tmp_path):
    (tmp_path / "shard.bin").write_bytes(np.random.default_rng(0).bytes(5000))
    np.savez(tmp_path / "arrays.npz", a=np.ones(3))
    report = verify_checkpoint(tmp_path)
    assert (report.status, report.format) == ("verified", "bytes")
    assert [finding.code for finding in report.findings] == ["bytes_only"] * 2


@pytest.mark.parametrize("format", FORMATS[:3])
def test_the_format_comes_from_the_content(tmp_path, format):
    path = save(weights(NAN), tmp_path, format).rename(tmp_path / "weights")
    assert alarms_at(path) == [("nan", "fc.weight")]


def test_zip64_and_a_lost_record(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)  # Every size and offset then needs 64 bits.
    plain = save(weights(NAN), tmp_path)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "wide.pt", "w") as target:
        for name in source.namelist():
            if not name.endswith("data/1"):
                target.writestr(name, source.read(name))
    found = alarms_at(tmp_path / "wide.pt")
    assert found == [("missing_tensor", "norm.weight"), ("nan", "fc.weight")]


def test_many_threads_on_many_small_chunks_agree_with_one(tmp_path, monkeypatch):
    state = {f"{n}.weight": torch.randn(n * 997).to(WIDE[n % 4]) for n in range(1, 30)}
    path = save(state, tmp_path)
    alone = verify_checkpoint(path, threads=1)
    monkeypatch.setattr(LocalReader, "chunk_size", 8192)
    assert verify_checkpoint(path, threads=8) == alone
    assert alone.status == "verified"


def test_chunks_cut_short_by_a_crowd_of_tensors_split_no_value(tmp_path, monkeypatch):
    state = {f"{n}.weight": torch.randn(n % 97 + 50) for n in range(600)}
    path = save(state, tmp_path)
    whole = verify_checkpoint(path)
    monkeypatch.setattr(LocalReader, "chunk_size", 8192)
    monkeypatch.setattr("trainkeep.verify.file_pass._MAX_TENSORS_IN_CHUNK", 3)
    assert verify_checkpoint(path) == whole
    assert whole.status == "verified"


def test_a_pickle_too_long_to_remember_whole(check):
    filler = [[number] for number in range(60_000)]
    late = weights(NAN)
    found = alarms(check({"filler": filler, "model": late, "tied": late}))
    assert found == [("nan", "model.fc.weight"), ("nan", "tied.fc.weight")]


def test_placeholders(check):
    with torch.device("meta"):
        assert alarms(check(nn.Linear(4, 4, bias=False).state_dict())) == [
            ("placeholder_tensor", "weight")
        ]
    assert alarms(check({"model": {"fc.weight": torch.empty(0)}})) == [
        ("placeholder_tensor", "model.fc.weight")
    ]
    blank = {name: torch.zeros_like(value) for name, value in small_net().state_dict().items()}
    assert alarms(check(blank, "safetensors")) == [("placeholder_tensor", "0.weight")]


@pytest.mark.parametrize("step", [3, 30, 2000, 100_000])
def test_a_step_that_the_optimizer_did_not_reach(check, step):
    assert alarms(check(Training().run(23).state(step=step)))[0] == ("step_mismatch", "optimizer")


def test_a_scheduler_from_a_later_save(check):
    state = Training().run(23).state()
    state["scheduler"]["last_epoch"] = 60
    assert alarms(check(state)) == [("step_mismatch", "scheduler.last_epoch")]


def test_ranks_at_different_steps(tmp_path):
    training = Training().run(10)
    torch.save(training.state(), tmp_path / "rank_0.pt")
    torch.save(training.run(10).state(), tmp_path / "rank_1.pt")
    assert alarms_at(tmp_path) == [("step_mismatch", "step")]


@pytest.mark.parametrize("dtype", [*WIDE, torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("length", [512, 4096])
def test_a_new_hole_beside_an_old_one(check, dtype, length):
    tensor = (torch.randn(256, 256) * 30).to(dtype)
    tensor[:8] = 0
    assert alarms(check({"embed.weight": tensor}, "safetensors")) == []
    tensor.view(-1).view(torch.uint8)[40_008 : 40_008 + length] = 0
    assert alarms(check({"embed.weight": tensor}, "safetensors")) == [("zero_hole", "embed.weight")]


@pytest.mark.parametrize("moment", ["exp_avg", "exp_avg_sq"])
def test_a_lost_page_in_a_moment(tmp_path, moment):
    training = Training().run(3)
    before = save(training.state(), tmp_path / "before", "legacy")
    after = save(training.run(3).state(), tmp_path / "after", "legacy")
    data = training.optimizer.state_dict()["state"][0][moment].numpy().tobytes()
    overwrite(after, (after.read_bytes().index(data) // 4096 + 1) * 4096, bytes(4096))
    assert alarms_at(after, baseline=before) == [("zero_hole", f"optimizer.state.0.{moment}")]


@pytest.mark.parametrize("dtype", [*WIDE, torch.float8_e4m3fn])
@pytest.mark.parametrize("name", ["fc.weight", "w"])
def test_a_leap(check, dtype, name):
    check(weights(None, dtype, name))
    assert alarms(check(weights(400, dtype, name))) == [("value_leap", name)]


def test_layout_changes_are_errors_unless_expected_or_accepted(check):
    check({**weights(), "head.weight": torch.randn(4, 4)})
    changed = weights(shape=(64, 32))
    report = check(changed)
    assert alarms(report) == [("tensor_vanished", "head.weight"), ("shape_changed", "fc.weight")]
    keys = {finding.key for finding in report.findings}
    assert alarms(check(changed, accepted=keys)) == []
    assert alarms(check(weights(), same_layout=False)) == []


def test_files_are_followed_across_steps_and_shardings(tmp_path):
    from safetensors.torch import save_file

    first, second = tmp_path / "a", tmp_path / "b"
    first.mkdir(), second.mkdir()
    for number, (name, tensor) in enumerate(weights().items(), 1):
        save_file({name: tensor}, first / f"part-0000{number}-of-00002.safetensors")
    torch.save({"sampler": 1}, first / "extra_step10.pt")
    save_file(weights(), second / "part.safetensors")
    torch.save({"sampler": 2}, second / "extra_step20.pt")
    assert alarms_at(second, baseline=first) == []
    (second / "extra_step20.pt").unlink()
    assert alarms_at(second, baseline=first) == [("file_vanished", "extra_step10.pt")]


def test_weights_that_did_not_move_while_training_did(check):
    training = Training().run(5)
    stale = copy.deepcopy(training.model.state_dict())
    check(training.state())
    report = check(training.run(5).state(model=stale))
    assert alarms(report) == [("weights_unchanged", "model.0.weight")]
    assert report.status == "corrupt"


def test_the_same_weights_under_a_later_registration_are_only_a_warning(check):
    state = weights()
    check(state, step=100)
    report = check(state, step=200)
    assert (report.status, alarms(report)) == ("verified", [("weights_unchanged", "fc.weight")])


def test_an_optimizer_file_left_from_the_last_save(tmp_path):
    training = Training().run(5)
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        torch.save(training.optimizer.state_dict(), tmp_path / name / "optimizer.pt")
    for name in ("a", "b"):
        torch.save(
            {"model": training.model.state_dict(), "step": training.step},
            tmp_path / name / "model.pt",
        )
        training.run(5)
    assert ("stale_file", "state.0.exp_avg_sq") in alarms_at(
        tmp_path / "b", baseline=tmp_path / "a"
    )


def test_stored_profiles_can_be_compared_later(tmp_path):
    profiles = [
        json.loads(json.dumps(verify_checkpoint(save(weights(value), tmp_path)).profile))
        for value in (None, 400)
    ]
    assert [finding.code for finding in compare_profiles(*profiles[::-1])] == ["value_leap"]
    assert changed_tensors(*profiles) == (1, 2)


def test_a_flood_of_findings_is_folded(check):
    report = check({f"{number}.weight": torch.tensor([NAN]) for number in range(500)})
    assert len(alarms(report)) == 26
    assert "475 more" in report.findings[25].message


@pytest.mark.parametrize(
    ("sidecar", "line"),
    [
        ("model.safetensors.sha256", "{}\n"),
        ("model.safetensors.sha256", "{}  /elsewhere/model.safetensors\r\n"),
        ("SHA256SUMS", "# sums\n{} *./model.safetensors\n"),
        ("SHA256SUMS", "SHA256 (model.safetensors) = {}\n"),
    ],
)
def test_published_digests(tmp_path, sidecar, line):
    path = save(weights(), tmp_path, "safetensors")
    digest = hashlib.sha256(path.read_bytes()).hexdigest().upper()
    (tmp_path / sidecar).write_text(line.format(digest))
    assert alarms_at(tmp_path) == alarms_at(path) == []
    overwrite(path, 4000, b"\1")
    assert alarms_at(tmp_path) == alarms_at(path) == [("digest_mismatch", path.name)]


def test_the_manifest_fixes_the_files_and_later_ones_are_ignored(tmp_path):
    path = save(weights(), tmp_path, "safetensors")
    (tmp_path / "notes.txt").write_text("first")
    write_manifest(tmp_path, hash_files(tmp_path), {"step": 7})
    (tmp_path / "export.pt").write_bytes(b"half")
    report = verify_checkpoint(tmp_path)
    assert (report.status, report.step, len(report.files)) == ("verified", 7, 2)

    overwrite(path, 4000, b"\1")
    (tmp_path / "notes.txt").unlink()
    assert alarms_at(tmp_path) == [("missing_file", "notes.txt"), ("digest_mismatch", path.name)]
    (tmp_path / "trainkeep-manifest.json").write_text('{"version": 1, "fi')
    assert ("bad_manifest", "trainkeep-manifest.json") in alarms_at(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_tensors_are_read_back_as_torch_has_them(tmp_path, format):
    state = {"a": torch.randn(700, 500), "b": torch.arange(6).view(2, 3), "c": torch.tensor(True)}
    if format != "safetensors":
        state["d"] = state["a"].T[1:9, ::7]
    save(state, tmp_path, format)
    read = {tensor.name: zlib.crc32(tensor.read()) for tensor in iter_tensors(tmp_path)}
    assert read == {name: zlib.crc32(tensor.numpy().tobytes()) for name, tensor in state.items()}


@pytest.mark.parametrize("steps", [0, 5])
def test_a_lost_page_of_momentum_that_is_whole_rows(tmp_path, steps):
    training = Training(torch.nn.Linear(16, 512, bias=False))

    def saved(name, steps):
        state = training.run(steps, lambda: torch.randn(4, 16)).state()
        return save(state, tmp_path / name)

    before, after = saved("before", 2), saved("after", steps)
    momentum = training.optimizer.state[training.model.weight]["exp_avg"]
    start = -after.read_bytes().index(momentum.numpy().tobytes()) % 4096 // 4
    momentum.view(-1)[start : start + 1024] = 0

    found = alarms_at(saved("after", 0), baseline=before)

    assert found == [("zero_hole", "optimizer.state.0.exp_avg")]


@pytest.mark.parametrize("optimizer", [torch.optim.Muon, torch.optim.SGD])
def test_a_lost_page_of_momentum_in_an_optimizer_that_keeps_no_count(tmp_path, optimizer):
    training = Training(torch.nn.Linear(16, 512, bias=False), optimizer, momentum=0.9)
    before, after = (
        save(training.run(3, lambda: torch.randn(4, 16)).state(), tmp_path / name) for name in "ab"
    )
    assert alarms_at(after, baseline=before) == []
    momentum = training.optimizer.state[training.model.weight]["momentum_buffer"]
    start = -after.read_bytes().index(momentum.numpy().tobytes()) % 4096 // 4
    momentum.view(-1)[start : start + 1024] = 0

    found = alarms_at(save(training.state(), tmp_path / "b"), baseline=before)

    assert found == [("zero_hole", "optimizer.state.0.momentum_buffer")]


def test_a_hole_is_the_same_wherever_the_chunks_end(tmp_path, monkeypatch):
    path = save({"fc.weight": torch.randn(6001)}, tmp_path, "safetensors")
    sound = path.read_bytes()
    baseline = verify_checkpoint(path).profile
    for start, length in [(4096, 4096), *((start, 520) for start in range(7400, 8200, 100))]:
        path.write_bytes(sound[:start] + bytes(length) + sound[start + length :])
        whole = verify_checkpoint(path, baseline=baseline)
        with monkeypatch.context() as patch:
            patch.setattr(LocalReader, "chunk_size", 8192)
            assert verify_checkpoint(path, baseline=baseline) == whole
        assert alarms(whole) == [("zero_hole", "fc.weight")]


@pytest.mark.parametrize(
    ("grow", "expected"),
    [
        (lambda vector: vector.index_fill(0, torch.tensor(3), 7e4), ["value_leap"]),
        (lambda vector: vector.abs().index_fill(0, torch.tensor(3), 3e9), ["value_leap"]),
        (lambda vector: vector * 1e6, []),
        (lambda vector: (1e9 / torch.arange(1, 257) ** 2).floor(), []),
    ],
    ids=["one value", "one of positive values", "a signed total", "uneven counts"],
)
def test_a_vector_of_unknown_purpose_may_grow_as_a_whole(check, grow, expected):
    vector = torch.randn(256)
    check({"fc.weight": torch.randn(4, 4), "moe.router_tally": vector})
    report = check({"fc.weight": torch.randn(4, 4), "moe.router_tally": grow(vector)})
    assert [code for code, _ in alarms(report)] == expected


def test_an_error_says_what_it_rests_on(check, tmp_path):
    [likely] = [f for f in check({"a.weight": torch.full((4,), torch.nan)}).findings if f.basis]
    assert likely.basis == "plausibility" and "4 of its 4" in likely.message
    assert "likely, but not proven" in likely.message

    path = save({"a.weight": torch.ones(400)}, tmp_path / "cut", "safetensors")
    path.write_bytes(path.read_bytes()[:-8])
    [proven] = verify_checkpoint(path).to_dict()["findings"]
    assert proven["basis"] == "proof" and "likely" not in proven["message"]
