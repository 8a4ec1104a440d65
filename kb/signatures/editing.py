"""Adding, changing and removing a signature."""

import uuid
from typing import TypedDict, Unpack

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction

from kb.models.incident import Incident
from kb.models.signature import UserSignature
from kb.signatures.diagnosing import enabled_signatures
from kb.signatures.patterns import checked_pattern, sentence
from trainkeep.causes import CAUSES
from trainkeep.diagnose import SignatureError
from trainkeep.diagnose.catalogue import Catalogue
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.masking.values import masked_pattern

MAX_SIGNATURES = 500
MAX_ADVICE_LENGTH = 10_000


class SignatureFields(TypedDict, total=False):
    name: str
    pattern: str
    cause: str
    advice: str
    enabled: bool


def create_signature(
    *,
    actor: str,
    id: uuid.UUID | None = None,
    incident: Incident | None = None,
    **fields: Unpack[SignatureFields],
) -> tuple[UserSignature, bool]:
    """Add a signature, given `name`, `pattern`, `cause` and perhaps `advice` and `enabled`."""
    digest = request_digest({**fields, "incident": incident and incident.id})

    def create() -> UserSignature:
        if UserSignature.objects.count() >= MAX_SIGNATURES:
            raise ValidationError({"name": f"There can be at most {MAX_SIGNATURES} signatures."})
        row = UserSignature(
            id=id or uuid.uuid4(), request_digest=digest, incident=incident, created_by=actor
        )
        return update_signature(row, **fields)

    return create_once(UserSignature, id, digest, create)


@transaction.atomic
def update_signature(row: UserSignature, **changes: Unpack[SignatureFields]) -> UserSignature:
    for field, value in changes.items():
        setattr(row, field, value)
    row.name = " ".join(row.name.split())
    if not 0 < len(row.name) <= 150 or "\0" in row.name:
        raise ValidationError({"name": "Give a name of up to 150 characters."})
    if row.cause not in CAUSES:
        raise ValidationError({"cause": f"Must be one of: {', '.join(CAUSES)}."})
    if len(row.advice) > MAX_ADVICE_LENGTH or "\0" in row.advice:
        raise ValidationError({"advice": f"At most {MAX_ADVICE_LENGTH:,} characters of text."})
    row.pattern = masked_pattern(row.pattern)
    checked_pattern(row.pattern)
    try:
        with transaction.atomic():
            row.save(update_fields=None if row._state.adding else list(changes))
    except IntegrityError:
        raise ValidationError({"name": f"A signature is already named {row.name!r}."}) from None
    try:
        Catalogue(enabled_signatures())
    except SignatureError as error:
        raise ValidationError({"pattern": sentence(error)}) from error
    return row


def delete_signature(row: UserSignature) -> None:
    """Remove a signature. Incidents keep the cause that it gave them."""
    row.delete()
