"""Registrations per second, beside MLflow's model registry on the same database and cores.

    python -m venv /tmp/mlflow && /tmp/mlflow/bin/pip install mlflow psycopg2-binary
    python -m benchmarks.registration --mlflow /tmp/mlflow/bin/mlflow [--postgres]

trainkeep checks a token and stores a real checkpoint's digest; MLflow runs without authentication.
The servers take turns, each frozen outside its own, so that a slow minute slows them all.
"""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy
import psutil
import requests
from safetensors.numpy import save_file

from benchmarks.load import Load, post_for
from tests.registry.story import describe
from tests.support import services
from tests.support.server import Server
from tests.support.waiting import free_port, wait_until

CLIENTS = (1, 8)
RUNS = [f"run-{client}" for client in range(max(CLIENTS))]
TURN_SECONDS = 2
MLFLOW_API = "/api/2.0/mlflow"


@dataclass
class Contender:
    leader: int
    port: int
    path: str
    body: Callable
    token: str = ""

    def take_turn(self, clients):
        os.killpg(self.leader, signal.SIGCONT)
        target = (self.port, self.path, self.body, self.token)
        post_for(0.2, clients, *target)
        load = post_for(TURN_SECONDS, clients, *target)
        os.killpg(self.leader, signal.SIGSTOP)
        return load

    def memory_mib(self):
        """The proportional set size of all its processes."""
        leader = psutil.Process(self.leader)
        family = [leader, *leader.children(recursive=True)]
        return sum(each.memory_full_info().pss for each in family) / 2**20


def answers(url):
    with contextlib.suppress(requests.RequestException):
        return requests.get(url, timeout=5).ok


def start_mlflow(stack, directory, database_url, args):
    port = free_port()
    store = database_url or f"sqlite:///{directory}/mlflow.db"
    store = store.replace("postgresql://", "postgresql+psycopg2://")
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    # Its background job runner is no part of the registry, so its memory should not count.
    lean = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(
        [args.mlflow, "server", "--host=127.0.0.1", f"--port={port}", f"--workers={args.processes}"]
        + [f"--backend-store-uri={store}"],
        cwd=directory,
        env=os.environ | quiet | lean,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    stack.callback(os.killpg, process.pid, signal.SIGKILL)
    url = f"http://127.0.0.1:{port}"
    wait_until(lambda: answers(f"{url}/health"))
    for name in RUNS:
        route = f"{url}{MLFLOW_API}/registered-models/create"
        requests.post(route, json={"name": name}).raise_for_status()
    serial = itertools.count()

    def body(client):
        return {"name": RUNS[client], "source": f"s3://models/step-{next(serial)}"}

    return Contender(process.pid, port, f"{MLFLOW_API}/model-versions/create", body)


def _small_checkpoint(root, step):
    path = root / f"{step}.safetensors"
    weights = numpy.random.default_rng(step).normal(size=(16, 16)).astype("float32")
    save_file({"fc.weight": weights}, str(path))
    return describe(path)


def start_trainkeep(stack, directory, database_url, args, *, workers):
    env = {"TRAINKEEP_WEB_WORKERS": str(args.processes), "TRAINKEEP_REQUESTS_PER_MINUTE": "1000000"}
    server = Server(directory, env=env | ({"DATABASE_URL": database_url} if database_url else {}))
    server.env["TRAINKEEP_STORAGE_ROOTS"] = str(server.storage_root)
    stack.callback(server.stop)
    files = [
        _small_checkpoint(server.storage_root, step) for step in range((args.rounds + 1) * 3000)
    ]
    places = enumerate(files)
    if workers:
        process = server.start().process
    else:
        process = server.spawn("web", f"--port={server.port}")
        wait_until(lambda: answers(f"{server.url}/healthz"))
    attempts = [server.post(f"runs/{run}/attempts/", {"nodes": ["n1"]}).json() for run in RUNS]

    def body(client):
        step, file = next(places)
        return {
            "run": RUNS[client],
            "attempt": attempts[client]["id"],
            "step": step,
            "uri": f"{server.storage_root}/{file['path']}",
            "files": [file],
        }

    def wake_and_tell_backlog():
        os.killpg(process.pid, signal.SIGCONT)
        if workers:
            lags = (server.get(f"runs/{run}/").json()["verification_lag"] for run in RUNS)
            pending = sum(lag["pending"] for lag in lags)
            print(f"The worker had {pending:,} of {next(places)[0]:,} checkpoints left to verify.")

    stack.callback(wake_and_tell_backlog)
    token = server.create_token("trainer")
    return Contender(process.pid, server.port, "/api/v1/checkpoints/", body, token)


def compare(contenders, rounds):
    for contender in contenders.values():
        contender.take_turn(max(CLIENTS))
    loads = defaultdict(Load)
    for _, clients, name in itertools.product(range(rounds), CLIENTS, contenders):
        loads[name, clients] += contenders[name].take_turn(clients)
    for name, contender in contenders.items():
        print(f"{name}: {contender.memory_mib():.0f} MiB")
        for clients in CLIENTS:
            load, peer = loads[name, clients], loads["MLflow", clients]
            print(
                f"  {clients} clients: {load.per_second:4.0f}/s "
                f"({load.per_second / peer.per_second:.1f}x), "
                f"P99 {load.p99_ms:6.1f} ms ({load.p99_ms / peer.p99_ms:.2f} of MLflow's)"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlflow", required=True, help="the path of the mlflow command")
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--processes", type=int, default=1, help="web processes, for both")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(services.Postgres()) if args.postgres else None

        def fresh():
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return stack, directory, postgres and postgres.create_database(), args

        contenders = {
            "MLflow": start_mlflow(*fresh()),
            "trainkeep, workers paused": start_trainkeep(*fresh(), workers=False),
            "trainkeep, workers running": start_trainkeep(*fresh(), workers=True),
        }
        compare(contenders, args.rounds)


if __name__ == "__main__":
    main()
