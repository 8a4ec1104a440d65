"""Show the bytes that runs hold in each tier, and what retention would free."""

import argparse
import json

from trainkeep.api.client import Client, route
from trainkeep.cli.reading import size_text
from trainkeep.cli.tables import print_table

_TIERS = ("memory", "local", "remote")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", nargs="?", help="by default, every run")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    client = Client()
    if args.run:
        rows = [client.get(route("runs", args.run, "storage"))]
    else:
        rows = list(client.results("storage/"))
    if args.json:
        print(json.dumps({"results": rows}))
        return 0
    table = [
        [
            row["run"],
            *(size_text(row["bytes_by_tier"][tier]) for tier in _TIERS),
            size_text(row["bytes"]),
            size_text(row["freeable_bytes"]),
        ]
        for row in rows
    ]
    print_table(["Run", *map(str.title, _TIERS), "In all", "Retention would free"], table)
    return 0
