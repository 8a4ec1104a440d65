"""Name the first cause of a failure from a job log or a kernel log."""

import os
from collections.abc import Iterable
from datetime import datetime, timezone, tzinfo

from trainkeep.diagnose.catalogue import Catalogue
from trainkeep.diagnose.diagnosis import Diagnosis, Evidence, Xid
from trainkeep.diagnose.files import open_logs
from trainkeep.diagnose.reading import LogError, Source, read_text
from trainkeep.diagnose.scan import scan
from trainkeep.diagnose.secrets import mask_secrets
from trainkeep.diagnose.signatures import (
    Signature,
    SignatureError,
    builtin_signatures,
    load_signatures,
)
from trainkeep.diagnose.verdict import judge
from trainkeep.times import parse_zone

__all__ = [
    "Diagnosis",
    "Evidence",
    "LogError",
    "Signature",
    "SignatureError",
    "Xid",
    "builtin_signatures",
    "diagnose",
    "diagnose_files",
    "diagnose_logs",
    "load_signatures",
    "mask_secrets",
    "read_text",
]


def diagnose(
    log: Source,
    signatures: Iterable[Signature] = (),
    *,
    zone: str | tzinfo | None = None,
    now: datetime | None = None,
    limit: int | None = None,
    encoding: str | None = None,
) -> Diagnosis:
    """Diagnose one log, given as text, bytes or an open file.

    `signatures` are added to the built-in ones and win over them. Time stamps with no zone are
    read in `zone` (UTC by default), and those with no year or date as the latest before `now`.
    A log of more than `limit` bytes, once unpacked, raises `LogError`. Bytes are decoded as their
    byte-order mark says, else as `encoding` (UTF-8 by default).
    """
    return diagnose_logs(
        [(None, log)], signatures, zone=zone, now=now, limit=limit, encoding=encoding
    )


def diagnose_files(
    paths: Iterable[str | os.PathLike[str]],
    signatures: Iterable[Signature] = (),
    *,
    zone: str | tzinfo | None = None,
    now: datetime | None = None,
    encoding: str | None = None,
) -> Diagnosis:
    """Diagnose the files of one job together, such as one a rank. Directories are searched."""
    return diagnose_logs(open_logs(paths), signatures, zone=zone, now=now, encoding=encoding)


def diagnose_logs(
    logs: Iterable[tuple[str | None, Source]],
    signatures: Iterable[Signature] = (),
    *,
    zone: str | tzinfo | None = None,
    now: datetime | None = None,
    limit: int | None = None,
    encoding: str | None = None,
) -> Diagnosis:
    """Diagnose several logs of one job, each given as its name and its content."""
    catalogue = Catalogue(signatures)
    present = (now or datetime.now(timezone.utc)).astimezone(parse_zone(zone))
    return judge([scan(log, name, catalogue, present, limit, encoding) for name, log in logs])
