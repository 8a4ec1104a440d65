"""What the guards and telemetry cost one rank as a job grows.

    python benchmarks/training_scale.py [--ranks 4 16 64]

First with real processes on gloo, beside a group of its own in which every rank gathers every
rank's window. Then by counting rank 0's calls on a fake group. Processes that outnumber the cores
wait for each other, so the time given is the CPU time of the busiest rank.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import trainkeep  # noqa: E402
import trainkeep.training.session  # noqa: E402
from tests.client.traffic import counted, traffic_in_a_fake_job  # noqa: E402
from tests.support.waiting import free_port  # noqa: E402

STEPS = 200


def sockets():
    return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())


def one_rank(rank, size, port, directory, results):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TRAINKEEP_NODE=f"node{rank // 8}")
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    dist.barrier()
    before = sockets()
    session = trainkeep.start(directory, model, replicas=range(size))
    added, began = sockets() - before, time.process_time()
    with counted() as traffic:
        for _ in range(STEPS):
            session.end_step(2.0, grad_norm=1.0)
    ours = (added, traffic.bytes, time.process_time() - began)
    session.close()

    before, group = sockets(), dist.new_group(backend="gloo")
    added, began = sockets() - before, time.process_time()
    window = torch.zeros(11, 6, dtype=torch.float64)
    everyone = [torch.empty_like(window) for _ in range(size)]
    for _ in range(STEPS // 10):
        dist.all_gather(everyone, window, group=group)
    moved = STEPS // 10 * 2 * (size - 1) * window.nbytes
    results.put((*ours, added, moved, time.process_time() - began, len(traffic.peers)))
    dist.barrier()


def real_job(size):
    context = multiprocessing.get_context("fork")
    results, port = context.Queue(), free_port()
    with tempfile.TemporaryDirectory() as directory:
        ranks = [
            context.Process(target=one_rank, args=(rank, size, port, directory, results))
            for rank in range(size)
        ]
        for each in ranks:
            each.start()
        try:
            most = list(map(max, zip(*(results.get(timeout=600) for _ in ranks), strict=True)))
        finally:
            for each in ranks:
                each.join(30)
                each.kill()

    def cost(added, moved, seconds):
        return f"{added} new sockets, {moved / STEPS:,.0f} B and {seconds / STEPS * 1e3:.3f} ms"

    print(
        f"{size} processes, for a step: trainkeep {cost(*most[:3])}, to {most[6]} peers; "
        f"the gather alone {cost(*most[3:6])}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[4, 16, 64])
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("trainkeep").setLevel(logging.ERROR)
    for size in args.ranks:
        real_job(size)
    for size in (128, 16_384, 100_000):
        for name, makes_tree in (("tree", True), ("all-reduce", False)):
            began = time.process_time()
            start, steps = traffic_in_a_fake_job(size, makes_tree, STEPS)
            print(
                f"{size:,} fake ranks, {name}: {len(steps.peers)} peers; "
                f"{steps.messages / STEPS:.2f} messages and {steps.bytes / STEPS:,.0f} B a step; "
                f"{start.messages} messages and {start.bytes:,} B at the start; "
                f"{len(start.linear + steps.linear)} gathers or new groups; "
                f"{time.process_time() - began:.2f} s of CPU in all"
            )
    print(f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
