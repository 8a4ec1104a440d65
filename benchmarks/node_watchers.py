"""What the node's watchers and the hang probe cost, and how soon the watchers see a fault.

The kernel's log is a plain file and sysfs is a tree with eight ports, both made here. NVML is
measured only if pynvml and a driver are installed.
Run from the repository's root: python -m benchmarks.node_watchers
"""

import argparse
import os
import queue
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainkeep.hangs import probe
from trainkeep.hangs.sampling import take_sample
from trainkeep.node_health import NodeHealth

SETTLING_SECONDS = 30
ROUTINE = "6,{0},{0}000,-;audit: type=1400 audit({0}.1:{0}): operation=open pid={0} comm=sshd\n"
XID = "4,1,1,-;NVRM: Xid (PCI:0000:{:02x}:00): 79, GPU has fallen off the bus.\n"


def append(log: Path, line: str) -> None:
    with log.open("a") as file:
        file.write(line)


def share_of_a_core(seconds: int, each_second=lambda second: None) -> float:
    """The CPU time of every thread but this one."""
    before = time.process_time() - time.thread_time()
    for second in range(seconds):
        each_second(second)
        time.sleep(1)
    return (time.process_time() - time.thread_time() - before) / seconds


def seconds_until_seen(faults: queue.Queue, cause_fault) -> float:
    started = time.monotonic()
    cause_fault()
    faults.get(timeout=120)
    return time.monotonic() - started


def measure_watchers(root: Path, seconds: int) -> None:
    log = root / "kmsg"
    log.touch()
    states = [root / f"class/infiniband/mlx5_{device}/ports/1/state" for device in range(8)]
    for state in states:
        state.parent.mkdir(parents=True)
        state.write_text("4: ACTIVE\n")
    os.environ.update(TRAINKEEP_KERNEL_LOG=str(log), TRAINKEEP_SYSFS=str(root))
    faults: queue.Queue = queue.Queue()
    started = time.monotonic()
    with NodeHealth(faults.put):
        print(f"start                           {(time.monotonic() - started) * 1000:.1f} ms")
        once = share_of_a_core(SETTLING_SECONDS) * SETTLING_SECONDS
        print(f"first {SETTLING_SECONDS} s, with loading rules  {once:.2f} s of CPU")
        print(f"quiet log                       {share_of_a_core(seconds):.2%} of a core")
        delays = [
            seconds_until_seen(faults, lambda bus=bus: append(log, XID.format(bus)))
            for bus in range(9)
        ]
        print(f"Xid, slowest of 9               {max(delays):.2f} s")
        busy = share_of_a_core(seconds, lambda second: append(log, ROUTINE.format(second)))
        print(f"a routine line each second      {busy:.2%} of a core")
        delay = seconds_until_seen(faults, lambda: states[3].write_text("1: DOWN\n"))
        print(f"port down                       {delay:.1f} s")
        started = time.monotonic()
    print(f"exit                            {(time.monotonic() - started) * 1000:.2f} ms")


def cpu_of_a_start(variables: dict[str, str]) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-c", "pass"], env=variables, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure_probe(directory: Path) -> None:
    probed = {**os.environ, **probe.environment(directory, os.environ)}
    added = [cpu_of_a_start(probed) - cpu_of_a_start(dict(os.environ)) for _ in range(40)]
    print(f"probe, at each Python's start   {statistics.median(added) * 1000:.1f} ms of CPU")
    command = [sys.executable, "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, env=probed, stdin=-1, stdout=-1) as rank:
        rank.stdout.readline()
        times = []
        for _ in range(20):
            started = time.monotonic()
            take_sample(directory, rank.pid, "node")
            times.append(time.monotonic() - started)
        rank.communicate(b"\n")
    print(f"a sample of one idle process    {statistics.median(times) * 1000:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each measure of CPU")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as root:
        measure_watchers(Path(root), seconds)
        measure_probe(Path(root, "probes"))


if __name__ == "__main__":
    main()
