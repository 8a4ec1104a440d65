"""The lock that orders whatever can move a resume point, and the one that imports take in turn."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import Error, connection, transaction

_HISTORY = 0x7472_6B70
_IMPORTS = _HISTORY + 1
_SLICE_SECONDS = 0.1


def lock_history(*, shared: bool = False) -> None:
    """Hold the lock until the transaction ends. Take it before any row lock.

    Incidents, attempts and retention take it exclusively. Registrations and verifications share it,
    so a checkpoint cannot slip past an incident that is being committed. SQLite has one writer at a
    time, which gives the same order.
    """
    if connection.vendor == "postgresql":
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT {function}(%s)", [_HISTORY])


def in_slices(steps: Iterator[object]) -> None:
    """Do long work under the history lock, and let other writers in between its steps.

    Each step ends with a `yield`. Steps share a transaction until it has lasted a moment.
    """
    is_done = False
    while not is_done:
        with transaction.atomic():
            lock_history()
            deadline = time.monotonic() + _SLICE_SECONDS
            is_done = all(time.monotonic() < deadline for _ in steps)


@contextmanager
def lock_imports(*, wait: bool) -> Iterator[bool]:
    """Be the only process that imports. Gives False if another is, and `wait` is off.

    The lock ends with its process, so whoever holds it knows any other import to be abandoned.
    """
    with (_session_lock if connection.vendor == "postgresql" else _file_lock)(wait) as held:
        yield held


@contextmanager
def _session_lock(wait: bool) -> Iterator[bool]:
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT pg_{'' if wait else 'try_'}advisory_lock(%s)", [_IMPORTS])
        held = cursor.fetchone()[0] is not False
    try:
        yield held
    finally:
        if held:
            # A connection that has failed holds no lock.
            with suppress(Error), connection.cursor() as cursor:
                cursor.execute("SELECT pg_advisory_unlock(%s)", [_IMPORTS])


@contextmanager
def _file_lock(wait: bool) -> Iterator[bool]:
    path = f"{connection.settings_dict['NAME']}-importer"
    descriptor, held = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644), False
    try:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held
    finally:
        os.close(descriptor)
