"""How `trainkeep run` opens an attempt, and shares it with its counterparts on other nodes."""

import argparse
import logging
import uuid
from dataclasses import asdict, dataclass
from typing import Any

from trainkeep.api.clock import now
from trainkeep.api.errors import NoSafeCheckpoint, ResumeUndecided, StartRefused
from trainkeep.api.run_context import RunContext
from trainkeep.api.run_name import INFERRED_VARIABLE, RunName
from trainkeep.api.start_check import StartCheck
from trainkeep.checkpointing.loading import choose_for_command
from trainkeep.discovery.hard_links import put_back
from trainkeep.distributed import launch
from trainkeep.distributed.places import place_in_launch
from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import compress
from trainkeep.launcher import log_guards, rendezvous, watcher
from trainkeep.launcher.command_line import make_resolver
from trainkeep.storage import normalize_uri
from trainkeep.training import restarts
from trainkeep.training.beginning import describe_beginning
from trainkeep.training.handover import Handover

logger = logging.getLogger("trainkeep")

_Facts = dict[str, Any]
_RENDEZVOUS_SECONDS = 1800.0
_REFUSALS = {kind.__name__: kind for kind in (NoSafeCheckpoint, StartRefused)}


@dataclass(frozen=True)
class Plan:
    """How to start the command. All but `index` is the same for every wrapper of the attempt."""

    index: int
    count: int
    nodes: list[str]
    # To add to the command's.
    environment: dict[str, str]
    # How long each node waits before it loads the checkpoint.
    delays: dict[str, float]

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


def plan_start(context: RunContext, name: RunName, args: argparse.Namespace) -> Plan:
    index, count = place_in_launch(args.command)
    own = {
        "node": launch.node_name(),
        "gpus": launch.visible_gpus(),
        "launchers": restarts.launchers(),
    }
    if index == 0:
        return Plan(index, count, **_lead(context, name, args, own, count - 1))
    plan = rendezvous.ask_leader(context.home, index, own, 2 * _RENDEZVOUS_SECONDS)
    if "error" in plan:
        raise _REFUSALS.get(plan["kind"], ResumeUndecided)(plan["error"])
    return Plan(index, count, **plan)


def _lead(
    context: RunContext, name: RunName, args: argparse.Namespace, own: _Facts, follower_count: int
) -> _Facts:
    followers = rendezvous.await_followers(context.home, follower_count, _RENDEZVOUS_SECONDS)
    wrappers = [own, *followers.values()]
    if not followers:
        wrappers = [{**own, "node": node} for node in launch.allocated_nodes()]
    try:
        plan = open_attempt(context, name, args, wrappers)
    except TrainkeepError as error:
        refusal = {"error": str(error), "kind": type(error).__name__}
        rendezvous.answer_followers(followers, refusal)
        raise
    rendezvous.answer_followers(followers, plan)
    return plan


def _gpus_of(wrappers: list[_Facts]) -> int | None:
    """Wrappers on one node see the same GPUs, unless each is in a pod of its own."""
    apart = launch.is_in_kubernetes() and not launch.is_under_torchrun()
    seen = {index if apart else each["node"]: each["gpus"] for index, each in enumerate(wrappers)}
    return sum(filter(None, seen.values())) or None


def open_attempt(
    context: RunContext, name: RunName, args: argparse.Namespace, wrappers: list[_Facts]
) -> _Facts:
    """Returns the shared part of a Plan. Each wrapper has a `node`, `gpus` and `launchers`."""
    started_at, nodes = now(), list(dict.fromkeys(each["node"] for each in wrappers))
    log_guards.refuse_if_halted(context, args.log_guards)
    resolver = make_resolver(context, nodes, args)
    directory = normalize_uri(args.checkpoint_dir) if args.checkpoint_dir else None
    check = StartCheck(
        context, name, nodes, fleet=args.fleet, directory=directory, saves_there=args.watch
    )
    check.run()
    is_caught_up = not args.watch or watcher.catch_up(args.checkpoint_dir, context.run, args.keep)
    launchers = (launcher for each in wrappers for launcher in each["launchers"])
    marks = restarts.marks_of("", launchers) if args.no_resume else []
    if starts_over := args.no_resume and restarts.should_obey(context, resolver, "", marks):
        resolver.note_told("")
    point = None if starts_over else choose_for_command(resolver, context.reporter)
    if not resolver.was_offline:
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
        **describe_beginning(started_at, len(nodes), _gpus_of(wrappers)),
        "resumed_from": point.id if point else None,
        "fleet": args.fleet,
        "environment": launch.describe_launch() | ({restarts.FIELD: marks} if marks else {}),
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
        log_guards.VARIABLE: args.log_guards,
    }
    if name.is_inferred:
        environment[INFERRED_VARIABLE] = context.run
    # A trainer that uses the library asks again, and needs the same permissions.
    if args.offline:
        environment["TRAINKEEP_OFFLINE_RESUME"] = "1"
    if starts_over:
        environment["TRAINKEEP_NO_RESUME"] = "1"
    return {"nodes": nodes, "environment": environment, "delays": point.delays if point else {}}
