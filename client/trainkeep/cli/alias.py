"""List a run's aliases, or show, set or remove one; changing one needs an on-call token."""

import argparse
import json
from typing import Any

from trainkeep.api.aliases import alias_route
from trainkeep.api.client import Client, route
from trainkeep.cli.resolve import checkpoint_id
from trainkeep.cli.tables import print_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="RUN[@ALIAS]")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--set", metavar="CHECKPOINT", help="an id, or what RUN@ALIAS gives now")
    action.add_argument("--min", metavar="METRIC", help="follow the lowest value of this metric")
    action.add_argument("--max", metavar="METRIC", help="follow the highest")
    action.add_argument("--remove", action="store_true")
    action.add_argument("--history", action="store_true", help="every change, newest first")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> int:
    client = Client()
    if args.remove:
        client.delete(alias_route(args.name))
        return 0
    if args.history:
        rows = list(client.results(alias_route(args.name, "history")))
        table = [[row["at"][:19], row["actor"], row["text"]] for row in rows]
        header = ["At (UTC)", "By", "Change"]
    else:
        rows = _aliases(client, args)
        table, header = [_cells(row) for row in rows], ["Alias", "Rule", "Step", "State", "Note"]
    if args.json:
        print(json.dumps({"results": rows}))
    else:
        print_table(header, table)
    return 0


def _aliases(client: Client, args: argparse.Namespace) -> list[Any]:
    if args.set is not None:
        return [client.put(alias_route(args.name), {"checkpoint": checkpoint_id(client, args.set)})]
    for mode in ("min", "max"):
        if (metric := getattr(args, mode)) is not None:
            return [client.put(alias_route(args.name), {"metric": metric, "mode": mode})]
    if "@" in args.name:
        return [client.get(alias_route(args.name))]
    return list(client.results(route("runs", args.name, "aliases")))


def _cells(alias: dict[str, Any]) -> list[object]:
    rule = f"{alias['mode']} {alias['metric']}" if alias["metric"] else alias["kind"]
    step = alias["checkpoint"]["step"] if alias["checkpoint"] else "-"
    return [alias["name"], rule, step, alias["outcome"], alias["reason"]]
