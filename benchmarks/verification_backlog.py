"""One worker against two, each with one thread, on the same backlog of checkpoints.

python -m benchmarks.verification_backlog
"""

import os
import tempfile
import time
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from benchmarks.registration import answers
from tests.support.server import Server
from tests.support.waiting import wait_until

CHECKPOINTS = 80
MIB_EACH = 256


def drain(directory, weights, workers):
    """GiB a second from the first verdict to the last, which leaves out the workers' start-up."""
    one_thread = {"TRAINKEEP_WORKER_THREADS": "1", "TRAINKEEP_VERIFY_THREADS": "1"}
    server = Server(directory, env=one_thread)
    server.env["TRAINKEEP_STORAGE_ROOTS"] = str(server.storage_root)

    def pending():
        return server.get("runs/llm/").json()["verification_lag"]["pending"]

    try:
        server.spawn("web", f"--port={server.port}")
        wait_until(lambda: answers(f"{server.url}/healthz"))
        for index in range(CHECKPOINTS):
            # Links save disk space, and a small file of its own makes each a different checkpoint.
            path = server.storage_root / str(index)
            path.mkdir()
            os.link(weights, path / "model.safetensors")
            head = numpy.random.default_rng(index).standard_normal(64, "float32")
            save_file({"head.weight": head}, path / "head.safetensors")
            server.post("checkpoints/", {"run": "llm", "step": 1, "uri": str(path)})
        for index in range(workers):
            server.spawn("worker", "--name", f"worker-{index}")
        wait_until(lambda: pending() < CHECKPOINTS)
        began, left = time.perf_counter(), pending()
        wait_until(lambda: not pending(), timeout=600)
        seconds = time.perf_counter() - began
        assert len(server.get("checkpoints/?status=verified").json()["results"]) == CHECKPOINTS
        return left * MIB_EACH / 1024 / seconds
    finally:
        server.stop()


def main():
    with tempfile.TemporaryDirectory() as name:
        directory, random = Path(name), numpy.random.default_rng(0)
        tensors = {f"layer{n}.weight": random.standard_normal(2**22, "float32") for n in range(16)}
        save_file(tensors, weights := directory / "model.safetensors")
        one, two = (drain(directory / str(count), weights, count) for count in (1, 2))
    print(f"one worker {one:.2f} GiB/s, two workers {two:.2f} GiB/s: {two / one:.2f}x")


if __name__ == "__main__":
    main()
