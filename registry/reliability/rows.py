"""Reads many rows as plain values.

Making a datetime or a UUID of each field would take longer than all the arithmetic that follows.
"""

from typing import Any

from django.db import connection
from django.db.models import FloatField, Func, QuerySet, TextField
from django.db.models.functions import Cast


class Seconds(Func):
    """A time, as seconds since 1970."""

    output_field = FloatField()
    template = "EXTRACT(EPOCH FROM %(expressions)s)::float8"

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        # Whole seconds and their fraction apart, as SQLite's own functions stop at milliseconds.
        template = (
            "(ROUND((JULIANDAY(SUBSTR(%(expressions)s, 1, 19)) - 2440587.5) * 86400)"
            " + SUBSTR(%(expressions)s, 20))"
        )
        return self.as_sql(compiler, connection, template=template, **extra)


def text(name: str) -> Cast:
    """An id that is only to be compared, or JSON that is yet to be parsed."""
    return Cast(name, TextField())


def plain_rows(rows: QuerySet[Any], *columns: Any) -> list[tuple[Any, ...]]:
    """`values_list` as the database gives it: on SQLite a boolean is 0 or 1."""
    with connection.cursor() as cursor:
        cursor.execute(*rows.values_list(*columns).query.sql_with_params())
        return list(cursor.fetchall())
