"""Register the checkpoints that a trainer writes, with no change to the trainer."""

import argparse
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from trainkeep.errors import TrainkeepError
from trainkeep.times import parse_duration

if TYPE_CHECKING:
    from trainkeep.api.client import Client
    from trainkeep.discovery.hard_links import HardLinks
    from trainkeep.discovery.registrar import Registrar


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="where the trainer saves: a path or s3://")
    parser.add_argument(
        "--run", metavar="NAME", default=os.environ.get("TRAINKEEP_RUN"), help="or TRAINKEEP_RUN"
    )
    parser.add_argument("--watch", action="store_true", help="keep looking, until SIGTERM")
    parser.add_argument(
        "--keep",
        type=int,
        metavar="N",
        help="keep up to N pinned or last safe checkpoints by hard link when the trainer rotates "
        "them away (default: 8 under --watch, else 0)",
    )
    parser.add_argument(
        "--interval",
        type=parse_duration,
        default=5.0,
        metavar="TIME",
        help="time between scans under --watch (default: 5s)",
    )
    parser.add_argument(
        "--settle",
        type=parse_duration,
        default=5.0,
        metavar="TIME",
        help="how long a save that looks complete must stay unchanged (default: 5s)",
    )


def run(args: argparse.Namespace) -> int:
    from trainkeep.api.client import Client
    from trainkeep.discovery.registrar import Registrar

    if not args.run:
        raise TrainkeepError("name the run with --run or TRAINKEEP_RUN")
    client = Client()
    registrar = Registrar(
        client,
        args.directory,
        args.run,
        attempt=os.environ.get("TRAINKEEP_ATTEMPT"),
        is_beside_trainer=args.watch or "TRAINKEEP_ATTEMPT" in os.environ,
        settle_seconds=args.settle,
        links=_hard_links(client, args),
        say=_say,
    )
    if args.watch:
        _watch(registrar, max(args.interval, 0.05))
    if wait := registrar.sweep():
        time.sleep(wait)
        registrar.sweep()
    if not args.watch:
        _say(registrar.summary())
    if saves := registrar.unregistered_saves():
        raise TrainkeepError(
            f"{args.directory} is not empty: {saves[0]!r} looks like a checkpoint, and cannot be "
            "registered by a scan. Register it with `POST checkpoints/`, or move it away."
        )
    return 1 if registrar.refusals else 0


def _hard_links(client: "Client", args: argparse.Namespace) -> "HardLinks | None":
    """Says at the start of a watch whether the trainer's rotation can be made safe."""
    from trainkeep.discovery.hard_links import DEFAULT_LIMIT, HardLinks, why_not_linkable
    from trainkeep.storage import normalize_uri

    limit = (DEFAULT_LIMIT if args.watch else 0) if args.keep is None else args.keep
    if limit <= 0:
        return None
    directory = normalize_uri(args.directory)
    if reason := why_not_linkable(directory):
        _say(
            f"Cannot keep pinned or last safe checkpoints from the trainer's rotation: {reason}. "
            "Have the trainer keep enough of them."
        )
        return None
    if args.watch:
        _say(f"Keeping up to {limit} pinned or last safe checkpoints by hard link.")
    return HardLinks(client, directory, args.run, limit=limit, say=_say)


def _watch(registrar: "Registrar", interval: float) -> None:
    """Scan repeatedly. Returns on SIGTERM, so that the job's last checkpoint is still scanned."""
    from trainkeep.api.client import ServerUnavailable
    from trainkeep.storage import NotFound, Unreachable

    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    last_trouble = None
    while not stopped.is_set():
        trouble, wait = None, 0.0
        try:
            wait = registrar.sweep()
        except (ServerUnavailable, NotFound, Unreachable) as error:
            trouble = str(error)
            if trouble != last_trouble:
                print(f"trainkeep scan: {trouble}; still trying", file=sys.stderr, flush=True)
        last_trouble = trouble
        stopped.wait(min(wait, interval) if wait else interval)


def _say(line: str) -> None:
    from trainkeep.verify.report import printable

    print(printable(line), flush=True)
