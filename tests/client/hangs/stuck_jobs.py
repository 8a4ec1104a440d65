"""Real gloo jobs of three ranks that hang, forked from one process so that torch is imported once.

Each line on standard input names a scenario and a folder. The reply is the ranks' process ids.
"""

import ctypes
import json
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANKS = 3


def load_batch():
    time.sleep(600)  # The culprit's line.


def late(rank, groups):
    if rank == 1:
        load_batch()
    dist.all_reduce(torch.ones(2))


def chain(rank, groups):
    """Rank 0 waits for rank 1, which waits for rank 2."""
    if rank == 2:
        load_batch()
    if rank == 1:
        dist.all_reduce(torch.ones(2), group=groups[1, 2])
    dist.all_reduce(torch.ones(2), group=groups[0, 1])


def pipeline(rank, groups):
    """The same, but rank 1 waits in a receive, which gloo does not record."""
    if rank == 2:
        load_batch()
    if rank == 1:
        dist.irecv(torch.ones(2), 2).wait()
    dist.all_reduce(torch.ones(2))


def holding_the_lock(rank, groups):
    if rank == 1:
        library = ctypes.PyDLL(None)  # Its calls keep the interpreter's lock.
        mutex = ctypes.create_string_buffer(64)
        library.pthread_mutex_lock(mutex)
        library.pthread_mutex_lock(mutex)  # Waits for itself.
    dist.all_reduce(torch.ones(2))


def crossed(rank, groups):
    """Each rank waits for the next."""
    dist.all_reduce(torch.ones(2), group=groups[[(0, 1), (1, 2), (0, 2)][rank]])


def healthy(rank, groups):
    while True:
        dist.all_reduce(torch.ones(2))
        time.sleep(0.02)


def run_rank(rank, scenario, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    groups = {pair: dist.new_group(list(pair)) for pair in ((0, 1), (1, 2), (0, 2))}
    for _ in range(30):  # Enough to wrap the recorder's ring.
        dist.all_reduce(torch.ones(2))
        for pair in ((0, 1), (1, 2), (0, 2)):
            if rank in pair:
                dist.broadcast(torch.ones(3), pair[0], group=groups[pair])
    dist.barrier()
    dump_on_request(rank, folder)
    (folder / f"ready{rank}").touch()
    globals()[scenario](rank, groups)


def dump_on_request(rank, folder):
    def dump():
        while not (folder / "dump").exists():
            time.sleep(0.05)
        c10d = torch._C._distributed_c10d
        (folder / "pickles" / f"trace_rank_{rank}").write_bytes(c10d._dump_fr_trace())
        (folder / "json" / f"rank_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
        (folder / f"dumped{rank}").touch()

    threading.Thread(target=dump, daemon=True).start()


def fork_rank(*arguments):
    if pid := os.fork():
        return pid
    try:
        run_rank(*arguments)
    finally:
        os._exit(1)


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        loader = torch.utils.data.DataLoader(range(9), num_workers=1)
        batches = iter(loader)
        dist.barrier()
        Path(sys.argv[1], f"ready{dist.get_rank()}").touch()
        late(dist.get_rank(), {})
    for line in sys.stdin:
        scenario, folder = json.loads(line)
        print(json.dumps([fork_rank(rank, scenario, Path(folder)) for rank in range(RANKS)]))
        sys.stdout.flush()
