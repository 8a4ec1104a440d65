"""Run a worker alone: it verifies checkpoints, runs drills and computes metrics."""

import argparse
import warnings

from trainkeep.errors import TrainkeepError
from trainkeep_site import bootstrap
from trainkeep_site.server.supervisor import end_with_supervisor


def configure(parser: argparse.ArgumentParser) -> None:
    bootstrap.add_data_dir_option(parser)
    parser.add_argument(
        "--queues",
        metavar="Q,Q",
        help="any of default, drills, gpu (default: the first two, and gpu where there is one)",
    )
    parser.add_argument("--name", help="unique among workers (default: the host's name)")


def run(args: argparse.Namespace) -> int:
    end_with_supervisor()
    bootstrap.start_django(args)
    # Celery warns against root because of pickled messages, and ours are JSON.
    warnings.filterwarnings("ignore", message="(?s).*superuser privileges")
    from trainkeep_site.core.jobs import QUEUES
    from workers.runtime.worker import run_worker

    queues = [queue.strip() for queue in args.queues.split(",")] if args.queues else None
    if unknown := set(queues or ()) - set(QUEUES):
        raise TrainkeepError(f"there is no queue {min(unknown)!r}: use {', '.join(QUEUES)}")
    return run_worker(name=args.name, queues=queues)
