"""Diagnosis with the built-in signatures and the users'."""

from collections.abc import Iterable
from datetime import tzinfo

from django.core.exceptions import ValidationError

from kb.models.signature import UserSignature
from kb.signatures.patterns import sentence
from trainkeep.diagnose import Diagnosis, LogError, Signature, diagnose_logs, read_text
from trainkeep.diagnose.reading import Source
from trainkeep.times import TimeError
from trainkeep_site.core.config import config

MAX_LOG_BYTES = 2**30


def diagnose_log(log: Source, zone: str | tzinfo | None = None) -> Diagnosis:
    """Diagnose a log with the built-in signatures and the users'."""
    return diagnose_uploads([(None, log)], zone)


def diagnose_uploads(
    logs: Iterable[tuple[str | None, Source]],
    zone: str | tzinfo | None = None,
    *,
    encoding: str | None = None,
) -> Diagnosis:
    """Diagnose the logs of one job together, each given as its name and its content."""
    zone = zone or config().log_zone
    try:
        return diagnose_logs(
            logs, enabled_signatures(), zone=zone, limit=MAX_LOG_BYTES, encoding=encoding
        )
    except LogError as error:
        raise ValidationError({"log": sentence(error)}) from error
    except TimeError as error:
        raise ValidationError({"zone": sentence(error)}) from error


def decode_upload(content: bytes, encoding: str, limit: int) -> str | bytes:
    """Decode an uploaded log whose encoding was named. Any other is left for the usual reading."""
    try:
        return read_text(content, limit, encoding=encoding) if encoding else content
    except LogError as error:
        raise ValidationError({"log": sentence(error)}) from error


def enabled_signatures() -> list[Signature]:
    """The users' signatures, the newest first, as that one wins where two match a line."""
    rows = UserSignature.objects.filter(enabled=True).order_by("-created_at")
    return [_as_signature(row) for row in rows]


def _as_signature(row: UserSignature) -> Signature:
    return Signature(f"user:{row.name}", row.pattern, row.cause, row.name, row.advice)
