"""Search and similar incidents on a large history, beside a LIKE scan of the same rows.

It uses a scratch SQLite database, or the empty database that DATABASE_URL names.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import django

FAULTS = [
    ("gpu", "Xid 79: GPU has fallen off the bus", "Reseated the riser"),
    ("gpu_memory", "Uncorrectable ECC error, 显存错误", "Reset the GPU"),
    ("network", "NCCL error after a link flap", "Replaced the cable"),
    ("storage", "Lustre client evicted with an I/O error", ""),
    ("hang", "Watchdog timeout error in an all-reduce", ""),
]
QUERIES = {
    "in every incident": "error",
    "in two fifths": "gpu error",
    "Chinese, in a fifth": "显存",
    "one node": "gpu00042",
    "in one incident": "transceiver",
    "in none": "zebra",
}


def fill(count: int) -> None:
    from django.db import connection

    from kb.fleet.inventory import ensure_fleet
    from kb.incidents import PastIncident, store_history
    from kb.models.incident import Incident

    rng, start, records = random.Random(0), datetime(2024, 1, 1, tzinfo=UTC), []
    for number in range(count):
        cause, title, action = rng.choice(FAULTS)
        node, occurred = f"gpu{rng.randrange(12_500):05}", start + timedelta(minutes=5 * number)
        incident = Incident(
            title=f"{title} on {node} (error {rng.randrange(10**6)})",
            cause=cause,
            source="import",
            root_cause="" if number else "A dirty transceiver",
            recovery_action=action if rng.random() < 0.1 else "",
            occurred_at=occurred,
            recovered_at=occurred + timedelta(minutes=20),
        )
        records.append(PastIncident(incident, {node: incident.recovered_at}))
    store_history(ensure_fleet(), records, actor="benchmark")
    if connection.vendor == "postgresql":
        connection.cursor().execute("VACUUM ANALYZE")


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def measure() -> None:
    from django.db.models import Q

    from kb.incidents import create_incident, list_incidents
    from kb.search.similar import similar_to

    def like(words: str) -> object:
        rows = list_incidents()
        for word in words.split():
            fields = ("title", "root_cause", "recovery_action")
            rows = rows.filter(
                Q(*((f"{name}__icontains", word) for name in fields), _connector="OR")
            )
        return list(rows[:50])

    print(f"{'first 50 matches of a word':28}  index ms  LIKE ms")
    for name, words in QUERIES.items():
        indexed = milliseconds(lambda words=words: list(list_incidents(q=words)[:50]))
        print(f"{name:28}  {indexed:8.0f}  {milliseconds(lambda words=words: like(words)):7.0f}")
    narrowed = milliseconds(lambda: list(list_incidents(q="gpu error", cause="storage")[:50]))
    print(f"{'common, under a filter':28}  {narrowed:8.0f}")
    new = {"title": "GPU has fallen off the bus, Xid 79 error", "cause": "gpu", "nodes": "gpu00042"}
    incident, _ = create_incident(actor="benchmark", **new)
    print(f"{'similar incidents':28}  {milliseconds(lambda: similar_to(incident)):8.0f}")
    logging = milliseconds(lambda: create_incident(actor="benchmark", **new))
    print(f"{'logging an incident':28}  {logging:8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--incidents", type=int, default=100_000)
    parser.add_argument("--data-dir", help="keep the history here, and reuse it next time")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINKEEP_DATA_DIR"] = args.data_dir or scratch
        os.environ["DJANGO_SETTINGS_MODULE"] = "trainkeep_site.settings"
        django.setup()
        from django.core.management import call_command

        from kb.models.incident import Incident

        call_command("migrate", verbosity=0)
        if Incident.objects.exclude(created_by="benchmark").exists():
            raise SystemExit("This database holds real incidents. Use an empty one.")
        if not Incident.objects.exists():
            fill(args.incidents)
        measure()


if __name__ == "__main__":
    main()
