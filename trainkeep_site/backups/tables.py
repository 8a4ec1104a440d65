"""Copying every record from one database to another, of either kind."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.management.color import no_style
from django.db import OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import BinaryField, Field, JSONField, Model
from psycopg.errors import DeadlockDetected, LockNotAvailable

from trainkeep_site.core.models.job import Worker

_BATCH = 2000
_LOCKING_SECONDS = 120
# Django fills these itself. Sessions are emptied: a restored user number may be someone else's.
_NOT_RECORDS = ("auth", "contenttypes", "sessions")


def record_models() -> list[type[Model]]:
    return [
        model
        for model in apps.get_models(include_auto_created=True)
        if model._meta.managed and not model._meta.proxy
        if model._meta.app_label not in _NOT_RECORDS
        if model is not Worker  # Which workers are alive is no part of the past.
    ]


@contextmanager
def sqlite_file(path: Path) -> Iterator[BaseDatabaseWrapper]:
    """A second database, for as long as the block lasts."""
    config = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(path)}
    connections.settings["backup"] = connections.configure_settings({"default": config})["default"]
    try:
        yield connections["backup"]
    finally:
        connections["backup"].close()
        del connections["backup"], connections.settings["backup"]


def replace_records(source: BaseDatabaseWrapper, target: BaseDatabaseWrapper) -> int:
    """Make the target's records those of the source, in one transaction. Returns their number."""
    models = record_models()
    tables = ["django_session", *(model._meta.db_table for model in models)]
    with transaction.atomic(using=target.alias), target.cursor() as cursor:
        if target.vendor == "postgresql":
            _lock_tables(target, tables)
        # Only a sequence that was restarted in the transaction is set back if that fails.
        for statement in target.ops.sql_flush(no_style(), tables, reset_sequences=True):
            cursor.execute(statement)
        # Foreign keys are checked at commit, so the order of tables does not matter.
        count = sum(_copy(model, source, target) for model in models)
        for statement in target.ops.sequence_reset_sql(no_style(), models):
            cursor.execute(statement)
    if target.vendor == "postgresql":
        with target.cursor() as cursor:
            cursor.execute("ANALYZE")
    return count


def _lock_tables(target: BaseDatabaseWrapper, tables: list[str]) -> None:
    """Lock all tables.

    A live service locks them in any order, so release all and retry before a deadlock is detected.
    """
    order, deadline = list(tables), time.monotonic() + _LOCKING_SECONDS
    while True:
        try:
            with transaction.atomic(using=target.alias), target.cursor() as cursor:
                cursor.execute("SET LOCAL lock_timeout = '300ms'")
                for table in order:
                    cursor.execute(f"LOCK TABLE {target.ops.quote_name(table)}")
                cursor.execute("SET LOCAL lock_timeout TO DEFAULT")
            return
        except OperationalError as error:
            busy = isinstance(error.__cause__, LockNotAvailable | DeadlockDetected)
            if not busy or time.monotonic() > deadline:
                raise
            # Waiting for this one first holds up no user of the others.
            order.insert(0, order.pop(order.index(table)))


def _copy(model: type[Model], source: BaseDatabaseWrapper, target: BaseDatabaseWrapper) -> int:
    """Plain INSERTs: saving models would send signals and stamp `auto_now` fields anew."""
    fields = [field for field in model._meta.local_concrete_fields if not field.generated]
    quote = target.ops.quote_name
    insert = (
        f"INSERT INTO {quote(model._meta.db_table)} "
        f"({', '.join(quote(str(field.column)) for field in fields)}) "
        f"VALUES ({', '.join(['%s'] * len(fields))})"
    )
    stored = model._base_manager.using(source.alias).order_by("pk")
    # Evidence files are rows too, and a whole batch of them would not fit in memory.
    size = 1 if any(isinstance(field, BinaryField) for field in fields) else _BATCH
    rows = stored.values_list(*(field.attname for field in fields)).iterator(size)
    count = 0
    with target.cursor() as cursor:
        while batch := list(itertools.islice(rows, size)):
            values = [
                [_adapt(*pair, target) for pair in zip(fields, r, strict=True)] for r in batch
            ]
            cursor.executemany(insert, values)
            count += len(batch)
    return count


def _adapt(field: Field, value: Any, target: BaseDatabaseWrapper) -> Any:
    if target.vendor == "postgresql":
        value = _without_nul(value)
    if value is None and isinstance(field, JSONField) and not field.null:
        return field.get_db_prep_value(None, target)  # JSON's null, not SQL's.
    return field.get_db_prep_save(value, target)


def _without_nul(value: Any) -> Any:
    """SQLite stores a NUL in text, and PostgreSQL cannot."""
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")
    if isinstance(value, list):
        return [_without_nul(item) for item in value]
    if isinstance(value, dict):
        return {_without_nul(key): _without_nul(item) for key, item in value.items()}
    return value
