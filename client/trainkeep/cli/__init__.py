"""The `trainkeep` command.

A command is a module with a docstring, `configure(parser)` and `run(args) -> int`. Only the
one that was asked for is imported, which keeps start-up quick. The server adds its own through
the `trainkeep.commands` entry points.
"""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from trainkeep._version import __version__
from trainkeep.errors import TrainkeepError

_LIBRARY_COMMANDS = (
    "accept",
    "alias",
    "archive",
    "checkpoints",
    "delete",
    "descendants",
    "diagnose",
    "diff",
    "inspect",
    "metrics",
    "nodes",
    "plan",
    "pull",
    "relocate",
    "resolve",
    "resume",
    "run",
    "scan",
    "selfcheck",
    "slurm",
    "storage",
    "supervise",
    "verify",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    # At Python's default of 700, a fifth of start-up goes to searching new modules for garbage.
    gc.set_threshold(10_000)
    arguments = list(sys.argv[1:] if argv is None else argv)
    commands = {name: f"{__name__}.{name}" for name in _LIBRARY_COMMANDS}
    name = arguments[0] if arguments else ""
    if name not in commands:
        commands.update(_server_commands())
    if name not in commands:
        return _overview(commands, arguments)

    module = importlib.import_module(commands[name])
    parser = argparse.ArgumentParser(prog=f"trainkeep {name}", description=module.__doc__)
    module.configure(parser)
    try:
        return int(module.run(parser.parse_args(arguments[1:])))
    except TrainkeepError as error:
        print(f"trainkeep {name}: {error}", file=sys.stderr)
        return int(getattr(module, "ERROR_STATUS", 1))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left (`| head`); without this Python complains again while it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _server_commands() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group="trainkeep.commands")}


def _overview(commands: dict[str, str], arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="trainkeep", description="What broke, where do we resume, what should we change?"
    )
    parser.add_argument("--version", action="version", version=f"trainkeep {__version__}")
    choices = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in sorted(commands.items()):
        summary = (importlib.import_module(module).__doc__ or "").partition("\n")[0]
        choices.add_parser(name, help=summary.replace("%", "%%"))
    parser.parse_args(arguments)
    parser.print_help()
    return 2
