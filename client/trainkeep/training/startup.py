"""Resolve the run name, the server and the checkpoint to resume from."""

import logging
import os
import time
from collections.abc import Callable

from trainkeep.api.aliases import AliasUndecided, Resolved, is_reference, resolve
from trainkeep.api.client import Client, ServerUnavailable
from trainkeep.api.errors import ResumeError, ResumeUndecided
from trainkeep.api.run_context import RunContext, home_of
from trainkeep.api.run_name import RunName, find_run_name
from trainkeep.api.start_check import StartCheck
from trainkeep.checkpointing import pending_saves
from trainkeep.checkpointing.resume import Resolver
from trainkeep.checkpointing.resume_point import ResumePoint
from trainkeep.distributed.ranks import Ranks
from trainkeep.errors import TrainkeepError
from trainkeep.storage.uris import normalize_uri
from trainkeep.training import restarts
from trainkeep.training.options import Options

logger = logging.getLogger("trainkeep")

_RUN_WITHOUT_A_SERVER = "local"


def make_context(options: Options, directory: str) -> tuple[RunContext, RunName]:
    client = Client() if os.environ.get("TRAINKEEP_URL") else None
    if client or options.run or os.environ.get("TRAINKEEP_RUN"):
        run = find_run_name(options.run, how_to_give="pass run=")
    else:
        run = RunName(_RUN_WITHOUT_A_SERVER)
    return RunContext(run.name, client, home_of(run.name, directory, options.spool_dir)), run


def start_marks(ranks: Ranks, options: Options) -> list[str]:
    """A collective: the marks by which a restart of a job that was told where to begin is known."""
    if (told := _told(options)) is None:
        return []
    launchers = ranks.gather(restarts.launchers() if ranks.leads_node else [])
    return restarts.marks_of(told, (name for names in launchers for name in names))


def _told(options: Options) -> str | None:
    """What the user asked for in place of the registry's choice: a checkpoint, or "" for step 0."""
    if options.resume is True:
        return None
    return normalize_uri(options.resume) if options.resume else ""


def find_resume_point(
    context: RunContext,
    ranks: Ranks,
    options: Options,
    check: StartCheck,
    problem_with: Callable[[ResumePoint], str | None],
    find_unknown: Callable[[], str | None],
    marks: list[str],
    *,
    insist: bool,
) -> ResumePoint | None:
    """A collective: all ranks get the same checkpoint, with its digests checked, or all raise.

    `problem_with` checks a candidate on all ranks. `find_unknown` names any finished checkpoint
    that lies in the directory. With `insist`, `options.resume` holds even for a requeue: the
    framework has already gone by it.
    """
    resolver = Resolver(
        context,
        list(dict.fromkeys(ranks.nodes)),
        wait=options.resume_wait,
        offline=options.offline_resume,
    )

    told = _told(options)

    def choose() -> ResumePoint | None:
        if told is not None and (insist or restarts.should_obey(context, resolver, told, marks)):
            resolver.note_told(told)
            return resolver.identify(told) if told else None
        point = resolver.choose()
        if point is None and told is None:
            _refuse_to_start_over(context, find_unknown())
        if point is None and told:
            return resolver.identify(told)
        return point

    def choose_if_allowed() -> ResumePoint | None:
        check.run()
        point = choose()
        if not resolver.was_offline:
            check.run()
        return point

    ranks.on_first(lambda: _take_stock(context))
    while point := ranks.on_first(choose_if_allowed):
        problem = problem_with(point)
        if problem is None:
            break
        if point.uri == told:
            raise ResumeError(f"{point.uri} cannot be loaded: {problem}")
        if ranks.is_first:
            resolver.reject(point, problem)
    return point


def find_weights(context: RunContext, ranks: Ranks, options: Options) -> Resolved | None:
    """A collective: what the alias in `weights_from` names. It may move, so only rank 0 asks."""
    reference = str(options.weights_from or "")
    if not is_reference(reference):
        return None

    def ask() -> Resolved:
        if context.client is None:
            raise ResumeUndecided(f"weights_from={reference} needs TRAINKEEP_URL.")
        deadline = time.monotonic() + options.resume_wait
        while True:
            try:
                return resolve(reference, context.client)
            except (AliasUndecided, ServerUnavailable) as error:
                if time.monotonic() >= deadline:
                    raise ResumeUndecided(f"Cannot resolve weights_from. {error}") from error
            except TrainkeepError as error:
                raise ResumeError(f"weights_from cannot be used. {error}") from error
            time.sleep(0.5)

    return ranks.on_first(ask)


def _refuse_to_start_over(context: RunContext, unknown: str | None) -> None:
    """Refuse to start from step 0 when the registry has no checkpoint but the directory does.

    That indicates a wrong run name, a new server or a lost record.
    """
    if unknown is None:
        return
    refused = f" See also {context.spool.refused_directory}." if context.spool.refused() else ""
    raise ResumeError(
        f"No checkpoint is on record for run {context.run}, yet {unknown} exists. Check "
        "TRAINKEEP_URL and TRAINKEEP_RUN. To go on from it, register it with `trainkeep scan` or "
        f"pass resume=PATH; to start from step 0, pass resume=False.{refused}"
    )


def _take_stock(context: RunContext) -> None:
    if context.client is None:
        logger.warning("TRAINKEEP_URL is not set: checkpoints are chosen and checked locally.")
    if refused := context.spool.refused():
        logger.warning(
            "The server refused %d earlier requests: see %s.", len(refused), refused[0].parent
        )
    pending_saves.recover(context, is_new_start=True)
