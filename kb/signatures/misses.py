"""The errors that diagnosis did not recognise, grouped so that the frequent ones get signatures."""

import re
import uuid
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import Q
from django.db.models.functions import Right

from kb.models.evidence import Evidence
from kb.models.incident import Incident
from kb.signatures.diagnosing import enabled_signatures
from kb.signatures.patterns import suggest_pattern
from trainkeep.diagnose.fallback_rules import topics
from trainkeep.diagnose.signatures import builtin_signatures, compile_pattern

LOGS_READ = 2_000
TAIL_CHARACTERS = 4_000
_ERROR = re.compile(r"(?i)error|exception|fatal|fail|panic|abort|cannot|unable|critical")
# What any job prints as it runs, or as it dies of whatever cause.
_ROUTINE = re.compile(
    r"(?i)^\W*$|\bloss\b\W+\d|^\W*(?:step|iter\w*|epoch)\W+\d+\W*$|\bsrun:|\bslurmstepd"
    r"|exit(?:ed with)?(?: exit)? ?(?:code|status)|ChildFailedError|elastic|^Traceback|^\s+File \""
)


@dataclass(frozen=True)
class Miss:
    """One error, in the logs of several incidents. `line` and `evidence` are the newest one's."""

    pattern: str
    line: str
    evidence: uuid.UUID
    last_seen: datetime
    # Newest first.
    incidents: list[uuid.UUID]
    # The one that people most often gave it.
    cause: str


def recurring_misses(limit: int = 20) -> list[Miss]:
    """The most frequent first. An error leaves the list once a signature matches it."""
    # These only guess: that an unfamiliar exception is a bug, or from a line's wording.
    guesses = ["", *(one.id for one in (*builtin_signatures(), *topics()) if one.fallback)]
    unrecognised = Q(incident__signature__in=guesses) | Q(incident__cause="unknown")
    logs = Evidence.objects.filter(
        unrecognised,
        kind=Evidence.Kind.LOG,
        incident__status__in=Incident.STANDING,
        incident__kind=Incident.Kind.UNPLANNED,
    ).order_by("-incident__occurred_at", "added_at")
    fields = ("id", "marks", "incident", "incident__cause", "incident__occurred_at")
    groups: dict[str, dict[uuid.UUID, dict[str, Any]]] = defaultdict(dict)
    for log in logs.values(*fields, tail=Right("text", TAIL_CHARACTERS))[:LOGS_READ]:
        if line := telling_line(log["tail"], log["marks"]):
            groups[suggest_pattern(line)].setdefault(log["incident"], {**log, "line": line})

    known = [compile_pattern(one.pattern) for one in enabled_signatures()]
    misses: list[Miss] = []
    for pattern, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        if len(group) < 2 or len(misses) == limit:
            break
        newest = next(iter(group.values()))
        if any(expression.search(newest["line"].encode()) for expression in known):
            continue
        causes = Counter(one["incident__cause"] for one in group.values())
        del causes["unknown"]
        misses.append(
            Miss(
                pattern=pattern,
                line=newest["line"],
                evidence=newest["id"],
                last_seen=newest["incident__occurred_at"],
                incidents=list(group),
                cause=causes.most_common(1)[0][0] if causes else "unknown",
            )
        )
    return misses


def telling_line(text: str, marks: list[dict[str, Any]]) -> str:
    """The line most likely to be the error: one that diagnosis marked, else one near the end."""
    last_first = reversed(text[-TAIL_CHARACTERS:].split("\n"))
    marked, tail = (
        [line[:2000] for line in lines if not _ROUTINE.search(line[:2000])]
        for lines in ([mark["text"] for mark in marks], last_first)
    )
    return next(iter([*marked, *filter(_ERROR.search, tail), *tail]), "")
