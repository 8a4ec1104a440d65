"""The past incidents whose logs hold a pattern."""

import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kb.models.evidence import Evidence
from kb.models.incident import Incident
from kb.signatures.patterns import checked_pattern
from trainkeep_site.core.batches import batched

SEARCH_SECONDS = 5.0
_SEARCH_SLICE = 64 * 1024


@dataclass(frozen=True)
class Match:
    incident: Incident
    evidence_id: uuid.UUID
    line: int
    text: str


@dataclass(frozen=True)
class Matches:
    """Incidents whose logs hold a pattern, newest first."""

    results: list[Match]
    logs_searched: int
    # False if the search stopped at its limit of results or of time.
    complete: bool


def matching_incidents(pattern: str, limit: int = 50) -> Matches:
    """Search the logs that incidents keep, for at most SEARCH_SECONDS."""
    expression = checked_pattern(pattern)
    deadline = time.monotonic() + SEARCH_SECONDS
    logs = Evidence.objects.filter(kind=Evidence.Kind.LOG, incident__status__in=Incident.STANDING)
    ids = list(logs.order_by("-incident__occurred_at", "-added_at").values_list("id", flat=True))
    found: dict[uuid.UUID, tuple[uuid.UUID, int, str]] = {}
    searched, complete = 0, True
    for log in _logs(ids):
        if len(found) >= limit or time.monotonic() > deadline:
            complete = False
            break
        if log.incident_id not in found and (hit := _first_line(expression, log.text, deadline)):
            found[log.incident_id] = (log.id, log.line_number(hit[0]), hit[1])
        searched += 1
    incidents = Incident.objects.select_related("run", "fleet").in_bulk(list(found))
    results = [Match(incidents[key], *hit) for key, hit in found.items() if key in incidents]
    return Matches(results, searched, complete and time.monotonic() <= deadline)


def _logs(ids: list[uuid.UUID]) -> Iterable[Evidence]:
    for batch in batched(ids, 50):
        logs = Evidence.objects.only("incident_id", "text", "first_line", "gap").in_bulk(batch)
        yield from (logs[key] for key in batch if key in logs)


def _first_line(expression: Any, text: str, deadline: float) -> tuple[int, str] | None:
    data, start = text.encode(), 0
    while start < len(data) and time.monotonic() <= deadline:
        end = data.find(b"\n", start + _SEARCH_SLICE) + 1 or len(data)
        if match := expression.search(data, start, end):
            begin = max(data.rfind(b"\n", 0, match.start()) + 1, match.start() - 200)
            line = data[begin : begin + 600].partition(b"\n")[0]
            return data.count(b"\n", 0, begin), line.decode(errors="ignore")
        start = end
    return None
