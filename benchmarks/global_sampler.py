"""What a resume in mid-epoch costs a rank with GlobalBatchSampler, and with torchdata's sampler.

Each is rank 0 of 64, at 8 samples a rank, restored half way through its epoch. Times are CPU time.
Run from the repository's root: python -m benchmarks.global_sampler
"""

import multiprocessing
import os
import resource
import time
from itertools import islice

from torchdata.stateful_dataloader.sampler import BatchSampler, StatefulDistributedSampler

from trainkeep import GlobalBatchSampler

RANKS, SHARE, STEPS = 64, 8, 2_000


def ours(length: int):
    sampler = GlobalBatchSampler(length, RANKS * SHARE, num_replicas=RANKS, rank=0)
    sampler.load_state_dict({**sampler.state_dict(), "samples": length // 2})
    return iter(sampler)


def torchdatas(length: int):
    sampler = StatefulDistributedSampler(range(length), RANKS, 0)
    sampler.load_state_dict({"yielded": length // RANKS // 2})
    return iter(BatchSampler(sampler, SHARE, False))


def measure(resume, length: int) -> None:
    next(resume(RANKS * SHARE * 4))  # So that the code's own pages are counted before.
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    batches = resume(length)
    next(batches)
    first = time.process_time()
    assert sum(1 for _ in islice(batches, STEPS)) == STEPS
    each = (time.process_time() - first) / STEPS
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(
        f"{resume.__name__:10} {length:>15,} samples: first batch {(first - began) * 1e3:8.1f} ms, "
        f"then {each * 1e6:4.0f} us each, {grown:4.0f} MiB more memory"
    )


if __name__ == "__main__":
    for case in [(torchdatas, 10**7), (ours, 10**7), (ours, 10**11)]:
        process = multiprocessing.get_context("fork").Process(target=measure, args=case)
        process.start()
        process.join()
    print(f"load {os.getloadavg()[0]:.0f}")
