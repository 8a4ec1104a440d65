"""A trainer for Slurm to start, with the library or without. Its first task keeps a journal."""

import argparse
import json
import os
import random
import signal
import struct
import time
from pathlib import Path

ECC = "CUDA error: uncorrectable ECC error encountered"
STEP_SECONDS = 0.25
RANK, SIZE = int(os.environ.get("SLURM_PROCID", 0)), int(os.environ.get("SLURM_NTASKS", 1))
JOURNAL = Path(f"journal{os.environ.get('SLURM_ARRAY_TASK_ID', '')}")
SAVES = Path(os.environ["CHECKPOINTS"])


def note(event, step, **facts):
    if RANK == 0:
        with JOURNAL.open("a") as journal:
            print(
                json.dumps({"event": event, "step": step, "at": time.time(), **facts}), file=journal
            )


def train(options, first, take_step, save):
    warned = []
    signal.signal(signal.SIGUSR1, lambda *_: warned.append(True))
    last = options.steps if first or not options.first_steps else options.first_steps
    note("training", first)
    for step in range(first + 1, first + last + 1):
        time.sleep(STEP_SECONDS)
        if step == options.crash_at and RANK == SIZE - 1 and not first:
            while not any(SAVES.glob("step-*/*")):  # Or the next start would crash here too.
                time.sleep(0.1)
            raise RuntimeError(ECC)
        take_step(step)
        note("step", step)
        if (is_last := bool(warned)) or step % options.save_every == 0:
            began = time.time()
            save(step)
            note("saved", step, seconds=time.time() - began)
        if is_last:
            return


def with_the_library(options):
    import torch

    import trainkeep

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    if SIZE > 1:
        port = 20_000 + int(os.environ["SLURM_JOB_ID"]) * 10 + int(os.environ["SLURM_STEP_ID"])
        address = f"tcp://127.0.0.1:{port}"
        torch.distributed.init_process_group("gloo", address, rank=RANK, world_size=SIZE)
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    with trainkeep.start(SAVES, model, optimizer) as session:

        def take_step(step):
            loss = model(torch.randn(8, 4)).square().mean() + 1
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            session.end_step(loss)

        train(options, session.step, take_step, lambda step: session.save())
    if SIZE > 1:  # torch aborts if one of gloo's threads is freeing a tensor when Python exits.
        os._exit(0)


def write_save(step):
    header = json.dumps({"w": {"dtype": "F32", "shape": [8], "data_offsets": [0, 32]}})
    weights = struct.pack("<8f", *(random.gauss(0, 1) for _ in range(8)))
    (folder := SAVES / f"step-{step}").mkdir(parents=True, exist_ok=True)
    content = struct.pack("<Q", len(header)) + header.encode() + weights
    (folder / "model.safetensors").write_bytes(content)


def without_it(options):
    def take_step(step):
        if RANK == 0:
            print(f"step {step} loss {2 + 1 / step:.4f}", flush=True)

    def save(step):
        if RANK == 0:
            write_save(step)

    train(options, int(os.environ["TRAINKEEP_RESUME_STEP"] or 0), take_step, save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("style", choices=["library", "wrapper"])
    parser.add_argument("--steps", type=int, default=20, help="how many to take in this start")
    parser.add_argument("--first-steps", type=int, help="the same for a start from step 0")
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--crash-at", type=int)
    given = parser.parse_args()
    (with_the_library if given.style == "library" else without_it)(given)
