"""Archive a run, which ends its drills, scrubs and alerts; needs an on-call token."""

import argparse

from trainkeep.api.client import Client, route


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--undo", action="store_true", help="take it out of the archive")


def run(args: argparse.Namespace) -> int:
    Client().request("DELETE" if args.undo else "PUT", route("runs", args.run, "archive"))
    print(f"{args.run} is {'no longer archived' if args.undo else 'archived'}.")
    return 0
