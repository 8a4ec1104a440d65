"""What guards and telemetry add to a 100 ms training step, with the server up and stopped.

    python benchmarks/training_overhead.py

The step is real work on one CPU thread, with a batch sized to take 100 ms. Blocks of bare and
guarded steps alternate. Their difference is mostly noise, so the time spent inside trainkeep is
also measured directly, on the training thread and on its background threads. All times are CPU
time, so that other work on the machine does not count.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import trainkeep  # noqa: E402
from tests.support.server import Server  # noqa: E402
from trainkeep.examples.tiny_model import Progressions, TinyTransformer  # noqa: E402

STEP_SECONDS = 0.1


class Stopwatch:
    def __init__(self):
        self.seconds = 0.0

    def around(self, function):
        def timed(*args, **kwargs):
            start = time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.thread_time() - start

        return timed


def take_step(model, optimizer, batch, clip=False):
    loss = model(batch)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0) if clip else None
    optimizer.step()
    optimizer.zero_grad()
    return loss, norm


def timed(function, *args):
    start = time.thread_time()
    function(*args)
    return time.thread_time() - start


def batch_for_one_step(model, optimizer):
    tokens, size = Progressions(4000).tokens, 32
    for _ in range(4):
        seconds = min(timed(take_step, model, optimizer, tokens[:size]) for _ in range(3))
        size = max(1, round(size * STEP_SECONDS / seconds))
    return tokens[:size]


def measure(label, session, model, optimizer, bare_optimizer, batch, inside, blocks, clip=False):
    batches, bare, guarded = session.batches(), [], []
    fetch, end_step = inside.around(next), inside.around(session.end_step)

    def guarded_step():
        loss, norm = take_step(model, optimizer, fetch(batches), clip)
        end_step(loss, grad_norm=norm)

    inside.seconds, elsewhere = 0.0, time.thread_time() - time.process_time()
    for _ in range(blocks):
        bare += [timed(take_step, model, bare_optimizer, batch, clip) for _ in range(10)]
        guarded += [timed(guarded_step) for _ in range(10)]
    # Half of the time was bare steps, so this overstates the background's share.
    elsewhere += time.process_time() - time.thread_time()
    own, background = (seconds / len(guarded) * 1000 for seconds in (inside.seconds, elsewhere))
    print(
        f"{label}: median step {statistics.median(bare) * 1000:.1f} ms bare, "
        f"{statistics.median(guarded) * 1000:.1f} ms guarded; inside trainkeep {own:.2f} ms "
        f"+ {background:.2f} ms in the background = {(own + background) / STEP_SECONDS / 10:.2f}% "
        "of 100 ms"
    )


def import_time():
    script = (
        "import time; t = time.perf_counter(); import trainkeep; print(time.perf_counter() - t)"
    )
    runs = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(5))
    return statistics.median(map(float, runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=12, help="of 10 bare and 10 guarded steps")
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = TinyTransformer(width=args.width, depth=4)
    optimizer, bare_optimizer = (torch.optim.AdamW(model.parameters(), lr=1e-4) for _ in range(2))
    batch = batch_for_one_step(model, bare_optimizer)
    print(f"{sum(each.numel() for each in model.parameters()):,} parameters, batch of {len(batch)}")

    inside = Stopwatch()
    trainkeep.Session._before_update = inside.around(trainkeep.Session._before_update)
    with tempfile.TemporaryDirectory() as directory:
        server = Server(directory).start()
        try:
            os.environ.update(TRAINKEEP_URL=server.url, TRAINKEEP_TOKEN=server.token)
            options = {"loader": [batch] * 1000, "run": "benchmark", "armed": True}
            with trainkeep.start(server.storage_root, model, optimizer, **options) as session:
                parts = (session, model, optimizer, bare_optimizer, batch, inside, args.blocks)
                measure("server up", *parts)
                measure("server up, given the norm from clipping", *parts, clip=True)
                server.stop()
                measure("server stopped", *parts)
        finally:
            server.stop()
    print(f"load {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    print(f"import trainkeep: {import_time() * 1000:.1f} ms")


if __name__ == "__main__":
    main()
