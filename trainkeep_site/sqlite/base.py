"""Django's SQLite backend, with writers served in turn.

SQLite alone makes a waiting writer sleep ever longer while others overtake it, so a request can
wait for seconds behind a worker that has a backlog. Here the threads of a process queue on a lock,
and the first of them holds a lock on a file while it waits for the database. The process that is
writing needs that file lock for its next transaction, so it cannot overtake.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from django.db import OperationalError
from django.db.backends.sqlite3 import base, features

_lines: dict[str, threading.Lock] = {}


@contextmanager
def _as_next_writer(database: str) -> Iterator[None]:
    # Read-only, so that the file still serves if a command run by root created it.
    descriptor = os.open(f"{database}-next-writer", os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class _Features(features.DatabaseFeatures):
    # Without this Django writes `prefetch_related` as one OR for each row, and SQLite refuses an
    # expression 1,000 deep. No key here has several columns, which is what SQLite could not index.
    supports_tuple_lookups = True


class DatabaseWrapper(base.DatabaseWrapper):
    features_class = _Features
    _line: "threading.Lock | None" = None

    def _start_transaction_under_autocommit(self) -> None:
        line = _lines.setdefault(str(self.settings_dict["NAME"]), threading.Lock())
        if not line.acquire(timeout=self.settings_dict["OPTIONS"]["timeout"]):
            raise OperationalError("database is locked")
        self._line = line
        try:
            with _as_next_writer(self.settings_dict["NAME"]):
                super()._start_transaction_under_autocommit()  # type: ignore[misc]
        except BaseException:
            self._leave_line()
            raise

    def _commit(self) -> None:
        super()._commit()  # type: ignore[misc]
        # After a failure the transaction is still open, and Django rolls it back.
        self._leave_line()

    def _rollback(self) -> None:
        try:
            super()._rollback()  # type: ignore[misc]
        finally:
            self._leave_line()

    def _close(self) -> None:
        try:
            super()._close()  # type: ignore[misc]
        finally:
            self._leave_line()

    def _leave_line(self) -> None:
        line, self._line = self._line, None
        if line:
            line.release()
