"""What the caller of the current request is allowed to change, whichever route it uses.

A role decides which routes are open. This module decides which effects are allowed: the code that
lifts taint or changes a node's state checks here, so that no route can bypass the check.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

from django.core.exceptions import PermissionDenied


@dataclass(frozen=True)
class Authority:
    """The default is that of workers and commands, which may do anything."""

    is_oncall: bool = True
    # The names of the only runs that it may affect. None for any run.
    runs: frozenset[str] | None = None
    # It is reporting something that happened, and that nothing on record contradicts.
    reports_new_fact: bool = False

    def require_runs(self, names: Iterable[str], effect: str) -> None:
        if self.runs is not None and not self.runs.issuperset(names):
            raise self.beyond_its_runs(effect)

    def beyond_its_runs(self, effect: str) -> PermissionDenied:
        own = ", ".join(sorted(self.runs or ()))
        return PermissionDenied(f"This would {effect}, and this token is limited to: {own}.")


_current: ContextVar[Authority] = ContextVar("authority", default=Authority())  # noqa: B039


def current() -> Authority:
    return _current.get()


@contextmanager
def acting_as(authority: Authority) -> Iterator[None]:
    previous = _current.set(authority)
    try:
        yield
    finally:
        _current.reset(previous)


def reporting_new_fact(fits_the_record: bool = True) -> AbstractContextManager[None]:
    """A late report can show that a fault lay elsewhere, and so move its taint."""
    return acting_as(replace(current(), reports_new_fact=fits_the_record))
