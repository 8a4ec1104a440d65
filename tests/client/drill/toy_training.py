"""A real training script, small enough to run hundreds of times, with faults on request.

A real run saves `step-N/` and `step-N.witness.json` under --output. `--damage` spoils each
checkpoint before it is hashed, as a faulty trainer would, so no digest can reveal it.
"""

import argparse
import atexit
import gc
import json
import math
import os
import random
from pathlib import Path

import torch
from torch import nn

from trainkeep.drill import Recorder, current_drill
from trainkeep.manifest import hash_files, write_manifest

VOCABULARY, LENGTH, BATCH, SAMPLES = 32, 8, 4, 512


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.1, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


def parse(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--output", type=Path)
    parser.add_argument("--resume")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--damage")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--noisy", action="store_true", help="gradients get noise from the OS")
    parser.add_argument("--fast-kernels", action="store_true", help="deterministic mode stays off")
    parser.add_argument("--bad-from", type=int, help="the hardware is faulty from this step on")
    return parser.parse_args(arguments)


def spoil(state, damage):
    if damage in ("optimizer", "scheduler", "rng", "data"):
        del state[damage]
    elif damage == "step":
        state["step"] += 1
    elif damage == "layer":
        state["model"] = {k: v for k, v in state["model"].items() if "linear2" not in k}
    elif damage == "low_bit":
        weight = state["model"]["head.weight"] = state["model"]["head.weight"].clone()
        weight.view(torch.int32)[3, 5] ^= 1
    return state


def main(arguments=None):
    args = parse(arguments)
    torch.set_num_threads(args.threads)
    torch.use_deterministic_algorithms(not args.fast_kernels)
    torch.manual_seed(args.seed)
    on_gpu = args.device != "cpu"
    generator = torch.cuda if on_gpu else torch
    data = torch.randint(VOCABULARY, (SAMPLES, LENGTH + 1)).to(args.device)
    model = Model(args.width).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    # So slow a decay that a reset changes the rate by about a millionth.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: math.cos(n / 2000))
    step = position = 0

    drill = current_drill()
    if resume_from := drill.checkpoint if drill else args.resume:
        state = torch.load(Path(resume_from, "state.pt"), map_location="cpu")
        model.load_state_dict(state["model"], strict=args.strict)
        for name, part in (("optimizer", optimizer), ("scheduler", scheduler)):
            if name in state:
                part.load_state_dict(state[name])
        if "rng" in state:
            generator.set_rng_state(state["rng"])
        step, position = state["step"], state.get("data", 0)

    def keep_witness(directory, witness):
        Path(f"{directory}.witness.json").write_text(json.dumps(witness))

    recorder = Recorder(model, optimizer, scheduler, on_witness=keep_witness)
    recorder.loaded(step)
    while step < args.steps:
        batch = data[position % SAMPLES :][:BATCH]
        recorder.batch(batch)
        logits = model(batch[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        if args.noisy:
            model.head.weight.grad *= 1 + 1e-4 * random.SystemRandom().random()
        if args.bad_from and step + 1 >= args.bad_from:
            model.head.weight.grad[0, 0] += 1
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step, position = step + 1, position + BATCH
        recorder.step(step, loss)
        if step % args.save_every == 0 and not drill:
            directory = args.output / f"step-{step}"
            directory.mkdir(parents=True)
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "scheduler": scheduler.state_dict(),
                "rng": generator.get_rng_state(),
                "data": position,
                "step": step,
            }
            torch.save(spoil(state, args.damage), directory / "state.pt")
            write_manifest(directory, hash_files(directory))
            recorder.saved(step, directory)
    recorder.finish()


def forked(arguments, environment):
    os.environ.update(environment)
    main(arguments)


if __name__ == "__main__":
    # Collecting garbage among torch's modules would take a third of this process's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    main()
