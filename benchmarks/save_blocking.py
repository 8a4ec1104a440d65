"""How long a save holds up training: trainkeep's fast tier, DCP's async_save and torch.save.

    python benchmarks/save_blocking.py [--gib 1] [--rounds 5] [--fast /dev/shm]

The state is a model with Adam's two moments. The ways take turns, each after a real optimizer step,
and each one's background work ends before the next begins. trainkeep's time is that of the whole
call, with its guards, and with a durable copy and a witness to follow. The first round, in which
buffers are allocated, is shown apart.
"""

import argparse
import logging
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import trainkeep

WIDTH = 2048
PEER = "dcp.async_save"


def make_state(gib):
    layers = max(1, round(gib * 2**30 / (3 * 4 * WIDTH**2)))
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight) / 100
    return model, torch.optim.AdamW(model.parameters(), fused=True), layers * 3 * 4 * WIDTH**2


def measure(save):
    """Seconds of the clock and of this thread's CPU for which it blocks, and until it is stored."""
    began, cpu = time.perf_counter(), time.thread_time()
    wait = save()
    blocked = time.perf_counter() - began, time.thread_time() - cpu
    wait()
    return (*blocked, time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fast", default="/dev/shm", help="the fast tier")  # noqa: S108
    parser.add_argument("--durable", help="by default the temporary directory")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message="torch.distributed is disabled")
    logging.getLogger("trainkeep").setLevel(logging.ERROR)
    os.environ.pop("TRAINKEEP_URL", None)
    torch.set_num_threads(1)
    model, optimizer, size = make_state(args.gib)
    stager = DefaultStager(StagingOptions(False, False, False, False))

    with (
        tempfile.TemporaryDirectory(dir=args.durable) as durable,
        tempfile.TemporaryDirectory(dir=args.fast) as fast,
        trainkeep.start(Path(durable, "run"), model, optimizer, fast_directory=fast) as session,
    ):
        other = Path(durable, "other")

        def state():
            return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

        def async_save(**options):
            return dcp.async_save(state(), checkpoint_id=other, **options).result

        def plain_save():
            torch.save(state(), other / "state.pt")
            return lambda: None

        ways = {
            "trainkeep, both tiers": lambda: session.save().wait,
            "trainkeep, fast tier only": lambda: session.save(durable=False).wait,
            PEER: async_save,
            f"{PEER}, stager reused": lambda: async_save(async_stager=stager),
            "torch.save": plain_save,
        }
        times = {name: [] for name in ways}
        for _ in range(args.rounds + 1):
            for name, save in ways.items():
                other.mkdir()
                optimizer.step()
                session.end_step(1.0, grad_norm=1.0)
                times[name].append(measure(save))
                for folder in (other, *Path(durable, "run").glob("step-*")):
                    shutil.rmtree(folder)
    stager.close()

    def median(name, column):
        return statistics.median(each[column] for each in times[name][1:])

    print(f"{size / 2**30:.2f} GiB, median of {args.rounds}, load {os.getloadavg()[0]:.1f}")
    print(f"{'':32}blocks s   ratio   CPU s   ratio   first s   CPU s   stored after s")
    for name in ways:
        clock, cpu = (median(name, column) for column in (0, 1))
        print(
            f"{name:32}{clock:8.3f}{clock / median(PEER, 0):8.2f}"
            f"{cpu:8.3f}{cpu / median(PEER, 1):8.2f}"
            f"{times[name][0][0]:10.3f}{times[name][0][1]:8.3f}{median(name, 2):17.2f}"
        )


if __name__ == "__main__":
    main()
