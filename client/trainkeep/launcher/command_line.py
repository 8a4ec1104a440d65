"""What `trainkeep run` and `trainkeep resume` share."""

import argparse
import logging

from trainkeep.api.client import Client
from trainkeep.api.run_context import RunContext, checked_run_name, home_of, is_switched_on
from trainkeep.checkpointing import pending_saves
from trainkeep.checkpointing.resume import Resolver
from trainkeep.storage import normalize_uri
from trainkeep.times import parse_duration
from trainkeep.training.options import default_resume_wait


def add_resume_options(parser: argparse.ArgumentParser, default_wait: float) -> None:
    parser.add_argument(
        "--checkpoint-dir",
        metavar="DIR",
        help="the run's checkpoints; its spool and the last answer are kept there",
    )
    parser.add_argument(
        "--wait",
        type=parse_duration,
        metavar="TIME",
        help=f"for the server, and for a pending verification (default {default_wait:g}s)",
    )
    parser.add_argument(
        "--verify-locally",
        action="store_true",
        help="after the wait, verify a pending checkpoint here instead of skipping it",
    )
    parser.add_argument(
        "--offline",
        action="store_true",
        help="if the server does not answer, choose from its last answer and the saves since",
    )
    parser.set_defaults(default_wait=default_wait)


def open_context(run: str, args: argparse.Namespace) -> RunContext:
    logging.basicConfig(format="%(name)s: %(message)s")
    directory = normalize_uri(args.checkpoint_dir) if args.checkpoint_dir else None
    return RunContext(checked_run_name(run), Client(), home_of(run, directory, None))


def make_resolver(context: RunContext, nodes: list[str], args: argparse.Namespace) -> Resolver:
    pending_saves.recover(context)
    return Resolver(
        context,
        nodes,
        wait=default_resume_wait(args.default_wait) if args.wait is None else args.wait,
        offline=args.offline or is_switched_on("TRAINKEEP_OFFLINE_RESUME"),
        verify_locally=args.verify_locally,
    )
