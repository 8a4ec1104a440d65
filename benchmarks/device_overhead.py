"""What the guards add to a 100 ms step on a device, and how long a save holds the device up.

    python benchmarks/device_overhead.py --device cuda:0

A GPU runs behind its host, so this is elapsed time over blocks of steps, each ended by waiting for
the device. Bare and guarded blocks alternate, and each pair gives one difference. No server takes
part; training_overhead.py measures the CPU time of reporting to one.
"""

import argparse
import os
import statistics
import tempfile
import time

import torch

import trainkeep
from trainkeep.examples.tiny_model import CONTEXT, VOCABULARY, TinyTransformer

STEP_SECONDS, BLOCK_STEPS, TARGET = 0.1, 10, 1.0


def timed(device, action, repeats=1):
    """Seconds for each repeat."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    wait(device)
    return (time.perf_counter() - start) / repeats


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--pairs", type=int, default=10, help="of bare and guarded blocks")
    args = parser.parse_args()
    device = args.device
    if args.pairs < 2 or (device.type == "cuda" and not torch.cuda.is_available()):
        parser.error("it needs 2 pairs or more, and a GPU unless it is given --device cpu")
    os.environ.pop("TRAINKEEP_URL", None)
    model = TinyTransformer(*((1024, 8) if device.type == "cuda" else (128, 4))).to(device)
    bare, guarded = (torch.optim.AdamW(model.parameters(), lr=1e-5) for _ in range(2))

    def step(optimizer):
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    size = 32
    for _ in range(4):
        batch = torch.randint(VOCABULARY, (size, CONTEXT + 1), device=device)
        seconds = min(timed(device, lambda: step(bare)) for _ in range(3))
        size = min(max(1, round(size * STEP_SECONDS / seconds)), 1024)

    with tempfile.TemporaryDirectory() as folder:
        options = {"save_every": None, "armed": True, "fast_directory": f"{folder}/fast"}
        with trainkeep.start(f"{folder}/run", model, guarded, **options) as session:
            steps = (lambda: step(bare), lambda: session.end_step(step(guarded)))
            blocks = range(args.pairs + 1)
            _, *pairs = ([timed(device, each, BLOCK_STEPS) for each in steps] for _ in blocks)
            saves = []
            for _ in range(3):  # The first also allocates and pins its buffers.
                session.end_step(step(guarded))
                saves.append(timed(device, lambda: session.save(durable=False)))
                session.save(durable=False).wait()

    added = [100 * (after / before - 1) for before, after in pairs]
    low, middle, high = statistics.quantiles(added)
    verdict = "under" if high < TARGET else "OVER" if low > TARGET else "too noisy to compare with"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(
        f"{sum(each.numel() for each in model.parameters()):,} parameters on {name}, "
        f"{statistics.median(before for before, _ in pairs) * 1000:.1f} ms a step, "
        f"load {os.getloadavg()[0]:.1f}\n"
        f"The guards add {middle:.2f}% (quartiles {low:.2f} and {high:.2f}): "
        f"{verdict} the target of {TARGET:g}%.\n"
        f"A fast save blocks for {saves[0]:.3f} s at first, then {min(saves[1:]):.3f} s."
    )


if __name__ == "__main__":
    main()
