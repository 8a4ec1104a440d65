"""Resolve aliases and sort by a metric, with 10,000 and with 1,000,000 checkpoints in one run.

python -m benchmarks.aliases_scale [--postgres] [--large N]
"""

import argparse
import contextlib
import json
import os

from benchmarks.load import Connection
from benchmarks.registry_scale import SIZES, compare, fill, prepare
from tests.support import services

LIST = "/api/v1/checkpoints/?run=llm"
ALIASES = "/api/v1/runs/llm/aliases"
# {name: SQL of its value}. `loss` is scattered, and `flat` is one long tie.
METRICS = {"loss": "(step * 7919 % 1000003) / 1000003.0", "flat": "1", "tokens": "step"}


def fill_with_metrics(database, size, postgres):
    """Nine in ten are then rotated away, the oldest first, as in a real run."""
    fill(database, size, postgres)
    database.execute(
        f"UPDATE registry_checkpoint SET status = 'deleted', compacted = true "
        f"WHERE step <= {2_000_000 - size // 10}"
    )
    for name, value in METRICS.items():
        database.execute(
            "INSERT INTO registry_metric (checkpoint_id, run_id, step, name, value, ruled_out) "
            f"SELECT id, run_id, step, '{name}', {value}, status = 'deleted' "
            "FROM registry_checkpoint"
        )
    database.commit()
    if postgres:
        database.execute("ANALYZE")
        database.commit()


def ask(server, method, path, body=None):
    connection = Connection(server.port, server.token)
    connection.send(method, path, body)
    return json.loads(connection.receive())


def set_aliases(server):
    for alias, metric in {"best": "loss", "tied": "flat", "oldest": "tokens"}.items():
        answer = ask(server, "PUT", f"{ALIASES}/{alias}/", {"metric": metric, "mode": "min"})
        assert answer["outcome"] == "resolved", answer
    ask(server, "PUT", f"{ALIASES}/release/", {"checkpoint": answer["checkpoint"]["id"]})
    link = ask(server, "GET", f"{LIST}&ordering=metrics.flat&limit=1000")["next"]
    server.later_page = link[link.index("/api/") :].replace("limit=1000", "limit=100")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--large", type=int, default=SIZES[1])
    args = parser.parse_args()
    sizes = (SIZES[0], args.large)
    requests = {
        **{name: f"{ALIASES}/{name}/" for name in ("best", "tied", "oldest", "latest", "release")},
        "sort up": f"{LIST}&ordering=metrics.loss",
        "sort down": f"{LIST}&ordering=-metrics.loss",
        "filtered": f"{LIST}&ordering=metrics.loss&metrics=loss%3E0.5",
    }
    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(services.Postgres()) if args.postgres else None
        servers = [prepare(stack, size, postgres, fill_with_metrics) for size in sizes]
        for server in servers:
            set_aliases(server)
        print(f"median of 200, all in one run: {sizes[0]:,} and {sizes[1]:,} checkpoints")
        for name, path in requests.items():
            compare(servers, name, lambda _, path=path: ("GET", path))
        compare(servers, "next page", lambda server: ("GET", server.later_page))
        print(f"load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
