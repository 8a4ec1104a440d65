"""Time every page with 100,000 incidents, 1,000,000 checkpoints and 12,500 nodes.

    python -m benchmarks.pages [--keep DIRECTORY]

Each page goes through the whole Django stack in this process, on SQLite. Exits 1 if the median of
any is over 200 ms.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from trainkeep_site.bootstrap import start_django

INCIDENTS, CHECKPOINTS, LIMIT_MS, REPEATS = 100_000, 1_000_000, 200, 5


def fill():
    """Return {name: address}: every page, and again for the largest subjects and filters."""
    from benchmarks import large_history
    from kb.models.run import Run
    from tests.frontend.site_map import fill_site

    pages = fill_site()
    large_history.fill(INCIDENTS, CHECKPOINTS)
    fleet, run = large_history.FLEET, Run.objects.get(name=large_history.LONGEST_RUN)
    incident = run.incidents.latest("occurred_at")
    large = [
        *(f"/fleets/{fleet}/{tab}" for tab in ("", "time-lost/", "spares/")),
        *(f"/{section}/?fleet={fleet}" for section in ("nodes", "planner", "incidents", "runs")),
        *(f"/runs/{run.name}/{tab}" for tab in ("", "retention/", "?until=200+days+ago")),
        *(f"/incidents/{incident.pk}/{tab}" for tab in ("", "merge/")),
        *(f"/incidents/?{query}" for query in ("q=gpu", "q=gpu00042", "q=zebra", "page=100")),
        *(f"/incidents/?{query}" for query in ("cause=network", "status=open", "kind=planned")),
        *(f"/incidents/?{query}" for query in (f"run={run.name}", "node=gpu00042", "source=drill")),
        *(f"/checkpoints/?{query}" for query in (f"run={run.name}", "status=corrupt", "page=100")),
        *(f"/checkpoints/?only={only}" for only in ("safe", "tainted", "pinned", "drill_failed")),
        f"/checkpoints/?run={run.name}&step=500",
        f"/checkpoints/{run.checkpoints.latest('saved_at').pk}/",
        f"/audit/{fleet}/",
        "/nodes/gpu00042/",
        "/nodes/?q=42",
    ]
    return pages | {url: url for url in large}


def measure(pages):
    from django.db import connection
    from django.test import Client
    from django.test.utils import CaptureQueriesContext

    from trainkeep_site.accounts.models import User

    client = Client(HTTP_HOST="127.0.0.1")
    client.force_login(User.objects.get_or_create(username="benchmark", role="admin")[0])
    client.get("/")
    gc.freeze()  # As the web server does once it is loaded.
    for name, url in pages.items():
        with CaptureQueriesContext(connection) as queries:
            assert client.get(url).status_code == 200, url
        count, times = len(queries), []
        for _ in range(REPEATS):
            began = time.perf_counter()
            client.get(url)
            times.append((time.perf_counter() - began) * 1000)
        yield statistics.median(times), count, name


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--keep", type=Path, help="fill this directory once, and reuse it")
    kept = parser.parse_args().keep
    os.environ.pop("DATABASE_URL", None)
    with tempfile.TemporaryDirectory() as scratch:
        directory = kept or Path(scratch)
        start_django(argparse.Namespace(data_dir=str(directory)))
        addresses = directory / "pages.json"
        if not addresses.exists():
            began = time.monotonic()
            addresses.write_text(json.dumps(fill()))
            print(f"Filled in {time.monotonic() - began:.0f} s.", flush=True)
        results = sorted(measure(json.loads(addresses.read_text())))
    for milliseconds, queries, name in results:
        print(f"{milliseconds:6.0f} ms {queries:3} queries  {name}")
    slow = sum(milliseconds > LIMIT_MS for milliseconds, _, _ in results)
    median = statistics.median(milliseconds for milliseconds, _, _ in results)
    print(f"{len(results)} pages, median {median:.0f} ms, {slow} over {LIMIT_MS} ms.")
    return 1 if slow else 0


if __name__ == "__main__":
    sys.exit(main())
