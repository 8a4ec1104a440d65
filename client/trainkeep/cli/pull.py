"""Fetch the checkpoint that RUN@ALIAS names into a directory, and check its digests.

The exit status is that of `trainkeep resolve`. A file that does not match its digest gives 1, and
leaves nothing in the directory.
"""

import argparse
from pathlib import Path

from trainkeep.api.pulling import pull
from trainkeep.cli import resolve

ERROR_STATUS = resolve.ERROR_STATUS


def configure(parser: argparse.ArgumentParser) -> None:
    resolve.configure(parser)
    parser.add_argument("directory", metavar="DIRECTORY", help="new or empty")


def run(args: argparse.Namespace) -> int:
    target = str(Path(args.directory).absolute())
    return resolve.report(
        "pull", lambda: pull(args.reference, target), as_json=args.json, directory=target
    )
