"""When a fleet was observed: the spans that sources state, and what its other records show."""

import math
from dataclasses import dataclass

from django.db.models import BooleanField, ExpressionWrapper, Q

from kb.fleet.placement import MOVED_FROM
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from registry.models.attempt import Attempt
from registry.reliability import schemas, units
from registry.reliability.rows import Seconds, plain_rows
from trainkeep.reliability import DAY, Observed, Stretch, join_stretches

# No real fleet goes so long without a fault or a job, so a longer silence is a gap in the record.
_SILENCE_NODE_DAYS = 5_000
_SILENCE_DAYS = (7, 90)
MOST_LISTED = 200


@dataclass(frozen=True)
class _Signs:
    """Records that lie in no stated span, each of which shows that somebody was looking."""

    live: list[Stretch]
    imported: list[Stretch]


def _longest_silence(nodes: int) -> float:
    shortest, longest = _SILENCE_DAYS
    return min(max(_SILENCE_NODE_DAYS / max(nodes, 1), shortest), longest) * DAY


def read_observed(fleet: Fleet, now: float) -> list[Stretch]:
    """Stated spans count as they are. Other records count with the short silences between them.

    Only what was reported live, and lately, shows that the fleet is still being observed.
    """
    rows = plain_rows(fleet.spans.all(), Seconds("since"), Seconds("until"))
    stated = join_stretches((since, now if until is None else until) for since, until in rows)
    sizes = list(fleet.sizes.order_by("since"))
    nodes = sizes[-1].nodes if sizes else fleet.nodes.count()
    signs, silence = _signs(fleet, Observed(stated), now), _longest_silence(nodes)
    live = signs.live
    if not stated and not signs.imported:
        began = (sizes[0].since if sizes else fleet.created_at).timestamp()
        live = [*live, (began, began)]
    if live and max(end for _, end in live) >= now - silence:
        live = [*live, (now, now)]
    spans = [*stated, *join_stretches([*live, *signs.imported], silence)]
    return join_stretches((start, min(end, now)) for start, end in spans if start <= now)


def _signs(fleet: Fleet, stated: Observed, now: float) -> _Signs:
    is_imported = Q(received_at=None, environment__has_key="imported_from")
    attempts = plain_rows(
        Attempt.objects.filter(run__fleet=fleet, implicit=False),
        *(Seconds("started_at"), Seconds("ended_at"), Seconds("last_seen_at")),
        ExpressionWrapper(is_imported, BooleanField()),
    )
    # Dismissed ones too: a false alarm still shows that the fleet was being watched.
    incidents = plain_rows(
        Incident.objects.filter(fleet=fleet).exclude(details__has_key=MOVED_FROM),
        *(Seconds("occurred_at"), Seconds("recovered_at")),
        ExpressionWrapper(Q(source=Incident.Source.IMPORT), BooleanField()),
    )
    found = [(start, max(start, end or seen or now), old) for start, end, seen, old in attempts]
    found += [(at, at, old) for at, _, old in incidents]
    found += [(at, at, old) for _, at, old in incidents if at and not old]
    signs = _Signs([], [])
    for start, end, old in found:
        if not stated.holds(start, end):
            (signs.imported if old else signs.live).append((start, end))
    return signs


def describe_coverage(observed: Observed, since: float, until: float) -> schemas.Coverage:
    """Of a window whose open ends have been closed, at the record's ends or at the present."""
    gaps = [gap for gap in observed.gaps(since, until) if gap[1] - gap[0] >= 1]
    return {
        "observed_days": observed.seconds(since, until) / DAY,
        "observed": _listed(observed.within(since, until)),
        "gaps": _listed(gaps),
    }


def _listed(stretches: list[Stretch]) -> list[schemas.Stretch]:
    return [
        {"since": units.iso(start), "until": units.iso(end), "days": (end - start) / DAY}
        for start, end in stretches[-MOST_LISTED:]
        if math.isfinite(end - start)
    ]
