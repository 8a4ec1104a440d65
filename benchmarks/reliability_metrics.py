"""Time a full recomputation of a fleet's figures, at 12,500 nodes and at a tenth of that.

    python benchmarks/reliability_metrics.py

Each fleet has a year of history in a temporary SQLite database. A fifth of its incidents end an
attempt of a run, and each attempt has five checkpoints. The time covers reading the records,
MTBF, the spare backtests, every run's ETTR and interval, the audit, and storing the snapshots.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from datetime import timedelta

from trainkeep_site import bootstrap

TARGET_SECONDS = 10
# Linear growth would be 10.
TARGET_GROWTH = 13
YEAR = timedelta(days=365)
ATTEMPTS_A_RUN = 40


def build(name, node_count, incident_count):
    from django.utils import timezone

    from kb.fleet.inventory import ensure_fleet, ensure_nodes
    from kb.models.incident import Incident, IncidentNode
    from kb.models.run import Run
    from registry.models.attempt import Attempt
    from registry.models.checkpoint import Checkpoint
    from trainkeep.causes import HARDWARE_CAUSES

    chance, now, minute = random.Random(7), timezone.now(), timedelta(minutes=1)
    fleet = ensure_fleet(name)
    fleet.sizes.create(since=now - YEAR, nodes=node_count * 4 // 5)
    fleet.sizes.create(since=now - YEAR / 2, nodes=node_count)
    nodes = ensure_nodes([f"{name}-{number}" for number in range(node_count)], fleet)
    incidents, links, attempts, checkpoints = [], [], [], []

    def fail(at, **fields):
        repaired = at + timedelta(hours=chance.lognormvariate(3, 1))
        fields = {"recovered_at": repaired, **fields}
        cause = chance.choice(sorted(HARDWARE_CAUSES - {"fail_slow"}))
        incident = Incident(
            title="Fault", fleet=fleet, cause=cause, status="resolved", occurred_at=at, **fields
        )
        incidents.append(incident)
        links.append(
            IncidentNode(
                incident=incident, node=chance.choice(nodes), cleared_at=min(now, repaired)
            )
        )

    for number in range(incident_count // 5 // ATTEMPTS_A_RUN):
        run = Run.objects.create(name=f"{name}-run-{number}", fleet=fleet)
        at, saved = now - timedelta(days=chance.uniform(11, 365)), None
        for _ in range(ATTEMPTS_A_RUN):
            attempt = Attempt(run=run, started_at=at, parent=saved, gpus=2048, node_count=256)
            for _ in range(5):
                at += 60 * minute
                saved = Checkpoint(
                    run=run, attempt=attempt, step=len(checkpoints), saved_at=at,
                    blocking_seconds=20, status="verified",
                )  # fmt: skip
                checkpoints.append(saved)
            at += chance.uniform(1, 59) * minute
            attempt.ended_at, attempt.reason = at + minute, "failed"
            attempts.append(attempt)
            stamps = {"detected_at": 1, "localized_at": 4, "restarted_at": 9, "recovered_at": 12}
            fail(at, run=run, **{field: at + late * minute for field, late in stamps.items()})
            at += 9 * minute
    while len(incidents) < incident_count:
        fail(now - chance.random() * YEAR)
    for rows in (attempts, checkpoints, incidents, links):
        type(rows[0]).objects.bulk_create(rows, batch_size=2000)
    return fleet


def timed(work, *arguments):
    """CPU seconds, which with SQLite include the database's."""
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def measure(fleet):
    from registry.models.snapshot import RunSnapshot
    from registry.reliability.periods import month_of
    from registry.reliability.report import build_report
    from registry.reliability.snapshots import refresh

    RunSnapshot.objects.all().delete()
    cold = timed(refresh, fleet)
    again, report = timed(refresh, fleet), timed(build_report, fleet, month_of(fleet.created_at, 1))
    return cold, again, report, timed(list, fleet.incidents.all())


def main():
    os.environ.pop("DATABASE_URL", None)
    with tempfile.TemporaryDirectory() as directory:
        bootstrap.start_django(argparse.Namespace(data_dir=directory))
        from django.db import transaction

        print(
            "  nodes  incidents  from nothing  with old runs kept  a report  the ORM loading them"
        )
        cold = []
        for name, nodes, incidents in (("tenth", 1_250, 10_000), ("full", 12_500, 100_000)):
            with transaction.atomic():
                fleet = build(name, nodes, incidents)
            rounds = [measure(fleet) for _ in range(2)]
            first, again, report, loading = map(min, zip(*rounds, strict=True))
            cold.append(first)
            times = f"{first:12.2f} s{again:18.2f} s{report:8.2f} s{loading:20.2f} s"
            print(f"{nodes:7,}{incidents:11,}{times}")
    growth = cold[1] / cold[0]
    print(f"Ten times the records take {growth:.1f} times as long.")
    met = cold[1] < TARGET_SECONDS and growth < TARGET_GROWTH
    print(f"Target: under {TARGET_SECONDS} s, and about linear: {'met' if met else 'MISSED'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
