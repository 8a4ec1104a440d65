"""List the runs and aliases that were built on a checkpoint."""

import argparse
import json

from trainkeep.api.aliases import alias_route, is_reference
from trainkeep.api.client import Client, route
from trainkeep.cli.tables import print_table
from trainkeep.errors import TrainkeepError

_LINKS = {"resumed": "resumed from", "weights": "took the weights of", "copy": "holds a copy, as"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="its id, or RUN@ALIAS")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    client, key = Client(), args.checkpoint
    if is_reference(key):
        # What it names, safe or not: this is asked most when a release has gone bad.
        alias = client.get(alias_route(key))
        if not (key := alias["target"]):
            raise TrainkeepError(f"{args.checkpoint}: {alias['reason']}")
    answer = client.get(route("checkpoints", key, "descendants"))
    if args.json:
        print(json.dumps(answer))
        return 0
    runs = [
        [
            row["run"],
            f"{_LINKS[row['link']]} step {row['parent_step']} of {row['parent_run']}",
            row["checkpoints"],
            row["tainted"],
        ]
        for row in answer["runs"]
    ]
    print_table(["Run", "Origin", "Checkpoints", "Tainted"], runs)
    print()
    aliases = [
        [f"{row['run']}@{row['alias']}", row["step"], "yes" if row["safe"] else "no"]
        for row in answer["aliases"]
    ]
    print_table(["Alias", "Step", "Safe"], aliases)
    return 0
