"""How long `trainkeep diagnose` takes over the flight recorder's dumps of a large job.

torch writes the dumps of a real gloo job of two ranks, with its ring of 2,000 entries full and one
rank late. The waiting rank's dump then stands for all the others. They are hard links unless
--copies is given, so the time leaves out the disk.
The last column is the cost of parsing every entry, worked out from five files.
Run as root, from the repository's root: python -m benchmarks.hang_dumps
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.network import PrivateNetwork
from trainkeep.hangs.dumps import read_whole

ENTRIES = 2_000
FORMS = {"pickle": "", "json": ".json"}


def nested(depth: int, call):
    """A trainer's collectives are called from deep in its stack."""
    return nested(depth - 1, call) if depth else call()


def write_dumps(rank: int, folder: Path, both_dumped) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    groups = [None, dist.new_group(), dist.new_group(), dist.new_group()]
    for step in range(ENTRIES):
        group = groups[step % len(groups)]
        nested(20, lambda group=group: dist.all_reduce(torch.ones(8), group=group))
    dist.barrier()
    time.sleep(1)  # An entry is retired a moment after its collective returns.
    if rank == 0:
        nested(20, lambda: dist.all_reduce(torch.ones(8), async_op=True))
    c10d = torch._C._distributed_c10d
    (folder / f"pickle{rank}").write_bytes(c10d._dump_fr_trace())
    (folder / f"json{rank}").write_bytes(c10d._dump_fr_trace_json())
    both_dumped.wait()
    os._exit(0)


def record(folder: Path) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_FR_BUFFER_SIZE=str(ENTRIES))
    both_dumped = multiprocessing.Barrier(2)
    with contextlib.closing(PrivateNetwork()) as network, network.entered():
        ranks = [
            multiprocessing.Process(target=write_dumps, args=(rank, folder, both_dumped))
            for rank in range(2)
        ]
        for rank in ranks:
            rank.start()
    for rank in ranks:
        rank.join()


def children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(folder: Path, form: str, count: int, copies: bool) -> str:
    dumps, late = folder / f"{form}-dumps", count * 2 // 3
    dumps.mkdir()
    for rank in range(count):
        source = folder / f"{form}{int(rank == late)}"
        (shutil.copy if copies else os.link)(source, dumps / f"rank_{rank}{FORMS[form]}")
    started, cpu_before = time.monotonic(), children_cpu_seconds()
    command = [sys.executable, "-m", "trainkeep", "diagnose", "--json", dumps]
    answer = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    seconds, cpu = time.monotonic() - started, children_cpu_seconds() - cpu_before
    shutil.rmtree(dumps)
    assert (answer["rank"], answer["hang"]["dumps_read"]) == (late, count), answer

    data = (folder / f"{form}0").read_bytes()
    started = time.process_time()
    for _ in range(5):
        read_whole(data)
    whole = (time.process_time() - started) / 5 * count
    return f"{form:7}{count:7,}{len(data) / 1000:9.0f}{seconds:9.1f}{cpu:8.1f}{whole:20,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dumps", type=int, default=16_384)
    parser.add_argument("--copies", action="store_true", help="needs 1 MB of disk for each dump")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
        print("form     dumps  kB each  seconds   CPU s  CPU s if read whole")
        for form in FORMS:
            print(measure(Path(folder), form, args.dumps, args.copies), flush=True)


if __name__ == "__main__":
    main()
