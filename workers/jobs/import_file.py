"""Imports an uploaded file. With no key, it only takes up what a dead process left unfinished."""

import subprocess
import sys
from datetime import timedelta

from django.db import OperationalError

from kb.models.imports import Import
from registry.importers import submitting
from registry.importers.uploads import kept_bytes
from trainkeep_site.core.jobs import Lease, Retry
from trainkeep_site.core.locks import lock_imports
from trainkeep_site.core.models.job import Job
from workers import import_process

# Compressed. Less takes no longer to import than a process takes to start.
APART_FROM_BYTES = 32 * 2**10
_POLL_SECONDS = 0.5


def run(lease: Lease) -> None:
    key = int(lease.job.key) if lease.job.key else None
    if key and kept_bytes(key) >= APART_FROM_BYTES:
        had_turn = _work_apart(key, lease)
    else:
        had_turn = submitting.work_on(key, lease.progress)
    if key and not had_turn:
        raise Retry("Another import is running.", timedelta(seconds=2))


def _work_apart(key: int, lease: Lease) -> bool:
    """Like `work_on`, in a process of its own.

    In a thread it would take the interpreter from verifications while they hold the history lock,
    and so hold up registrations. The worker would also keep its memory.
    """
    with lock_imports(wait=False) as is_free:
        if not is_free:
            return False
    command = [sys.executable, "-P", "-m", import_process.__name__, str(key)]
    progress = Import.objects.filter(pk=key).values_list("progress", flat=True)
    with subprocess.Popen(command, stdin=subprocess.PIPE) as child:  # noqa: S603
        try:
            while child.poll() is None:
                lease.progress(progress.first())
                lease.lost.wait(_POLL_SECONDS)
        finally:
            child.kill()
    if child.returncode == import_process.NO_DATABASE:
        raise OperationalError("the import lost its connection")
    if child.returncode not in (0, import_process.BUSY):
        raise ChildProcessError(f"the import's process ended with status {child.returncode}")
    return child.returncode == 0


def give_up(job: Job) -> None:
    if job.key:
        submitting.give_up(int(job.key), job.note)
