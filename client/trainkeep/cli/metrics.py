"""Add metrics to a checkpoint, as an evaluation job does, and print all that it has."""

import argparse
import json
import math

from trainkeep.api.client import Client, route
from trainkeep.cli.resolve import checkpoint_id
from trainkeep.cli.tables import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="its id, or RUN@ALIAS")
    parser.add_argument(
        "values", metavar="NAME=NUMBER", nargs="*", type=_pair, help="NAME=nan removes one"
    )
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    client = Client()
    path = route("checkpoints", checkpoint_id(client, args.checkpoint))
    answer = client.patch(path, {"metrics": dict(args.values)}) if args.values else client.get(path)
    if args.json:
        print(json.dumps(answer["metrics"]))
    else:
        print_table(["Metric", "Value"], list(answer["metrics"].items()))
    return 0


def _pair(text: str) -> tuple[str, float | None]:
    name, _, value = text.partition("=")
    try:
        number = float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER") from None
    return name, number if math.isfinite(number) else None
