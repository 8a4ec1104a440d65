"""Writing many rows at once."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Model, QuerySet


class SparseRows(QuerySet[Any]):
    """Its `bulk_create` leaves out the columns that are null in every row.

    Django takes as long to prepare a null as any other value.
    """

    def _batched_insert(self, objs: list[Model], fields: list[Any], *more: Any, **how: Any) -> Any:
        def is_needed(field: Any) -> bool:
            if not field.null or field.has_db_default():
                return True
            return any(getattr(row, field.attname) is not None for row in objs)

        needed = list(filter(is_needed, fields))
        return super()._batched_insert(objs, needed, *more, **how)  # type: ignore[misc]


def save_fields(rows: Sequence[Model], fields: list[str]) -> None:
    """Like `bulk_update`, for rows that a lock keeps from being deleted meanwhile.

    It is an upsert, since building the CASE of `bulk_update` costs several times as much.
    """
    if rows:
        type(rows[0])._base_manager.bulk_create(
            rows, update_conflicts=True, update_fields=fields, unique_fields=["pk"]
        )
