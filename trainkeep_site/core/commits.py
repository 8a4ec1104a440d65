"""Whether a request may have stored anything, so that a 503 can promise that it has not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import OperationalError, connections, transaction
from django.http import HttpRequest

_WRITES = ("INSERT", "UPDATE", "DELETE")
_STORED = "trainkeep.stored"


@contextmanager
def noting_commits(request: HttpRequest) -> Iterator[None]:
    if request.method in ("GET", "HEAD"):
        yield
        return
    database: Any = connections["default"]
    commit, has_written = database.commit, False

    def note() -> None:
        request.META[_STORED] = True

    def committing(step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except OperationalError:
            # PostgreSQL may have committed, and lost the connection before it could say so.
            if has_written and database.vendor == "postgresql":
                note()
            raise

    def watch(execute: Callable[..., Any], sql: str, *more: Any) -> Any:
        nonlocal has_written
        if not sql.startswith(_WRITES) or may_have_stored(request):
            return execute(sql, *more)
        has_written = True
        is_own_commit = not database.in_atomic_block
        result = committing(execute, sql, *more) if is_own_commit else execute(sql, *more)
        transaction.on_commit(note)
        return result

    # Django has no hook around a commit. The connection is this thread's own.
    database.commit = lambda: committing(commit)
    try:
        with database.execute_wrapper(watch):
            yield
    finally:
        database.commit = commit


def may_have_stored(request: HttpRequest) -> bool:
    return _STORED in request.META
