"""List a run's checkpoints, newest first or by a metric."""

import argparse
import json
from itertools import islice
from typing import Any

from trainkeep.api.client import Client, route
from trainkeep.cli.tables import print_table

_METRICS_SHOWN = 6


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    order = parser.add_mutually_exclusive_group()
    order.add_argument("--min", metavar="METRIC", help="the lowest value of this metric first")
    order.add_argument("--max", metavar="METRIC", help="the highest first")
    parser.add_argument("--where", metavar="CONDITIONS", help="such as 'loss<2,accuracy>=0.9'")
    parser.add_argument("--limit", type=int, default=20, help="default: 20")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    client, key = Client(), args.min or args.max
    client.get(route("runs", args.run))  # A misspelt name must not read as an empty run.
    ordering = key and f"{'-' if args.max else ''}metrics.{key}"
    found = client.results("checkpoints/", run=args.run, ordering=ordering, metrics=args.where)
    rows = list(islice(found, max(args.limit, 0)))
    if args.json:
        print(json.dumps({"results": rows}))
        return 0
    every_name = {name for row in rows for name in row["metrics"]}
    names = sorted(every_name, key=lambda name: (name != key, name))[:_METRICS_SHOWN]
    print_table(["Step", "State", *names, "Id"], [_cells(row, names) for row in rows])
    return 0


def _cells(row: dict[str, Any], names: list[str]) -> list[object]:
    facts = {
        row["status"]: True,
        "tainted": row["tainted"],
        "drill failed": row["drill"] == "failed",
    }
    values = [f"{row['metrics'][name]:.6g}" if name in row["metrics"] else "-" for name in names]
    return [row["step"], ", ".join(filter(facts.get, facts)), *values, row["id"]]
