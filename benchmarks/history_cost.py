"""What a save, a restart and a rotated checkpoint cost as a history grows, beside a small history.

python -m benchmarks.history_cost
"""

import contextlib
import os
import sqlite3
import statistics
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import django
from django.core.management import call_command

RUN_COUNTS = (5, 500)
RESTARTS = (20, 100, 2_000)
FILES, ROTATED = 20_000, 5
ORIGIN = datetime.now(UTC) - timedelta(days=2)


class Api:
    """Requests go through all of Django in this process, so that their queries can be counted."""

    def __init__(self):
        from rest_framework.test import APIClient

        from trainkeep_site.accounts.tokens import create_token

        self._client = APIClient()
        secret = create_token(name="benchmark", role="admin", actor="benchmark")[1]
        self._client.credentials(HTTP_AUTHORIZATION=f"Bearer {secret}")

    def send(self, method, route, body=None):
        response = getattr(self._client, method)(f"/api/v1/{route}", body, format="json")
        assert response.status_code < 300, response.content
        return response.json()


def at(seconds):
    return ORIGIN + timedelta(seconds=seconds)


def cost_of(action, *arguments):
    """Its queries and its milliseconds."""
    from django.db import connection

    queries = []

    def count(execute, *statement):
        queries.append(1)
        return execute(*statement)

    with connection.execute_wrapper(count):
        began = time.perf_counter()
        action(*arguments)
        return len(queries), (time.perf_counter() - began) * 1000


def report(label, costs):
    queries, milliseconds = (statistics.median(each) for each in zip(*costs, strict=True))
    print(f"{label}: {queries:.0f} queries, {milliseconds:.1f} ms", flush=True)


def exposed_saves(api, root, runs):
    node, attempts = f"node{runs}", {}

    def save(run, step):
        body = {"run": run, "attempt": attempts[run], "step": step, "saved_at": at(step)}
        api.send("post", "checkpoints/", body | {"uri": f"{root}/{run}/{step}"})

    for run in (f"{node}-{index}" for index in range(runs)):
        body = {"nodes": [node], "started_at": at(0)}
        attempts[run] = api.send("post", f"runs/{run}/attempts/", body)["id"]
        save(run, 100)
    body = {"title": "SDC", "cause": "sdc", "nodes": [node], "suspect_since": at(50)}
    api.send("post", "incidents/", body | {"occurred_at": at(150)})
    costs = [cost_of(save, f"{node}-0", step) for step in range(200, 250)]
    report(f"a save under an sdc incident over {runs} runs", costs)


def crash_loop(api):
    def restart(run, number):
        api.send("get", f"runs/{run}/resume/")
        body = {"nodes": [run], "started_at": at(60 * number)}
        attempt = api.send("post", f"runs/{run}/attempts/", body)["id"]
        end = {"reason": "failed", "ended_at": at(60 * number + 30)}
        api.send("patch", f"runs/{run}/attempts/{attempt}/", end)

    for count in RESTARTS:
        for number in range(count):
            restart(f"loop{count}", number)
    # The runs take turns, so that a busy moment slows them all.
    turns = [[cost_of(restart, f"loop{n}", n + more) for n in RESTARTS] for more in range(15)]
    for count, costs in zip(RESTARTS, zip(*turns, strict=True), strict=True):
        report(f"a restart after {count:,} attempts that never trained", costs)


def rotated_records(api, root, database):
    from registry.checkpoints.compaction import compact, uncompacted

    def size():
        with contextlib.closing(sqlite3.connect(database)) as connection:
            query = "SELECT sum(payload) FROM dbstat WHERE name NOT LIKE 'accounts%'"
            return connection.execute(query).fetchone()[0]

    before = size()
    for step in range(ROTATED):
        digests = (f"blake3:{os.urandom(32).hex()}" for _ in range(FILES))
        files = [
            {"path": f"__{rank}_0.distcp", "size": 2**30, "digest": digest}
            for rank, digest in enumerate(digests)
        ]
        body = {"run": "wide", "step": step, "uri": f"{root}/wide/{step}", "files": files}
        api.send("post", "checkpoints/", body)
    live = (size() - before) / ROTATED
    for step in range(ROTATED):
        api.send("post", "runs/wide/rotated/", {"uri": f"{root}/wide/{step}"})
    for key in list(uncompacted().values_list("id", flat=True)):
        compact(key)
    kept = (size() - before) / ROTATED
    print(f"a checkpoint of {FILES:,} files: {live:,.0f} bytes, and {kept:,.0f} once rotated")


def main():
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(
            DJANGO_SETTINGS_MODULE="trainkeep_site.settings",
            TRAINKEEP_DATA_DIR=directory,
            TRAINKEEP_STORAGE_ROOTS=directory,
            TRAINKEEP_REQUESTS_PER_MINUTE="1000000",
            DATABASE_URL="",
        )
        django.setup()
        call_command("migrate", verbosity=0)
        api = Api()
        rotated_records(api, directory, Path(directory, "trainkeep.sqlite3"))
        for runs in RUN_COUNTS:
            exposed_saves(api, directory, runs)
        crash_loop(api)


if __name__ == "__main__":
    main()
