"""How `trainkeep run` opens an attempt, and shares it with its counterparts on other nodes."""

import argparse
import logging
import os
import uuid
from dataclasses import asdict
from typing import Any

from trainkeep.api.client import timestamp
from trainkeep.api.errors import NoSafeCheckpoint, ResumeUndecided, StartRefused
from trainkeep.api.run_context import RunContext
from trainkeep.api.run_name import INFERRED_VARIABLE, RunName
from trainkeep.api.start_check import StartCheck
from trainkeep.checkpointing.loading import choose_for_command
from trainkeep.discovery.hard_links import put_back
from trainkeep.distributed import launch
from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import compress
from trainkeep.launcher import rendezvous, watcher
from trainkeep.launcher.command_line import make_resolver
from trainkeep.storage import normalize_uri
from trainkeep.training.handover import Handover

logger = logging.getLogger("trainkeep")

_RENDEZVOUS_SECONDS = 1800.0
_REFUSALS = {kind.__name__: kind for kind in (NoSafeCheckpoint, StartRefused)}


def plan_start(context: RunContext, name: RunName, args: argparse.Namespace) -> dict[str, Any]:
    """The `environment` to add and each node's `delays`, the same on every node."""
    index, count = launch.place_in_launch()
    return _lead(context, name, args, count - 1) if index == 0 else _follow(context, index)


def _lead(
    context: RunContext, name: RunName, args: argparse.Namespace, follower_count: int
) -> dict[str, Any]:
    followers = rendezvous.await_followers(context.home, follower_count, _RENDEZVOUS_SECONDS)
    nodes = [launch.node_name(), *followers.values()] if followers else launch.allocated_nodes()
    try:
        plan = _open_attempt(context, name, args, list(dict.fromkeys(nodes)))
    except TrainkeepError as error:
        refusal = {"error": str(error), "kind": type(error).__name__}
        rendezvous.answer_followers(followers, refusal)
        raise
    rendezvous.answer_followers(followers, plan)
    return plan


def _follow(context: RunContext, index: int) -> dict[str, Any]:
    plan = rendezvous.ask_leader(context.home, index, launch.node_name(), 2 * _RENDEZVOUS_SECONDS)
    if "error" in plan:
        raise _REFUSALS.get(plan["kind"], ResumeUndecided)(plan["error"])
    return plan


def _open_attempt(
    context: RunContext, name: RunName, args: argparse.Namespace, nodes: list[str]
) -> dict[str, Any]:
    started_at = timestamp()
    resolver = make_resolver(context, nodes, args)
    fleet = args.fleet or os.environ.get("TRAINKEEP_FLEET") or None
    directory = normalize_uri(args.checkpoint_dir) if args.checkpoint_dir else None
    check = StartCheck(
        context, name, nodes, fleet=fleet, directory=directory, saves_there=args.watch
    )
    check.run()
    starts_over = args.no_resume and not launch.is_restart()
    is_caught_up = not args.watch or watcher.catch_up(args.checkpoint_dir, context.run, args.keep)
    point = None if starts_over else choose_for_command(resolver, context.reporter)
    check.run()
    if point and name.is_inferred and not directory:
        logger.warning(
            "The run was named %s after its job, and resumes from %s. Pass --checkpoint-dir to "
            "have a new job with the same name refused.",
            context.run,
            point.uri,
        )
    if not (point or starts_over or is_caught_up):
        raise ResumeUndecided(f"{args.checkpoint_dir} may hold checkpoints that are not on record.")
    opening = {
        "id": str(uuid.uuid4()),
        "nodes": nodes,
        "started_at": started_at,
        "resumed_from": point.id if point else None,
        "fleet": fleet,
        "environment": launch.describe_launch(),
        "clock": context.reporter.clock_note(),
    }
    context.reporter.open_attempt(**opening)
    context.offline_index.resumed(asdict(point) if point else None)
    Handover.of(context.home, str(opening["id"])).begin(context.run, opening)
    environment = {
        "TRAINKEEP_RUN": context.run,
        "TRAINKEEP_ATTEMPT": opening["id"],
        "TRAINKEEP_RESUME_FROM": put_back(point.uri) if point else "",
        "TRAINKEEP_RESUME_STEP": str(point.step) if point else "",
        "TRAINKEEP_EXCLUDE_NODES": compress(resolver.exclude_nodes),
    }
    if name.is_inferred:
        environment[INFERRED_VARIABLE] = context.run
    # A trainer that uses the library asks again, and needs the same permissions.
    if args.offline:
        environment["TRAINKEEP_OFFLINE_RESUME"] = "1"
    if starts_over:
        environment["TRAINKEEP_NO_RESUME"] = "1"
    return {"environment": environment, "delays": point.delays if point else {}}
