"""How a worker shares out its GPUs. tests/gpu has what runs on one."""

import pytest

from trainkeep_site.core.jobs import Retry
from workers.drills import devices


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
