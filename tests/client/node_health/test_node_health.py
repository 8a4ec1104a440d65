import ctypes
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from tests.support.waiting import wait_until
from trainkeep.node_health import NodeHealth
from trainkeep.node_health.gpus import JobGpus
from trainkeep.node_health.infiniband import InfinibandPorts
from trainkeep.node_health.kernel_faults import KernelFaults
from trainkeep.node_health.kernel_log import KernelLog
from trainkeep.node_health.nvml import NvmlEvents
from trainkeep.node_health.oom_kills import OomKills


def xid(code, bus="3b"):
    return f"NVRM: Xid (PCI:0000:{bus}:00): {code}, pid=7, name=python, something\n"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


@pytest.fixture
def log(tmp_path, monkeypatch):
    path = tmp_path / "kern.log"
    path.write_text(xid(95))  # From before the job.
    monkeypatch.setenv("TRAINKEEP_KERNEL_LOG", str(path))
    monkeypatch.setenv("TRAINKEEP_SYSFS", str(tmp_path))
    monkeypatch.delenv("TRAINKEEP_NODE_HEALTH", raising=False)
    # These tests' GPUs are not this machine's.
    monkeypatch.setattr("trainkeep.node_health.gpus._DRIVER_GPUS", tmp_path / "gpus")
    return path


@pytest.fixture
def kills():
    return OomKills()


@pytest.fixture
def written(log, kills):
    """Appends text to the kernel's log, and returns what is then reported."""
    watcher = KernelLog(log, KernelFaults(), kills)

    def written(text):
        append(log, text)
        return [(fault.cause, fault.is_fatal) for fault in watcher.poll()]

    yield written
    watcher.close()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dmesg-xid-79-sxid-20034.log", [("gpu", True), ("nvlink", True)]),
        ("dmesg-with-xid-119.log", [("gpu", False)]),
        ("dmesg-iso-xid-13-43-oom.log", []),
        ("dmesg-iso-nccl-segfault.log", []),
        ("kmsg.1.log", []),
        ("kmsg.2.peermem.log", []),
    ],
)
@pytest.mark.parametrize("at_once", [True, False])
def test_real_kernel_logs(shared, written, name, expected, at_once):
    text = (shared / "data/dmesg" / name).read_text()
    pieces = [text] if at_once else text.splitlines(keepends=True)

    assert [fault for piece in pieces for fault in written(piece)] == expected
    assert written(text) == []


@pytest.mark.parametrize("code", [13, 31, 43, 45, 63, 999])
def test_harmless_and_application_xids_do_not_accuse_the_node(written, code):
    assert written(xid(code)) == []


def test_a_bugs_xid_does_not_hide_a_fault_and_each_gpu_counts(written):
    assert written(xid(13) + xid(48) + xid(48)) == [("gpu_memory", True)]
    assert written(xid(48) + xid(48, bus="9a")) == [("gpu_memory", True)]


def test_corrected_errors_are_not_fatal(written):
    assert written(xid(92)) == [("gpu_memory", False)]


def test_half_a_line_waits_for_the_rest(written):
    assert written("NVRM: Xid (PCI:0000:3b:00): 79") == []
    assert written(", GPU has fallen off the bus.\n") == [("gpu", True)]


def test_what_a_program_wrote_into_kmsg_is_not_the_kernels_word(written):
    assert written("12,900,5000,-;" + xid(79)) == []
    assert written("4,901,5001,-;" + xid(79)) == [("gpu", True)]


def test_a_rotated_log_is_followed(log, written):
    log.rename(log.with_suffix(".1"))

    assert written(xid(79)) == [("gpu", True)]


def test_only_the_oom_kill_of_the_jobs_own_process_is_a_fault(written, kills):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as own:
        kills.poll()
    kills.poll()
    line = "Memory cgroup out of memory: Killed process {} ({}) total-vm:9kB\n"

    assert written(line.format(os.getppid(), "cat") + line.format(own.pid, "httpd")) == []
    assert written(line.format(own.pid, "cat")) == [("host_oom", False)]


def test_on_a_shared_node_a_gpus_fault_need_not_be_this_jobs(log, tmp_path, monkeypatch):
    for bus in ("3b", "9a"):
        (tmp_path / f"gpus/0000:{bus}:00.0").mkdir(parents=True)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert not JobGpus().surely_include("0000:3b:00")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert JobGpus().surely_include("0000:3b:00")
    assert not JobGpus().surely_include("0000:db:00")


def set_port(sysfs, device, state):
    port = sysfs / "class/infiniband" / device / "ports/1"
    port.mkdir(parents=True, exist_ok=True)
    (port / "state").write_text(f"{state}\n")


def test_a_port_that_was_active_and_stays_down_is_reported_once(tmp_path):
    for device, state in enumerate(["4: ACTIVE", "4: ACTIVE", "1: DOWN"]):
        set_port(tmp_path, f"mlx5_{device}", state)
    ports = InfinibandPorts(tmp_path)
    ports.poll()

    set_port(tmp_path, "mlx5_0", "1: DOWN")
    set_port(tmp_path, "mlx5_1", "1: DOWN")
    first = ports.poll()
    set_port(tmp_path, "mlx5_0", "4: ACTIVE")
    [fault] = first + ports.poll() + ports.poll()

    assert (fault.cause, fault.title) == ("network", "InfiniBand port mlx5_1:1 is down")
    assert not fault.is_fatal


class StandInNvml:
    """One GPU, with the names and numbers of nvidia-ml-py. No driver is involved."""

    NVMLError = LookupError
    nvmlEventTypeDoubleBitEccError, nvmlEventTypeXidCriticalError = 0x2, 0x8

    def __init__(self, *events):
        self.device, self.events, self.subscribed = ctypes.c_void_p(7), list(events), 0
        self.nvmlInit = self.nvmlEventSetCreate = object
        self.nvmlDeviceGetCount = lambda: 1
        self.nvmlDeviceGetHandleByIndex = lambda index: self.device
        self.nvmlDeviceGetSupportedEventTypes = lambda device: 0xFF
        self.nvmlDeviceGetPciInfo = lambda device: SimpleNamespace(domain=0, bus=0x3B, device=0)

    def nvmlDeviceRegisterEvents(self, device, kinds, events):
        self.subscribed = kinds

    def nvmlEventSetWait(self, events, milliseconds):
        kind, data = self.events.pop(0)
        assert kind & self.subscribed
        return SimpleNamespace(device=self.device, eventType=kind, eventData=data)


def test_nvml_events_are_judged_like_the_kernels_lines(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", StandInNvml((0x8, 13), (0x8, 79), (0x2, 0)))
    faults = KernelFaults()

    found = NvmlEvents(faults).poll()

    assert [(one.cause, one.is_fatal) for one in found] == [("gpu", True), ("gpu_memory", True)]
    assert faults.find([xid(79)]) == []


def watching_threads():
    return [thread for thread in threading.enumerate() if thread.name == "node-health"]


@pytest.mark.slow
def test_the_thread_reports_new_faults_outlives_a_failing_callback_and_ends(log):
    seen = []

    def on_fault(fault):
        seen.append(fault)
        raise RuntimeError("the server is away")

    with NodeHealth(on_fault):
        append(log, xid(79))
        wait_until(lambda: seen)
        append(log, xid(48))
        wait_until(lambda: len(seen) > 1)
    wait_until(lambda: not watching_threads())

    assert [fault.log for fault in seen] == [xid(79).strip(), xid(48).strip()]


def test_a_kernel_log_that_cannot_be_opened_is_no_error(log, monkeypatch):
    monkeypatch.setenv("TRAINKEEP_KERNEL_LOG", str(log / "below-a-file"))

    with NodeHealth(print):
        assert watching_threads()


def test_it_can_be_turned_off(log, monkeypatch):
    wait_until(lambda: not watching_threads())
    monkeypatch.setenv("TRAINKEEP_NODE_HEALTH", "0")

    with NodeHealth(print):
        assert not watching_threads()
