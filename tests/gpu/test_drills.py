"""What a drill, a self-check and the node's watchers do on the device."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.client.drill import lab
from tests.client.node_health.test_node_health import StandInNvml
from trainkeep.drill import Injection, digests, tensor_digest
from trainkeep.drill.environment import whereabouts
from trainkeep.drill.load import load_drill
from trainkeep.drill.screening import ecc_counters, screen
from trainkeep.manifest import hash_files
from trainkeep.node_health.kernel_faults import KernelFaults
from trainkeep.node_health.nvml import NvmlEvents

TYPES = [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64, torch.int64]


@pytest.mark.parametrize("dtype", [*TYPES, torch.complex64])
def test_a_digest_is_the_same_on_the_device_as_on_the_cpu(device, dtype, monkeypatch):
    monkeypatch.setattr(digests, "_CHUNK", 1000)
    tensors = [(99 * torch.randn(shape)).to(dtype) for shape in ((), (7,), (30, 5, 20))]
    expected = list(map(tensor_digest, tensors))
    monkeypatch.setattr(digests, "_contract_on_cpu", digests._contract)  # A GPU's way.

    assert [tensor_digest(each.to(device)) for each in tensors] == expected


def test_a_load_drill_takes_each_type_to_the_device_and_back(device, tmp_path):
    torch.save({str(each): torch.randn(64, 3).to(each) for each in TYPES}, tmp_path / "model.pt")

    verdict = load_drill(str(tmp_path), hash_files(tmp_path), device)

    assert (verdict.status, verdict.details["tensors"]) == ("passed", len(TYPES))


@pytest.fixture
def option(device, processes, monkeypatch):
    monkeypatch.setattr(lab, "FORKS", processes)
    return f"--device={device}"


@pytest.mark.slow
def test_a_resume_drill_finds_that_the_devices_generator_was_not_saved(option, tmp_path):
    (spoilt,) = lab.train(tmp_path, option, "--damage=rng")

    assert [each.part for each in lab.resume_drill(spoilt, option).findings] == ["rng"]


@pytest.mark.slow
def test_a_double_run_finds_the_bit_that_was_flipped(option, tmp_path):
    (sound,) = lab.train(tmp_path, option)
    flip = Injection(target="weight", bit=3)

    verdict, _ = lab.double_run(
        sound, option, workers="a", fault=lambda _, run: flip if run == 2 else None
    )

    assert (verdict.code, verdict.details["difference"]["bits"]) == ("transient", [3])


def test_a_selfcheck_repeats_itself_and_shows_a_flipped_bit(device, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    was_strict = torch.are_deterministic_algorithms_enabled()
    try:
        sound, flipped = (
            screen(device, rounds=2, memory_bytes=1 << 20, inject=each) for each in (False, True)
        )
    finally:
        torch.use_deterministic_algorithms(was_strict)

    assert (sound["faults"], sound["fingerprint"]["deterministic"]) == ([], True)
    assert dict(sound["digests"].items() - flipped["digests"].items()).keys() == {"matmul float32"}


@pytest.fixture
def nvml(device, monkeypatch):
    if device.type == "cuda":
        import pynvml

        return pynvml
    stand_in = StandInNvml()
    vars(stand_in).update(
        c_nvmlEventData_t=SimpleNamespace,
        nvmlShutdown=object,
        nvmlEventSetFree=id,
        nvmlDeviceGetHandleByUUID=lambda uuid: stand_in.device,
        nvmlDeviceGetEccMode=lambda gpu: [1, 1],
        nvmlDeviceGetTotalEccErrors=lambda gpu, kind, counter: 0,
        NVMLError_NotSupported=LookupError,
        NVML_MEMORY_ERROR_TYPE_CORRECTED=0,
        NVML_MEMORY_ERROR_TYPE_UNCORRECTED=1,
        NVML_VOLATILE_ECC=0,
    )
    monkeypatch.setitem(sys.modules, "pynvml", stand_in)
    return stand_in


def test_nvml_knows_the_device_and_gives_its_events_and_its_ecc_counters(device, nvml):
    uuid, events = whereabouts(device).get("uuid", ""), NvmlEvents(KernelFaults())
    try:
        assert events.poll() == []
        gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
        # No test may cause a real Xid.
        xid = nvml.c_nvmlEventData_t(device=gpu, eventType=0x8, eventData=79)
        assert re.match(r"NVRM: Xid \(PCI:\w{4}:\w\w:\w\w\): 79,", events._as_kernel_line(xid))
        try:
            has_ecc = nvml.nvmlDeviceGetEccMode(gpu)[0]
        except nvml.NVMLError_NotSupported:
            has_ecc = False
    finally:
        events.close()

    assert list(ecc_counters(uuid) or ()) == (["corrected", "uncorrected"] if has_ecc else [])
