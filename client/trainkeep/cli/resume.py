"""Print the URI of the checkpoint that a run should resume from.

Exit status: 0 found; 3 the run has no checkpoint yet; 1 it has none that is safe; 2 no answer,
or its checkpoints are only pending or unreachable. Start from step 0 on 3 alone.
"""

import argparse
import json
import sys
from dataclasses import asdict

from trainkeep.api.errors import NoSafeCheckpoint, ResumeUndecided
from trainkeep.checkpointing.loading import choose_for_command
from trainkeep.hostlist import expand
from trainkeep.launcher.command_line import add_resume_options, make_resolver, open_context
from trainkeep.launcher.watcher import holds_saves

ERROR_STATUS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN")
    parser.add_argument(
        "--nodes", type=expand, default=[], metavar="HOSTLIST", help="prefer copies on these nodes"
    )
    parser.add_argument("--json", action="store_true", help="also print its id, step and bases")
    add_resume_options(parser, default_wait=5)


def run(args: argparse.Namespace) -> int:
    context = open_context(args.run, args)
    # A read-only query must not leave files in the working directory.
    context.offline_index.is_read_only = not (args.checkpoint_dir or context.home.exists())
    resolver = make_resolver(context, args.nodes, args)
    try:
        point = choose_for_command(resolver, context.reporter)
    except NoSafeCheckpoint as error:
        print(f"trainkeep resume: {error}", file=sys.stderr)
        return 1
    if point is None and args.checkpoint_dir and holds_saves(args.checkpoint_dir):
        raise ResumeUndecided(
            f"No checkpoint is on record for run {args.run}, yet {args.checkpoint_dir} holds some. "
            "Register them with `trainkeep scan`."
        )
    if point is None:
        print(f"trainkeep resume: Run {args.run} has no checkpoint yet.", file=sys.stderr)
        return 3
    context.offline_index.offered(asdict(point))
    facts = {
        "uri": point.uri,
        "id": point.id,
        "step": point.step,
        "bases": [base.uri for base in point.bases],
        "exclude_nodes": resolver.exclude_nodes,
    }
    print(json.dumps(facts) if args.json else point.uri)
    return 0
