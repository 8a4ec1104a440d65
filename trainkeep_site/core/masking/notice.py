"""Which fields had a secret masked during a request, so that its writer can be told."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_masked_fields: ContextVar[set[str] | None] = ContextVar("masked_fields", default=None)


@contextmanager
def collect_masked() -> Iterator[set[str]]:
    """Gives a set that grows by the name of each field that is masked inside the block."""
    fields: set[str] = set()
    previous = _masked_fields.set(fields)
    try:
        yield fields
    finally:
        _masked_fields.reset(previous)


def note_masked(field: str) -> None:
    """Outside a request there is nobody to tell, and this does nothing."""
    if (fields := _masked_fields.get()) is not None:
        fields.add(field)
