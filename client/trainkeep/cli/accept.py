"""Accept a checkpoint's findings as harmless for its whole run; needs an on-call token.

Without --key it accepts every finding that makes damage only likely. The checkpoints that they
marked corrupt are verified again.
"""

import argparse

from trainkeep.api.client import Client, route


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="its id")
    parser.add_argument("--key", help="accept only the finding with this key")
    parser.add_argument("--reason", default="Accepted on the command line.", help="for the record")


def run(args: argparse.Namespace) -> int:
    body = {"reason": args.reason} | ({"key": args.key} if args.key else {})
    answer = Client().post(route("checkpoints", args.checkpoint, "accept"), body)
    for key in answer["accepted"]:
        print(f"Accepted {key}")
    print("The run's checkpoints that have these findings will be verified again.")
    return 0
