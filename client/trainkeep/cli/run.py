"""Run any trainer as an attempt of a run, with the resume point in its environment.

The command finds TRAINKEEP_RESUME_FROM and TRAINKEEP_RESUME_STEP, which are empty for a new run.
If it crashes, an incident is filed with the end of its output. The exit status is the command's,
or 1 if a guard stopped it; if it is not started, that of `trainkeep resume` (1 or 2), or 126 or
127 as in a shell.
"""

import argparse
import os
import shutil
import sys

from trainkeep.api.errors import NoSafeCheckpoint, StartRefused
from trainkeep.api.run_name import find_run_name
from trainkeep.discovery.hard_links import DEFAULT_LIMIT
from trainkeep.drill import current_drill
from trainkeep.errors import TrainkeepError
from trainkeep.launcher import log_guards
from trainkeep.launcher.command_line import add_resume_options, open_context
from trainkeep.launcher.orders import Orders
from trainkeep.launcher.wrapped_attempt import WrappedAttempt
from trainkeep.launcher.wrapper_start import plan_start

ERROR_STATUS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--run", metavar="NAME", help="default: TRAINKEEP_RUN, or the job's name")
    parser.add_argument("--fleet", metavar="NAME", help="default: TRAINKEEP_FLEET")
    parser.add_argument("--no-resume", action="store_true", help="start from step 0 on purpose")
    parser.add_argument(
        "--watch",
        action="store_true",
        help="register what appears in --checkpoint-dir, for a trainer that does not",
    )
    parser.add_argument(
        "--keep",
        type=int,
        default=DEFAULT_LIMIT,
        metavar="N",
        help="under --watch, keep up to N pinned or last safe checkpoints by hard link when the "
        f"trainer rotates them away (default {DEFAULT_LIMIT})",
    )
    parser.add_argument(
        "--log-guards",
        type=_guard_mode,
        default=os.environ.get(log_guards.VARIABLE) or "on",
        metavar="|".join(log_guards.MODES),
        help="guard the losses that the command prints; armed, every finding stops it "
        f"(default: {log_guards.VARIABLE}, or on)",
    )
    add_resume_options(parser, default_wait=60)
    # How `trainkeep supervise` starts a wrapper, which then takes its orders on standard input.
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _guard_mode(text: str) -> str:
    if text not in log_guards.MODES:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(log_guards.MODES)}")
    return text


def check_command(args: argparse.Namespace) -> int:
    """Fills in `args.command` and `args.fleet`. Returns a shell's status if it cannot be run."""
    args.fleet = args.fleet or os.environ.get("TRAINKEEP_FLEET") or None
    args.command = command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise TrainkeepError("Name a command after the options: -- COMMAND")
    if args.watch and not args.checkpoint_dir:
        raise TrainkeepError("--watch needs --checkpoint-dir.")
    if not shutil.which(command[0]):
        found = os.sep in command[0] and os.access(command[0], os.F_OK)
        print(
            f"trainkeep run: {command[0]}: {'not executable' if found else 'not found'}",
            file=sys.stderr,
        )
        return 126 if found else 127
    return 0


def run(args: argparse.Namespace) -> int:
    if status := check_command(args):
        return status
    command = args.command
    if drill := current_drill():
        os.execvpe(command[0], command, {**os.environ, "TRAINKEEP_RESUME_FROM": drill.checkpoint})
    if args.supervised:
        context = open_context(args.run, args)
        orders = Orders(context)
        return WrappedAttempt(context, orders.plan, orders).run(args, command)

    name = find_run_name(args.run, how_to_give="pass --run")
    context = open_context(name.name, args)
    try:
        plan = plan_start(context, name, args)
    except NoSafeCheckpoint as error:
        print(f"trainkeep run: {error} Pass --no-resume to start from step 0.", file=sys.stderr)
        return 1
    except StartRefused as error:
        print(f"trainkeep run: {error}", file=sys.stderr)
        return 1
    return WrappedAttempt(context, plan).run(args, command)
