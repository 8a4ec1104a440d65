"""Register, list and resume with 10,000 and with 1,000,000 checkpoints; then 1,000 nodes at once.

python -m benchmarks.registry_scale [--postgres]
"""

import argparse
import contextlib
import itertools
import sqlite3
import statistics
import tempfile
import time
from pathlib import Path

import psycopg

from benchmarks.load import Connection
from benchmarks.registration import answers
from tests.registry.story import write_weights
from tests.support import services
from tests.support.server import Server
from tests.support.waiting import wait_until

SIZES = (10_000, 1_000_000)
NODES = 1000


def fill(database, size, postgres):
    """Clone the one real checkpoint, its manifest and its copy into the past of the same run."""
    new_id = "gen_random_uuid()" if postgres else "lower(hex(randomblob(16)))"
    earlier = (
        "saved_at - n * interval '1 min'" if postgres else "datetime(saved_at, -n || ' minutes')"
    )
    database.execute(
        "CREATE TEMPORARY TABLE clone AS WITH RECURSIVE counter(n) AS "
        f"(SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < {size - 1}) "
        f"SELECT n, {new_id} AS key FROM counter"
    )
    unique = f"substr({new_id} || '', 1, 32)"
    for table, varied in {
        "checkpoint": {"id": "key", "step": "step - n", "saved_at": earlier, "contents": unique},
        "manifest": {"checkpoint_id": "key", "profile": "NULL"},
        "copy": {"id": "key", "checkpoint_id": "key", "place": unique},
    }.items():
        table = f"registry_{table}"
        names = [each[0] for each in database.execute(f"SELECT * FROM {table} LIMIT 0").description]
        values = ", ".join(varied.get(name, f"{table}.{name}") for name in names)
        database.execute(
            f"INSERT INTO {table} ({', '.join(names)}) SELECT {values} FROM {table}, clone"
        )
    database.commit()
    if postgres:  # Autovacuum would; SQLite is left as the service leaves it.
        database.execute("ANALYZE")
        database.commit()


def prepare(stack, size, postgres, fill=fill):
    url = postgres and postgres.create_database()
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    env = {"TRAINKEEP_REQUESTS_PER_MINUTE": "1000000"} | ({"DATABASE_URL": url} if url else {})
    server = Server(directory, env=env)
    stack.callback(server.stop)
    server.start()
    started = {"nodes": [f"n[1-{NODES}]"], "started_at": "2020-01-01T00:00:00Z"}
    server.attempt = server.post("runs/llm/attempts/", started).json()["id"]
    path = write_weights(server.storage_root / "model.safetensors", seed=0)
    saved = {"run": "llm", "attempt": server.attempt, "step": 2_000_000, "uri": str(path)}
    server.post("checkpoints/", saved)
    wait_until(lambda: server.get("runs/llm/resume/").json()["checkpoint"])
    server.stop()

    database = psycopg.connect(url) if url else sqlite3.connect(*server.data_dir.glob("*.sqlite3"))
    with contextlib.closing(database):
        if not url:
            database.execute("PRAGMA cache_size = -2000000")
        fill(database, size, postgres)
    server.spawn("web", f"--port={server.port}")
    wait_until(lambda: answers(f"{server.url}/healthz"))
    return server


def compare(servers, name, request):
    """Take turns between the servers, so that a busy moment slows both."""
    connections = [Connection(server.port, server.token) for server in servers]
    times = [
        [each.timed(*request(server)) for each, server in zip(connections, servers, strict=True)]
        for _ in range(200)
    ]
    small, large = (statistics.median(column) * 1000 for column in zip(*times, strict=True))
    print(f"{name:9} {small:6.2f} ms {large:6.2f} ms  {large / small:.2f}x", flush=True)


def stampede(server):
    connections = [Connection(server.port, server.token) for _ in range(NODES)]
    began = time.perf_counter()
    for connection in connections:
        connection.send("GET", f"/api/v1/runs/llm/resume/?nodes=n%5B1-{NODES}%5D")
    distinct = {connection.receive() for connection in connections}
    seconds = time.perf_counter() - began
    print(f"{NODES} nodes at once: {len(distinct)} distinct answer, no error, {seconds:.1f} s")


def late_reports(server):
    """An attempt that is reported after later facts makes the server order its whole run again."""
    connection = Connection(server.port, server.token)
    bodies = [{"nodes": ["n1"], "started_at": f"2019-01-0{day}T00:00:00Z"} for day in range(1, 6)]
    times = [connection.timed("POST", "/api/v1/runs/llm/attempts/", body) for body in bodies]
    print(f"a late report among {SIZES[0]:,}: {statistics.median(times) * 1000:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    args = parser.parse_args()
    steps = itertools.count(3_000_000)

    def registration(server):
        step = next(steps)
        body = {"run": "llm", "step": step, "uri": f"{server.storage_root}/{step}"}
        return "POST", "/api/v1/checkpoints/", body | {"attempt": server.attempt}

    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(services.Postgres()) if args.postgres else None
        servers = [prepare(stack, size, postgres) for size in SIZES]
        print(f"median of 200, all in one run: {SIZES[0]:,} and {SIZES[1]:,} checkpoints")
        compare(servers, "list", lambda _: ("GET", "/api/v1/checkpoints/?run=llm"))
        compare(servers, "resume", lambda _: ("GET", "/api/v1/runs/llm/resume/"))
        stampede(servers[-1])
        compare(servers, "register", registration)
        late_reports(servers[0])


if __name__ == "__main__":
    main()
