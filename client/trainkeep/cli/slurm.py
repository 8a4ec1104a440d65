"""Correct the record from Slurm's accounting: how jobs ended, and when nodes were out.

Run it where `sacct` works, with a token of the oncall role. The first sync reads the last day, and
each later one goes on from there. The exit status is 2 if Slurm or the server did not answer.
"""

import argparse
import os
import re
import signal
import sys
import time

from trainkeep.api.client import Client, RequestRefused, ServerUnavailable
from trainkeep.api.slurm_sync import Round
from trainkeep.errors import TrainkeepError
from trainkeep.slurm.commands import SlurmUnavailable
from trainkeep.slurm.node_events import PLANNED_REASONS
from trainkeep.times import parse_duration, parse_time

ERROR_STATUS = 2
_REQUEST_SECONDS = 300.0
_COUNTS = {
    "changed": "attempts corrected",
    "recorded": "other jobs recorded",
    "opened": "outages found",
    "ended": "outages ended",
    "skipped": "rows skipped",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["sync"])
    add("--watch", action="store_true", help="keep syncing, through outages of either side")
    add("--interval", default="1m", metavar="TIME", help="between syncs (default: 1m)")
    add("--since", metavar="TIME", help="go back this far: a date in UTC, or a length such as 30d")
    add("--all-jobs", action="store_true", help="also record the jobs that no trainer reported")
    add(
        "--planned",
        default=os.environ.get("TRAINKEEP_PLANNED_REASONS") or PLANNED_REASONS,
        metavar="PATTERN",
        help="a regular expression for the reasons of planned drains, in any letter case "
        "(default: TRAINKEEP_PLANNED_REASONS, else %(default)s)",
    )
    add(
        "--fleet",
        default=os.environ.get("TRAINKEEP_FLEET") or None,
        metavar="NAME",
        help="for nodes and jobs that are not on record yet (default: TRAINKEEP_FLEET)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        planned = re.compile(args.planned or "(?!)", re.IGNORECASE)
    except re.error as error:
        raise TrainkeepError(f"--planned is not a regular expression: {error}.") from error
    interval, since = max(parse_duration(args.interval), 0.1), _since(args.since)
    client, said = Client(timeout=_REQUEST_SECONDS), set()

    def complain(message: str) -> None:
        if message not in said:
            said.add(message)
            print(f"trainkeep slurm sync: {message}", file=sys.stderr, flush=True)

    def sync() -> None:
        this = Round(client, complain, planned, since, args.all_jobs, args.fleet)
        this.run()
        if not args.watch or any(this.counts[name] for name in _COUNTS.keys() - {"skipped"}):
            tally = (f"{words}: {this.counts[name]:,}" for name, words in _COUNTS.items())
            print(", ".join(tally).capitalize(), flush=True)

    if not args.watch:
        sync()
        return 0
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    trouble = None
    while True:
        try:
            sync()
            if trouble:
                print("trainkeep slurm sync: working again.", file=sys.stderr, flush=True)
            since = trouble = None
        except (SlurmUnavailable, ServerUnavailable, RequestRefused) as error:
            if isinstance(error, RequestRefused) and error.status in (401, 403) and error.code:
                raise
            if trouble != (trouble := str(error)):
                print(f"trainkeep slurm sync: {trouble} Still trying.", file=sys.stderr, flush=True)
        time.sleep(interval)


def _since(text: str | None) -> float | None:
    if text is None:
        return None
    if re.fullmatch(r"\d+(\.\d+)? ?[a-z]+", text):
        return max(time.time() - parse_duration(text), 86_400.0 * 366)
    return parse_time(text).timestamp()
