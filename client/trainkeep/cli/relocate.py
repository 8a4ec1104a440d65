"""Record that a run's files were moved, once a worker has checked their digests at the new place.

It moves no file, and needs an on-call token. Exit status: 0, or 1 with nothing changed.
"""

import argparse
import sys
import time
import uuid
from typing import Any

from trainkeep.api.client import Client, ServerUnavailable, route
from trainkeep.errors import TrainkeepError
from trainkeep.storage import normalize_uri

_LONGEST_PAUSE = 10.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("old", metavar="OLD_PREFIX", help="a directory, or an s3:// URI")
    parser.add_argument("new", metavar="NEW_PREFIX", help="within a storage root")


def run(args: argparse.Namespace) -> int:
    client, key = Client(), str(uuid.uuid4())
    body = {"id": key, "old_prefix": normalize_uri(args.old), "new_prefix": normalize_uri(args.new)}
    answer = client.post(route("runs", args.run, "relocations"), body)
    pause, told = 0.1, ""
    while answer["status"] == "checking":
        time.sleep(pause := min(pause * 1.3, _LONGEST_PAUSE))
        try:
            answer = client.get(route("runs", args.run, "relocations", key))
            news = _news(answer)
        except ServerUnavailable as error:
            # The check goes on without us, so giving up could not promise that nothing changed.
            news = f"{error} Still waiting."
        if pause > 1 and news != told and answer["status"] == "checking":
            print(told := news, file=sys.stderr)
    if answer["status"] != "done":
        raise TrainkeepError(answer["summary"])
    print(answer["summary"])
    return 0


def _news(answer: dict[str, Any]) -> str:
    if answer["progress"] is None:
        return "Waiting for a worker to check the digests."
    return f"Checking the digests: {answer['progress']:.0%}."
