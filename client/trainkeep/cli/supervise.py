"""Run a trainer on a Slurm job's nodes, and bring it back after a fault with nobody awake.

Use it once, in a batch script. It starts the command on each node but the spares, and acts on the
cause of each failure. Outside Slurm it restarts the command on this machine. The exit status is 0
if the job completed, and 75 if it was requeued.
"""

import argparse
import os
import signal

from trainkeep.api.run_name import find_run_name
from trainkeep.cli import run as run_command
from trainkeep.distributed import launch
from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import expand
from trainkeep.launcher.command_line import open_context
from trainkeep.slurm import own_job
from trainkeep.supervisor.launchers import Launcher, LocalLauncher, SlurmLauncher
from trainkeep.supervisor.loop import Supervisor
from trainkeep.times import parse_duration

ERROR_STATUS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--spares", type=int, default=0, metavar="N", help="nodes to hold back (default 0)")
    add(
        "--min-nodes",
        type=int,
        metavar="N",
        help="with no spare left, go on with as few as N nodes (default: requeue)",
    )
    add("--observe", action="store_true", help="record each decision, and take none")
    for option, default, words in (
        ("--hang-timeout", None, "stop a job that makes no step for this long"),
        ("--hold", "30m", "keep the nodes this long for a person, before stopping (default 30m)"),
        ("--save-before", "5m", "ask for a last save this long before the time limit (default 5m)"),
    ):
        add(option, type=parse_duration, default=default, metavar="TIME", help=words)
    add("--max-restarts", type=int, default=10, metavar="N", help="in any hour (default 10)")
    add(
        "--save-signal",
        type=_signal_number,
        metavar="SIGNAL",
        help="what makes the command save, such as USR1; the library needs none",
    )
    add("--no-selfcheck", dest="selfcheck", action="store_false", help="do not test the spares")
    add(
        "--rehearse-on",
        type=expand,
        metavar="NODES",
        help="outside Slurm: run the command once for each of these names, all on this machine",
    )
    run_command.configure(parser)


def run(args: argparse.Namespace) -> int:
    if status := run_command.check_command(args):
        return status
    if min(args.spares, args.max_restarts) < 0 or args.hang_timeout == 0:
        raise TrainkeepError("--spares and --max-restarts cannot be negative, nor a timeout 0.")
    name = find_run_name(args.run, how_to_give="pass --run")
    return Supervisor(open_context(name.name, args), name, args, _launcher(args)).run()


def _launcher(args: argparse.Namespace) -> Launcher:
    if (job := own_job.job_id()) is None:
        return LocalLauncher(args.rehearse_on or [launch.node_name()])
    if args.rehearse_on:
        raise TrainkeepError("--rehearse-on is for use outside a Slurm job.")
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
        raise TrainkeepError("Run this once in the batch script, and not under srun.")
    if "TRAINKEEP_NODE" in os.environ:
        raise TrainkeepError("Unset TRAINKEEP_NODE: it would give all of the job's nodes one name.")
    return SlurmLauncher(job)


def _signal_number(name: str) -> int:
    try:
        return signal.Signals[f"SIG{name.upper().removeprefix('SIG')}"].value
    except KeyError:
        raise argparse.ArgumentTypeError(f"{name!r} is not the name of a signal") from None
