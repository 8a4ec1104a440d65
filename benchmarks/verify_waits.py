"""Time the verifications that users wait for, each beside the least that the same work could take.

    python -m benchmarks.verify_waits [cold] [small] [s3] [workers]

The sides take turns, and each is scored by its median. `s3` needs SeaweedFS and rclone.
"""

import argparse
import itertools
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from blake3 import blake3
from safetensors.numpy import save_file

from benchmarks.registration import answers
from tests.support import services
from tests.support.server import Server
from tests.support.waiting import wait_until
from trainkeep.verify import verify_checkpoint

THREADS = 2
TURNS = 5


def write_shards(directory, count, tensors, values):
    directory.mkdir(parents=True)
    block = numpy.random.default_rng(0).standard_normal(values, "float32")
    for number in range(count):
        weights = {f"layer{number}.{n}.weight": block + number + n for n in range(tensors)}
        save_file(weights, directory / f"part{number}.safetensors")
    os.sync()
    return directory


def write_2_gib(directory):
    return write_shards(directory, 16, 8, 2**22)


def verify(uri, threads=THREADS):
    assert verify_checkpoint(uri, threads=threads).status == "verified"


def hash_alone(directory):
    def digest(path):
        hasher = blake3()
        with path.open("rb", buffering=0) as file:
            buffer = memoryview(bytearray(min(2 << 20, path.stat().st_size)))
            while count := file.readinto(buffer):
                hasher.update(buffer[:count])

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(digest, directory.iterdir()))


def compare(title, sides, before=lambda: None):
    times = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(TURNS), sides.items()):
        before()
        started = time.perf_counter()
        side()
        times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    first, second = medians.values()
    shown = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in medians.items())
    print(f"{title}: {shown}: {first / second:.2f}x (load {os.getloadavg()[0]:.1f})", flush=True)


def beside_hashing(directory):
    return {"verify": lambda: verify(directory), "read and hash": lambda: hash_alone(directory)}


def cold(scratch):
    directory = write_2_gib(scratch / "save")

    def drop_from_cache():
        for path in directory.iterdir():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    compare("2 GiB in 16 files, cold cache", beside_hashing(directory), drop_from_cache)


def small(scratch):
    directory = write_shards(scratch / "save", 20_000, 1, 2**12)
    compare("20,000 files of 16 KiB", beside_hashing(directory))


def s3(scratch):
    with services.S3() as server:
        os.environ.update(server.env)
        uri, target = server.upload(write_2_gib(scratch / "save"), "save"), scratch / "download"
        command = [services.find_program("rclone"), "copy", f":s3:{server.bucket}/save", target]
        command += ["--s3-provider=Other", f"--s3-endpoint={server.url}", "--transfers=8"]
        command += ["--ignore-checksum", "--config=/dev/null"]
        keys = {f"RCLONE_S3_{k[4:]}": v for k, v in server.env.items() if "ACCESS_KEY" in k}
        sides = {
            "verify": lambda: verify(uri, threads=None),
            "rclone": lambda: subprocess.run(command, env=keys, check=True),
        }
        compare("2 GiB in 16 objects", sides, lambda: shutil.rmtree(target, ignore_errors=True))


def workers(scratch):
    """One checkpoint of 16 GiB in 128 files, in parts of 1 GiB, on workers of one thread each."""
    shards = sorted(write_2_gib(scratch / "shards").iterdir())
    save = scratch / "saves" / "step-1"
    save.mkdir(parents=True)
    for number in range(128):  # Links save disk space and cache.
        os.link(shards[number % len(shards)], save / f"part{number}.safetensors")
    one, two = (on_workers(scratch / f"server{count}", save, count) for count in (1, 2))
    load = os.getloadavg()[0]
    print(f"16 GiB: one worker {one:.1f} s, two {two:.1f} s: {one / two:.2f}x (load {load:.1f})")


def on_workers(directory, save, count):
    settings = {"WORKER_THREADS": 1, "VERIFY_THREADS": 1, "VERIFY_PART_BYTES": 2**30}
    settings["STORAGE_ROOTS"] = save.parent
    server = Server(directory, env={f"TRAINKEEP_{k}": str(v) for k, v in settings.items()})

    def seconds_to_verify(run):
        started = time.perf_counter()
        key = server.post("checkpoints/", {"run": run, "step": 1, "uri": str(save)}).json()["id"]
        while (status := server.get(f"checkpoints/{key}/").json()["status"]) == "pending":
            time.sleep(0.25)
        assert status == "verified"
        return time.perf_counter() - started

    try:
        server.spawn("web", f"--port={server.port}")
        wait_until(lambda: answers(f"{server.url}/healthz"))
        for index in range(count):
            server.spawn("worker", "--name", f"worker-{index}")
        seconds_to_verify("start-up")
        return statistics.median(seconds_to_verify(f"run-{turn}") for turn in range(3))
    finally:
        server.stop()


def main():
    parts = {part.__name__: part for part in (cold, small, s3, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
