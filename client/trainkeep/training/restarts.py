"""Tells a restart from a person's new start, for a job that was told where to begin.

Slurm counts its requeues, and torchrun its restarts after a failure. Nothing counts a recreated pod
or a change of torchrun's members. So such a job leaves marks of its launchers on its attempt, and a
start that finds one of its own marks on the last attempt is a restart.
"""

import hashlib
import logging
import os
import socket
from collections.abc import Iterable
from contextlib import suppress

from trainkeep.api.client import route
from trainkeep.api.disk import read_record, write_record
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing.resume import Resolver
from trainkeep.distributed import launch
from trainkeep.errors import TrainkeepError

logger = logging.getLogger("trainkeep")

FIELD = "start_marks"
_MOST_MARKS = 32
_REQUEST_SECONDS = 10.0
_JOB_NAMES = ("TRAINKEEP_JOB_ID", "PET_RDZV_ENDPOINT", "PET_MASTER_ADDR", "JOB_NAME")


def launchers() -> list[str]:
    """Names for what started this process, which a restart by the same launcher has too."""
    names = []
    if launch.is_under_torchrun():
        # Each torchrun has a directory of its own, with a folder for every start of its workers.
        directory = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")[0]
        names.append(f"torchrun {socket.gethostname()} {os.getppid()} {directory}")
    if os.environ.get("TRAINKEEP_JOB_ID") or (
        launch.is_in_kubernetes() and not launch.is_by_hand()
    ):
        names.append(f"job {next(filter(None, map(os.environ.get, _JOB_NAMES)), '')}")
    return names


def marks_of(origin: str, names: Iterable[str]) -> list[str]:
    """`origin` is where the job was told to begin: a URI, or "" for step 0."""
    digests = {hashlib.sha256(f"{origin}\n{name}".encode()).hexdigest()[:16] for name in names}
    return sorted(digests)[:_MOST_MARKS]


def should_obey(context: RunContext, resolver: Resolver, origin: str, marks: list[str]) -> bool:
    """A restart repeats the job's options, and must not throw away what it has saved since."""
    if not _is_restart(context, marks) or resolver.is_still_at(origin):
        return True
    if not launch.is_counted_restart():
        logger.warning(
            "This job was told where to begin when it first started, so run %s now goes on from "
            "its last checkpoint. To begin anew, give the job a new name or TRAINKEEP_JOB_ID.",
            context.run,
        )
    return False


def _is_restart(context: RunContext, marks: list[str]) -> bool:
    if launch.is_counted_restart():
        return True
    if not marks:
        return False
    earlier, path = _marks_on_record(context), context.home / "start-marks.json"
    with suppress(OSError, TrainkeepError):
        if earlier is None:
            earlier = (read_record(path) or {}).get(FIELD)
        write_record(path, {FIELD: marks})
    return not set(marks).isdisjoint(earlier or ())


def _marks_on_record(context: RunContext) -> list[str] | None:
    """Those of the run's last attempt. None if the server does not say."""
    if context.client is None:
        return None
    client = context.client.with_timeout(_REQUEST_SECONDS)
    try:
        context.spool.deliver(client)
        attempts = client.get(route("runs", context.run, "attempts"), limit=2)["results"]
    except TrainkeepError as error:
        return [] if getattr(error, "status", None) == 404 else None
    # The newest may be this very start, which `trainkeep run` has already opened.
    is_own = attempts and attempts[0]["id"] == os.environ.get("TRAINKEEP_ATTEMPT")
    found = [each["environment"].get(FIELD) for each in attempts[: 2 if is_own else 1]]
    return next(filter(None, found), [])
