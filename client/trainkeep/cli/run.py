"""Run any trainer as an attempt of a run, with the resume point in its environment.

The command finds TRAINKEEP_RESUME_FROM and TRAINKEEP_RESUME_STEP, which are empty for a new run.
If it crashes, an incident is filed with the end of its output. The exit status is the command's;
if it is not started, that of `trainkeep resume` (1 or 2), or 126 or 127 as in a shell.
"""

import argparse
import os
import shutil
import sys
import time
from contextlib import nullcontext
from typing import Any

from trainkeep.api import clock
from trainkeep.api.errors import NoSafeCheckpoint, StartRefused
from trainkeep.api.run_context import RunContext
from trainkeep.api.run_name import find_run_name
from trainkeep.discovery.hard_links import DEFAULT_LIMIT
from trainkeep.distributed import launch
from trainkeep.drill import current_drill
from trainkeep.errors import TrainkeepError
from trainkeep.launcher import watcher
from trainkeep.launcher.command_line import add_resume_options, open_context
from trainkeep.launcher.wrapper import run_command
from trainkeep.launcher.wrapper_end import report_end
from trainkeep.launcher.wrapper_start import plan_start
from trainkeep.training import handover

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
    add_resume_options(parser, default_wait=60)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise TrainkeepError("Name a command: trainkeep run --run NAME -- COMMAND")
    if not shutil.which(command[0]):
        found = os.sep in command[0] and os.access(command[0], os.F_OK)
        print(
            f"trainkeep run: {command[0]}: {'not executable' if found else 'not found'}",
            file=sys.stderr,
        )
        return 126 if found else 127
    if drill := current_drill():
        os.execvpe(command[0], command, {**os.environ, "TRAINKEEP_RESUME_FROM": drill.checkpoint})
    name = find_run_name(args.run, how_to_give="pass --run")
    if args.watch and not args.checkpoint_dir:
        raise TrainkeepError("--watch needs --checkpoint-dir.")

    context = open_context(name.name, args)
    try:
        plan = plan_start(context, name, args)
    except NoSafeCheckpoint as error:
        print(f"trainkeep run: {error} Pass --no-resume to start from step 0.", file=sys.stderr)
        return 1
    except StartRefused as error:
        print(f"trainkeep run: {error}", file=sys.stderr)
        return 1
    return _supervise(context, args, command, plan)


def _supervise(
    context: RunContext, args: argparse.Namespace, command: list[str], plan: dict[str, Any]
) -> int:
    is_leader = launch.place_in_launch()[0] == 0
    context.reporter.attempt = attempt = plan["environment"]["TRAINKEEP_ATTEMPT"]
    context.reporter.start()
    notes = handover.Handover.of(context.home, attempt)
    environment = {**os.environ, **plan["environment"], handover.VARIABLE: str(notes.path)}
    if context.client and context.client.offset.seconds is not None:
        environment[clock.OFFSET_VARIABLE] = str(context.client.offset.seconds)
    if args.checkpoint_dir:
        environment["TRAINKEEP_SPOOL_DIR"] = str(context.home.parent)
    watches = args.watch and is_leader
    if watches:
        context.reporter.flush(10.0)  # The watcher names the attempt, so the server must know it.
    time.sleep(plan["delays"].get(launch.node_name(), 0))
    watching = watcher.watching(args.checkpoint_dir, context.run, args.keep, environment)
    with watching if watches else nullcontext():
        ending = run_command(command, environment)
        report_end(context, ending, command, notes.read(), is_leader=is_leader)
    context.reporter.close()
    if is_leader:
        notes.path.unlink(missing_ok=True)
    return ending.status
