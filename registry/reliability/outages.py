"""Reads a fleet's outages and sizes into plain values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter

from django.db.models import BooleanField, ExpressionWrapper, Q, QuerySet
from django.db.models.functions import Coalesce
from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentNode
from registry.reliability import schemas, units
from registry.reliability.observed import describe_coverage, read_observed
from registry.reliability.rows import Seconds, plain_rows
from trainkeep.reliability import DAY, Fault, FleetHistory, Observed, burst_starts
from trainkeep_site.core.text import counted

# With so many failures, the quiet time that is missing before the first is under 5% of it all.
_ENOUGH_TO_HIDE_THE_START = 20
OUTAGE_END = Coalesce("down_until", "cleared_at")


@dataclass(frozen=True)
class Outages:
    """A fleet's history, and the window of it that metrics are wanted for."""

    fleet: Fleet
    history: FleetHistory
    since: float
    until: float
    now: float
    size_known: bool
    coverage: schemas.Coverage
    notes: list[str]

    def dated(self, notes: list[str]) -> schemas.Windowed:
        return {
            "computed_at": units.iso(self.now),
            "since": units.iso(self.since),
            "until": units.iso(self.until),
            **self.coverage,
            "notes": self.notes + notes,
        }


@dataclass(frozen=True)
class FleetRecord:
    """All of a fleet's history, read once for any number of windows."""

    fleet: Fleet
    history: FleetHistory
    now: float
    size_known: bool
    # When the failures occurred that name neither a node nor a run.
    unplaced: Sequence[float] = ()
    # When those occurred that came with their nodes, from a time when it was not observed.
    unobserved: Sequence[float] = ()

    def window(self, since: datetime | None = None, until: datetime | None = None) -> Outages:
        """A window is cut to the time that was observed, as nothing is known of the rest."""
        observed, notes = self.history.observed, []
        low, high = units.window(since, until)
        if spans := observed.within(low, high):
            first, last = spans[0][0], spans[-1][1]
        else:
            first = last = min(self.now, low if since else high)
        asked = (low if since else first, min(high, self.now) if until else last)
        coverage = describe_coverage(observed, *asked)
        if spans and last < high and self.history.faults(last, math.nextafter(last, math.inf)):
            # A window leaves its last instant out, yet the record's last fault must count.
            last = math.nextafter(last, math.inf)
        if not self.size_known:
            notes.append(
                f"The fleet's size is not set, so the {self.history.size.at(last):,} nodes that "
                "records mention stand in for it. That understates the MTBF if there are others."
            )
        if unplaced := sum(low <= at < high for at in self.unplaced):
            notes.append(
                "Left out of the MTBF, for want of a node or a run: "
                f"{counted(unplaced, 'failure')}. Name the nodes, or map their column."
            )
        if unobserved := sum(low <= at < high for at in self.unobserved):
            notes.append(
                f"Left out, as the fleet was not observed then: {counted(unobserved, 'failure')} "
                "of nodes that were moved here. If it was, say so in the fleet's settings."
            )
        if first == last:
            notes.append("There is no recorded history in this window.")
        return Outages(
            self.fleet, self.history, first, last, self.now, self.size_known, coverage, notes
        )


def is_standing(prefix: str = "") -> Q:
    """Matches the incidents, reached through `prefix`, that are part of the metrics at all."""
    # A guard that is not armed only reports, and the job goes on. Corruption is real anyway.
    unarmed = Q(**{f"{prefix}details__has_key": "armed", f"{prefix}details__armed": False})
    corrupting = Q(**{f"{prefix}cause": "sdc"})
    # Put as a negation, or SQLite walks the index of statuses and with it every incident.
    withdrawn = Q(
        **{f"{prefix}status__in": sorted({*Incident.Status.values} - {*Incident.STANDING})}
    )
    return ~withdrawn & (~unarmed | corrupting)


def is_failure(prefix: str = "") -> Q:
    real = Q(**{f"{prefix}kind": Incident.Kind.UNPLANNED, f"{prefix}game_day": False})
    return is_standing(prefix) & real & ~Q(**{f"{prefix}cause": "preemption"})


def read_faults(links: QuerySet[IncidentNode]) -> list[Fault]:
    is_typed_row = Q(incident__source=Incident.Source.IMPORT)
    is_typed_row &= ~Q(incident__details__has_key="imported_from")
    rows = plain_rows(
        links.filter(is_failure("incident__")),
        *("node__name", Seconds("incident__occurred_at"), Seconds(OUTAGE_END), "incident__cause"),
        ExpressionWrapper(Q(incident__details__has_key="repair_unknown"), BooleanField()),
        ExpressionWrapper(is_typed_row, BooleanField()),
    )
    # Sorted in full, so that of two faults at one instant the same one always names the outage.
    rows.sort(key=itemgetter(1, 3, 0))
    return [
        Fault(node, began, None, cause, timed=not is_from_sheet)
        if ended is None
        else Fault(node, began, max(began, ended), cause, timed=not (unknown and ended == began))
        for node, began, ended, cause, unknown, is_from_sheet in rows
    ]


def read_record(fleet: Fleet) -> FleetRecord:
    now = timezone.now().timestamp()
    faults = read_faults(IncidentNode.objects.filter(incident__fleet=fleet))
    stated = [(size.since.timestamp(), size.nodes) for size in fleet.sizes.order_by("since")]
    # The first size also stands for any record that is older.
    sizes = [(-math.inf, stated[0][1] if stated else fleet.nodes.count()), *stated[1:]]
    observed = Observed(read_observed(fleet, now))
    # Any other fault is itself a sign that the fleet was observed.
    unobserved = [
        f.start for f in faults if f.start <= now and not observed.holds(f.start, f.start)
    ]
    left_out = set(unobserved)
    history = FleetHistory((f for f in faults if f.start not in left_out), sizes, observed.spans)
    unplaced = Incident.objects.filter(is_failure(), fleet=fleet, run=None, node_links=None)
    times = [at for (at,) in plain_rows(unplaced, Seconds("occurred_at"))]
    return FleetRecord(fleet, history, now, bool(stated), times, unobserved)


def read_outages(
    fleet: Fleet, since: datetime | None = None, until: datetime | None = None
) -> Outages:
    return read_record(fleet).window(since, until)


def carried_exposure(outages: Outages) -> tuple[float, list[str]]:
    """The window's exposure, or none with the reason, where it could not carry an estimate."""
    history, since, until = outages.history, outages.since, outages.until
    exposure = history.exposure(since, until)
    starts = [outage.start for outage in history.started(since, until)]
    if since == until:
        return 0.0, []
    if exposure < DAY:
        return 0.0, ["Less than one node-day was observed, which is too little for an MTBF."]
    # Such a window exists only because of that failure, so its length says nothing of the rate.
    if not (starts and starts[0] - since < 0.001 and since in dict(history.observed.spans)):
        return exposure, []
    begins = "The record begins with a failure"
    advice = "Say in the fleet's settings when it was first observed."
    if len(burst_starts(starts)) == 1 or history.observed.seconds(since, until) < DAY:
        return 0.0, [f"{begins} and holds little else, so there is no MTBF. {advice}"]
    if len(starts) < _ENOUGH_TO_HIDE_THE_START:
        return exposure, [f"{begins}, which understates the MTBF. {advice}"]
    return exposure, []
