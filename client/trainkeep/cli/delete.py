"""Show what deleting a run would remove or, with --yes and an admin's token, delete it."""

import argparse

from trainkeep.api.client import Client, route
from trainkeep.cli.reading import size_text
from trainkeep.errors import TrainkeepError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("--files", action="store_true", help="remove its checkpoints' files too")
    parser.add_argument("--yes", action="store_true", help="delete it; this cannot be undone")


def run(args: argparse.Namespace) -> int:
    client = Client()
    plan = client.get(route("runs", args.run, "deletion"))
    print(f"Attempts: {plan['attempts']:,}. Drills: {plan['drills']:,}.")
    print(f"Checkpoints: {plan['checkpoints']:,}, of which {plan['pinned']:,} pinned.")
    print(f"Aliases: {', '.join(plan['aliases']) or 'none'}.")
    print(f"Incidents, which stay without their run: {plan['incidents']:,}.")
    if args.files:
        print(
            f"Files: {size_text(plan['bytes'])}. Copies removed: {plan['removable_copies']:,}. "
            f"Left, being on nodes, never read or changed: {plan['other_copies']:,}."
        )
    else:
        print(f"Files, which stay: {size_text(plan['bytes'])}.")
    if plan["refusals"]:
        raise TrainkeepError(" ".join(plan["refusals"]))
    if not args.yes:
        print("Nothing was deleted. Add --yes to delete it.")
    elif client.delete(route("runs", args.run) + ("?files=true" if args.files else "")):
        print(
            f"Workers are removing its files. {args.run} stays in the archive until they are gone."
        )
    else:
        print(f"Deleted {args.run}.")
    return 0
