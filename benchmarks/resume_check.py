"""What the check at a resume costs beside the load, and what its witness adds to a save.

    python benchmarks/resume_check.py [--gib 1] [--rounds 5] [--dtype bfloat16] [--device cuda]

The state is a model with Adam's two moments, saved by a session with no server. The load is all of
`trainkeep.start` but the check, from the page cache, which is the fastest that it gets. The check
is the comparison after loading and those of the first three steps. Of a save, the witness's digests
block, and its file is written in the background. The peers are `torch.load` and `torch.save`.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

import trainkeep
from trainkeep.drill.recorder import Recorder
from trainkeep.training.resume_check.check import ResumeCheck
from trainkeep.training.resume_check.witnesses import WitnessKeeper

WIDTH = 2048
times = defaultdict(list)


def make_state(gib, dtype, device):
    layer_bytes = 3 * dtype.itemsize * WIDTH**2
    count = max(1, round(gib * 2**30 / layer_bytes))
    layers = (torch.nn.Linear(WIDTH, WIDTH, False, device, dtype) for _ in range(count))
    model = torch.nn.Sequential(*layers)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight) / 100
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.step()
    return model, optimizer, count * layer_bytes


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


@contextmanager
def timed(name):
    """Adds seconds of the clock and of the process's CPU to this round's."""
    began = now()
    yield
    times[name][-1] += now() - began


def timing(holder, method, name):
    original = getattr(holder, method)

    def wrapped(*args, **kwargs):
        with timed(name):
            return original(*args, **kwargs)

    return patch.object(holder, method, wrapped)


def save(directory, model, optimizer):
    with (
        timing(Recorder, "saved_apart", "of that, the witness's digests"),
        timing(WitnessKeeper, "_keep", "then, the witness's file"),
        trainkeep.start(directory, model, optimizer) as session,
    ):
        session.end_step(1.0, grad_norm=1.0)
        with timed("save, blocking"):
            session.save()


def resume(directory, model, optimizer):
    with timing(ResumeCheck, "loaded", "check after loading"), timed("start"):
        session = trainkeep.start(directory, model, optimizer)
    with session, timing(ResumeCheck, "step", "check of three steps"):
        assert session.step == 1
        for _ in range(3):
            session.end_step(1.0, grad_norm=1.0)


def plain(path, model, optimizer):
    with timed("torch.save"):
        torch.save([model.state_dict(), optimizer.state_dict()], path)
    with timed("torch.load"):
        weights, moments = torch.load(path, map_location="cpu")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    logging.getLogger("trainkeep").setLevel(logging.ERROR)
    os.environ.pop("TRAINKEEP_URL", None)
    torch.set_num_threads(1)
    model, optimizer, size = make_state(args.gib, getattr(torch, args.dtype), args.device)
    saves = ["save, blocking", "of that, the witness's digests", "then, the witness's file"]
    measured = ["start", "check after loading", "check of three steps", "torch.load", "torch.save"]
    for _ in range(args.rounds + 1):  # The first warms up.
        for name in (*measured, *saves):
            times[name].append(torch.zeros(2, dtype=torch.float64))
        with tempfile.TemporaryDirectory() as directory:
            save(Path(directory, "run"), model, optimizer)
            resume(Path(directory, "run"), model, optimizer)
            plain(Path(directory, "plain.pt"), model, optimizer)

    rounds = {name: torch.stack(each[1:]) for name, each in times.items()}
    rounds["load"] = rounds["start"] - rounds["check after loading"]
    rounds["check"] = rounds["check after loading"] + rounds["check of three steps"]
    rounds["check / load"] = rounds["check"] / rounds["load"]
    print(
        f"{size / 2**30:.2f} GiB of {args.dtype} on {args.device}, median of {args.rounds}, "
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}"
    )
    print(f"{'':36}clock s   CPU s")
    loads = ["torch.load", "load", "check after loading", "check of three steps", "check / load"]
    for name in (*loads, "torch.save", *saves):
        clock, cpu = (statistics.median(column) for column in rounds[name].T.tolist())
        print(f"{name:36}{clock:7.3f}{cpu:8.3f}")


if __name__ == "__main__":
    main()
