"""A create that carries its own id can be sent again safely."""

import hashlib
import json
import uuid
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, TypeVar

from django.db import IntegrityError, models, transaction

from trainkeep_site.core.errors import Conflict

Record = TypeVar("Record", bound=models.Model)


def request_digest(body: Mapping[str, Any]) -> str:
    """A digest of a validated body that ignores key order and how times were spelled."""
    text = json.dumps(body, sort_keys=True, default=_spell)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def create_once(
    model: type[Record], record_id: uuid.UUID | None, digest: str, create: Callable[[], Record]
) -> tuple[Record, bool]:
    """Run `create` in a transaction, unless a record with this id exists.

    `create` must store `digest` in the record's `request_digest`. Returns the record and whether
    it is new, and raises Conflict if the id was first sent with another body.
    """
    if existing := replayed(model, record_id, digest):
        return existing, False
    try:
        with transaction.atomic():
            return create(), True
    except IntegrityError:
        # The same request, sent twice at once: the other one won.
        if existing := replayed(model, record_id, digest):
            return existing, False
        raise


def replayed(model: type[Record], record_id: uuid.UUID | None, digest: str) -> Record | None:
    """The record that this request already made, if any."""
    existing = model._default_manager.filter(pk=record_id).first() if record_id else None
    if existing and existing.serializable_value("request_digest") != digest:
        raise reused(record_id)
    return existing


def reused(record_id: object) -> Conflict:
    return Conflict(f"The id {record_id} was already used with a different body.")


def _spell(value: Any) -> str:
    return value.astimezone(UTC).isoformat() if isinstance(value, datetime) else str(value)
