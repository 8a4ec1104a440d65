"""Checkpoints that Orbax wrote."""

import json
import shutil
import sys

import numpy as np
import pytest
import tensorstore

from tests.client.verify.saves import alarms_at, orbax_saves
from trainkeep.formats import Malformed, iter_tensors
from trainkeep.verify import verify_checkpoint


@pytest.fixture
def saves(tmp_path):
    return orbax_saves(tmp_path / "saves")


def largest_file(directory):
    return max((path for path in directory.rglob("d/*")), key=lambda path: path.stat().st_size)


def codes_at(uri, **options):
    return {code for code, _ in alarms_at(uri, **options)}


def open_array(save, name):
    store = {"driver": "file", "path": f"{save}/default/{name}"}
    return tensorstore.open({"driver": "zarr3", "kvstore": store}).result()


@pytest.mark.parametrize(("run", "tensors"), [("adamw", 8), ("zarr3", 5)])
def test_a_managers_saves_are_sound(saves, run, tensors):
    report = verify_checkpoint(saves / run / "80", baseline=saves / run / "40")

    assert (report.format, report.step, report.tensor_count) == ("orbax", 80, tensors)
    assert all(finding.code.startswith("resume_") for finding in report.findings)
    assert "optimizer" not in report.resume_lacks


def test_arrays_have_their_names_and_their_bytes(saves):
    assert {tensor.name for tensor in iter_tensors(saves / "nnx/step_1")} == {"bias", "kernel"}
    read = {tensor.name: tensor.read() for tensor in iter_tensors(saves / "zarr3/80")}
    kernel = open_array(saves / "zarr3/80", "params.dense.kernel").read().result()
    assert read["params.dense.kernel"] == kernel.tobytes()


def test_nan_in_the_second_devices_shard(saves):
    assert alarms_at(saves / "damaged/nan") == [("nan", "params.dense.kernel")]


def test_momentum_is_not_judged_as_the_weight_whose_name_it_ends_with(saves):
    momentum = open_array(saves / "zarr3/80", "opt_state.0.trace.dense.bias")
    momentum.write(np.full(12, 500, momentum.dtype.numpy_dtype)).result()
    assert alarms_at(saves / "zarr3/80", baseline=saves / "zarr3/40") == []


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda save: largest_file(save).unlink(), "bad_array"),
        (lambda save: largest_file(save).write_bytes(b"1234"), "truncated"),
        (lambda save: (save / "default/manifest.ocdbt").unlink(), "missing_index"),
        (lambda save: (save / "default/_METADATA").unlink(), "missing_metadata"),
        (lambda save: (save / "default/_METADATA").write_bytes(bytes(500)), "bad_json"),
    ],
)
def test_damage_to_the_store(saves, damage, code):
    damage(saves / "adamw/80")
    assert code in codes_at(saves / "adamw/80")


def test_a_lost_chunk_is_not_read_as_zeros(saves):
    (saves / "zarr3/80/default/params.dense.kernel/c/1/0").unlink()
    assert alarms_at(saves / "zarr3/80") == [("missing_shard", "params.dense.kernel")]
    with pytest.raises(Malformed):
        [tensor.read() for tensor in iter_tensors(saves / "zarr3/80")]


def test_a_save_that_was_not_committed(saves):
    staged = shutil.copytree(saves / "adamw/80", saves / "adamw/120.orbax-checkpoint-tmp")
    assert codes_at(staged) == {"missing_metadata"}

    in_place = saves / "adamw/80"
    (in_place / "commit_success.txt").unlink()
    assert codes_at(in_place) == set()
    metadata = json.loads((in_place / "_CHECKPOINT_METADATA").read_text())
    metadata["commit_timestamp_nsecs"] = None
    (in_place / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))
    assert codes_at(in_place) == {"missing_metadata"}


def test_without_tensorstore_it_says_that_only_bytes_were_checked(saves, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    report = verify_checkpoint(saves / "adamw/80")

    assert (report.status, report.format) == ("verified", "orbax")
    assert [finding.code for finding in report.findings] == ["bytes_only"]


def test_tensorstore_follows_no_link_out_of_the_roots(saves, tmp_path):
    data = largest_file(saves / "damaged/nan")
    data.symlink_to(data.rename(tmp_path / "outside"))
    assert codes_at(saves / "damaged/nan", roots=[str(saves)]) == {"outside_roots"}
