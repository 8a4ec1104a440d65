"""Measure a large import: its CPU time and memory, and how long trainers wait meanwhile.

    python -m benchmarks.importing [command] [upload] [correct] [--incidents N] [--postgres]

`command` runs `trainkeep import`, beside Django's `bulk_create` of as many bare incidents.
`upload` sends the file to a running server, while a trainer registers checkpoints and asks where
to resume. `correct` goes on to correct its zone and to undo it. `--xlsx` makes it a workbook.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from functools import partial
from itertools import count
from pathlib import Path

import psutil

from tests.support import services
from tests.support.server import Server
from trainkeep.causes import HARDWARE_CAUSES

PEER = """
import argparse, sys
from trainkeep_site.bootstrap import start_django
start_django(argparse.Namespace(data_dir=None))
from django.utils import timezone
from kb.fleet.inventory import ensure_fleet
from kb.models.incident import Incident
fleet, now = ensure_fleet("peer"), timezone.now()
for _ in range(int(sys.argv[1]) // 500):
    Incident.objects.bulk_create(
        Incident(title="Fault", fleet=fleet, occurred_at=now) for _ in range(500)
    )
"""


def rows(incidents):
    generator, causes = random.Random(0), sorted(HARDWARE_CAUSES)
    yield ["title", "cause", "nodes", "occurred_at", "recovered_at", "root_cause"]
    for number in range(incidents):
        start = datetime(2023, 1, 1) + timedelta(minutes=2 * number)
        end = start + timedelta(minutes=generator.randrange(5, 3000))
        node, cause = f"gpu{generator.randrange(12_500):05}", generator.choice(causes)
        yield [f"{cause} on {node}", cause, node, start, end, "Reseated the part"]


def write_table(path, incidents):
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(rows(incidents))
        return
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in rows(incidents):
        sheet.append(row)
    book.save(path)


def measure(title, arguments, env):
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], env=env, stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, status, used = os.wait4(child.pid, 0)
    assert status == 0, title
    print(
        f"{title}: {used.ru_utime + used.ru_stime:.1f} s of CPU, {used.ru_maxrss / 1024:.0f} MiB, "
        f"{time.perf_counter() - started:.1f} s in all (load {os.getloadavg()[0]:.1f})",
        flush=True,
    )
    return output


def command(new_server, table, incidents):
    arguments = ["-m", "trainkeep", "import", table.suffix[1:], str(table), "--json"]
    output = measure(f"import of {incidents:,} rows", arguments, new_server().env)
    assert json.loads(output)["incidents"]["created"] == incidents
    measure("bulk_create of bare incidents", ["-c", PEER, str(incidents)], new_server().env)


def train_until(server, title, is_over, steps):
    """Report the longest that each of a trainer's requests took."""
    longest, started = {}, time.perf_counter()
    while not is_over():
        step = next(steps)
        checkpoint = {"run": "llm", "step": step, "uri": f"{server.storage_root}/{step}"}
        Path(checkpoint["uri"]).mkdir()
        Path(checkpoint["uri"], "state.json").write_text(f'{{"step": {step}}}')
        for name, method, path, body in (
            ("registration", "POST", "checkpoints/", checkpoint),
            ("resume", "GET", "runs/llm/resume/", None),
            ("/healthz", "GET", "/healthz", None),
        ):
            sent = time.perf_counter()
            server.request(method, path, body).raise_for_status()
            longest[name] = max(longest.get(name, 0), time.perf_counter() - sent)
        time.sleep(0.2)
    waits = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in longest.items())
    seconds, load = time.perf_counter() - started, os.getloadavg()[0]
    print(f"{title}: {seconds:.0f} s; longest {waits} (load {load:.1f})", flush=True)


def used_by_the_import(server):
    """So far, or nothing if no process is importing. Linux only."""
    for child in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if "workers.import_process" in child.cmdline():
                status = Path(f"/proc/{child.pid}/status").read_text()
                if peak := re.search(r"VmHWM:\s*(\d+)", status):
                    return {"seconds": sum(child.cpu_times()[:2]), "mib": int(peak[1]) / 1024}
    return {}


def upload(new_server, table, incidents, corrects=False):
    server, steps = new_server(), count(1)

    def record(key):
        return server.get(f"imports/{key}/").json()

    def follow(title, key, state):
        used = {}

        def is_over():
            used.update(used_by_the_import(server))
            return record(key)["state"] in (state, "failed")

        train_until(server, title, is_over, steps)
        assert record(key)["state"] == state, record(key)
        if used:
            print("  its process: {seconds:.1f} s of CPU, {mib:.0f} MiB".format(**used), flush=True)
        return record(key)["outcome"]["incidents"]

    try:
        server.start()
        idle_until = time.monotonic() + 10
        train_until(server, "with no import", lambda: time.monotonic() > idle_until, steps)
        url, data = f"imports/{table.suffix[1:]}/?fleet=past&wait=false", table.read_bytes()
        key = server.post(url, data=data).json()["id"]
        assert follow(f"upload of {incidents:,} rows", key, "done")["created"] == incidents
        if not corrects:
            return
        key = server.post(f"{url}&zone=Asia/Tokyo", data=data).json()["id"]
        assert follow("the same in another zone", key, "done")["updated"] == incidents
        server.post(f"imports/{key}/undo/").raise_for_status()
        follow("undo", key, "undone")
    finally:
        server.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["command", "upload"])
    parser.add_argument("--incidents", type=int, default=100_000)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--xlsx", action="store_true")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = args.postgres and stack.enter_context(services.Postgres())
        table = directory / ("incidents.xlsx" if args.xlsx else "incidents.csv")
        write_table(table, args.incidents)

        def new_server():
            env = {"DATABASE_URL": postgres.create_database()} if postgres else {}
            return Server(tempfile.mkdtemp(dir=directory), env=env)

        for part in args.parts:
            parts = {
                "command": command,
                "upload": upload,
                "correct": partial(upload, corrects=True),
            }
            parts[part](new_server, table, args.incidents)


if __name__ == "__main__":
    main()
