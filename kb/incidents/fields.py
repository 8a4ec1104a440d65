"""The named arguments with which an incident is created and edited."""

import uuid
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Any, TypedDict

from kb.incidents.logs import Log
from kb.models.fleet import Fleet
from kb.models.run import Run


class IncidentChanges(TypedDict, total=False):
    """What can be edited. `kb.models.incident.Incident` says what each field means."""

    title: str
    kind: str
    cause: str
    run: Run | str | None
    attempt_id: uuid.UUID | None
    step: int | None
    # Names or host lists.
    nodes: str | Iterable[str]
    occurred_at: datetime | None
    detected_at: datetime | None
    localized_at: datetime | None
    restarted_at: datetime | None
    recovered_at: datetime | None
    suspect_since: datetime | None
    suspect_until: datetime | None
    taints_nothing: bool
    root_cause: str
    recovery_action: str
    remedy: str
    timeout_only: bool
    details: dict[str, Any]


class NewIncident(IncidentChanges, total=False):
    """What can be given for a new one. `title` is required."""

    # Sent again with the same id and the same digest, a request stores nothing new.
    id: uuid.UUID | None
    request_digest: str
    source: str
    fleet: Fleet | str | None
    # Kept as evidence. Its diagnosis fills in a missing cause, node and time.
    log: str | bytes | Log | None
    # The fields that a person has chosen to leave empty. Nothing fills them in.
    left_empty: Collection[str]
    signature: str
    advice: str
    game_day: bool
    demo: bool
    # The fault was injected into a drill or a self-check, so it excludes no node and taints
    # nothing.
    injected: bool
