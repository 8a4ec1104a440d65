"""Django's SQLite backend, with the writers of one process served in order of arrival.

SQLite alone makes a waiting writer sleep ever longer while others overtake it, so with several
clients a few requests take a hundred times as long as the rest.
"""

import threading

from django.db import OperationalError
from django.db.backends.sqlite3 import base

_lines: dict[str, threading.Lock] = {}


class DatabaseWrapper(base.DatabaseWrapper):
    _line: "threading.Lock | None" = None

    def _start_transaction_under_autocommit(self) -> None:
        line = _lines.setdefault(str(self.settings_dict["NAME"]), threading.Lock())
        if not line.acquire(timeout=self.settings_dict["OPTIONS"]["timeout"]):
            raise OperationalError("database is locked")
        self._line = line
        try:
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
