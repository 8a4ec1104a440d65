"""Writing many rows at once."""

from collections.abc import Sequence

from django.db.models import Model


def save_fields(rows: Sequence[Model], fields: list[str]) -> None:
    """Like `bulk_update`, for rows that a lock keeps from being deleted meanwhile.

    It is an upsert, since building the CASE of `bulk_update` costs several times as much.
    """
    if rows:
        type(rows[0])._base_manager.bulk_create(
            rows, update_conflicts=True, update_fields=fields, unique_fields=["pk"]
        )
