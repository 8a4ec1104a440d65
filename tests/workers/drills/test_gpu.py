"""The same code with CUDA as its device. The tests that need one skip where there is none."""

import pytest
import torch

from tests.client.drill import lab
from trainkeep.drill import Injection, tensor_digest
from trainkeep.drill.load import load_drill
from trainkeep.drill.screening import screen
from trainkeep.manifest import hash_files
from trainkeep_site.core.jobs import Retry
from workers.drills import devices

ON_GPU = "--device=cuda"


def needs_gpu(test):
    absent = not torch.cuda.is_available()
    return pytest.mark.gpu(pytest.mark.skipif(absent, reason="needs a CUDA device")(test))


@needs_gpu
def test_digests_are_the_same_as_on_the_cpu():
    tensor = torch.randn(3000, 2000).bfloat16()
    assert tensor_digest(tensor.cuda()) == tensor_digest(tensor)


@needs_gpu
def test_load_drill(healthy):
    verdict = load_drill(str(healthy.path), hash_files(healthy.path), torch.device("cuda"))
    assert verdict.status == "passed"


@needs_gpu
def test_resume_drill_and_double_run(tmp_path):
    (sound,) = lab.train(tmp_path / "sound", ON_GPU)
    (spoilt,) = lab.train(tmp_path / "spoilt", ON_GPU, "--damage=rng")
    assert lab.resume_drill(sound, ON_GPU).code == "bitwise"
    assert lab.resume_drill(spoilt, ON_GPU).findings[0].part == "rng"
    assert lab.double_run(sound, ON_GPU, workers="a")[0].status == "passed"
    verdict, _ = lab.double_run(
        sound, ON_GPU, workers="a", fault=lambda _, n: Injection() if n == 2 else None
    )
    assert verdict.code == "transient"


@needs_gpu
def test_selfcheck():
    first, second = (screen(torch.device("cuda:0"), rounds=2, memory_bytes=1 << 28) for _ in "12")
    assert (first["faults"], first["digests"]) == ([], second["digests"])


def test_each_gpu_is_held_by_one_drill_at_a_time(monkeypatch, tmp_path):
    gpus = [{"device": f"cuda:{n}", "uuid": f"GPU-{n}", "model": "H100"} for n in range(2)]
    monkeypatch.setattr(devices, "devices", lambda: gpus)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    with devices.reserve(1) as first, devices.reserve(1) as second:
        assert [devices.child_environment(held) for held in (first, second)] == [
            {"CUDA_VISIBLE_DEVICES": "4"},
            {"CUDA_VISIBLE_DEVICES": "6"},
        ]
        with pytest.raises(Retry), devices.reserve(1):
            pass
    with devices.reserve(2, "cuda:1") as both:
        assert both == gpus[::-1]
