"""A resume drill beside copying the checkpoint and running the recipe by hand; the witness's cost.

python -m benchmarks.drill_overhead [--width 2048] [--runs 5]

The drill is timed from the request to its verdict, through a real server and worker.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from tests.client.drill import lab
from tests.client.drill.toy_training import Model
from tests.support.server import Server
from tests.workers.drills.service import start
from trainkeep.drill import Recorder
from trainkeep.drill.record import condense, join_ranks


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def compare(server, recipe, width, runs):
    (saved,) = lab.train(server.storage_root / "run", f"--width={width}")
    checkpoint = server.post("checkpoints/", saved.registration("run")).json()["id"]
    server.put(f"checkpoints/{checkpoint}/witness/", saved.witness)
    server.wait_until(
        lambda: server.get(f"checkpoints/{checkpoint}/").json()["status"] != "pending"
    )

    def by_hand():
        with tempfile.TemporaryDirectory(dir=server.data_dir) as scratch:
            subprocess.run(["cp", "-r", saved.path, f"{scratch}/copy"], check=True)
            # In a session of its own, as the drill's is: Linux shares a busy CPU by session.
            command = [*recipe, f"--resume={scratch}/copy"]
            subprocess.run(command, env=server.env, check=True, start_new_session=True)

    def drill():
        path = f"drills/{start(server, checkpoint, 'resume')}/"
        while not (found := server.get(path).json())["finished_at"]:
            time.sleep(0.1)
        assert found["code"] == "bitwise", found

    pairs = [(timed(by_hand), timed(drill)) for _ in range(runs)]
    hand, drilled = (statistics.median(times) for times in zip(*pairs, strict=True))
    size = (saved.path / "state.pt").stat().st_size / 2**20
    print(f"{size:.1f} MiB: by hand {hand:.2f} s, drill {drilled:.2f} s, {drilled / hand - 1:+.0%}")


def witness_cost(width):
    model = Model(width)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    optimizer.step()
    recorder = Recorder(model, optimizer, on_witness=lambda *_: None)

    def witness():
        recorder.saved(1)
        for step in (2, 3, 4):
            recorder.step(step, 1.0)

    count = sum(weight.numel() for weight in model.parameters())
    print(f"witness of {count:,} parameters with AdamW: {min(timed(witness) for _ in '123'):.3f} s")


def joining_cost(ranks=1024, tensors=4000):
    def record(rank):
        weights = {
            f"layers.{n}.weight": ["float32[8]", f"{n}{rank:x}", True] for n in range(tensors)
        }
        start = {"step": 1, "rng": {}, "tensors": {"weights": weights}}
        return {"fingerprint": {"device": "", "deterministic": True}, "start": start, "steps": []}

    records = [condense(record(rank)) for rank in range(ranks)]
    print(
        f"joining {ranks:,} ranks of {tensors:,} shards: {timed(lambda: join_ranks(records)):.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048, help="of the model; 2048 saves 386 MiB")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    recipe = [*lab.SCRIPT, f"--width={args.width}", "--steps=7"]
    with tempfile.TemporaryDirectory() as directory:
        server = Server(Path(directory), config=f"[recipes]\ntoy = {json.dumps(recipe)}")
        try:
            compare(server.start(), recipe, args.width, args.runs)
        finally:
            server.stop()
    witness_cost(args.width)
    joining_cost()


if __name__ == "__main__":
    main()
