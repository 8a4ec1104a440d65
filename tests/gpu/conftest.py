"""Every test here takes the device. It is the CPU, unless scripts/test-gpu says otherwise.

They use no fixture from the folders above, so that all but test_service.py run without Django.
"""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist

from tests.client.conftest import no_launcher  # noqa: F401
from tests.support.forks import FORKS


@pytest.fixture(scope="session")
def device():
    return torch.device(os.environ.get("TRAINKEEP_TEST_DEVICE", "cpu"))


@pytest.fixture(scope="session")
def processes():
    """A fork cannot use CUDA if its parent has."""
    return multiprocessing.get_context("spawn") if "TRAINKEEP_TEST_DEVICE" in os.environ else FORKS


@pytest.fixture(scope="session")
def visible(device):
    """The variables with which a child process sees the device, or no GPU."""
    if device.type == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    every = ",".join(map(str, range(torch.cuda.device_count())))
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", every)}


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")


@pytest.fixture
def one_rank(device, on_loopback):
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
