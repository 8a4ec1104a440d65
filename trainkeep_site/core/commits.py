"""Whether a request has stored anything, so that a 503 can promise that it has not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connection, transaction
from django.http import HttpRequest

_WRITES = ("INSERT", "UPDATE", "DELETE")
_STORED = "trainkeep.stored"


@contextmanager
def noting_commits(request: HttpRequest) -> Iterator[None]:
    def note() -> None:
        request.META[_STORED] = True

    def watch(execute: Callable[..., Any], sql: str, *more: Any) -> Any:
        result = execute(sql, *more)
        if sql.startswith(_WRITES) and not has_stored(request):
            transaction.on_commit(note)
        return result

    if request.method in ("GET", "HEAD"):
        yield
    else:
        with connection.execute_wrapper(watch):
            yield


def has_stored(request: HttpRequest) -> bool:
    return _STORED in request.META
