"""A fleet's runs within one period, worked out on the spot."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property

from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from kb.models.fleet import Fleet
from registry.models.attempt import Attempt
from registry.reliability import schemas, units
from registry.reliability.ettr import describe_fleet
from registry.reliability.run_records import RunRecords, read_runs
from registry.reliability.tally import SLIDING_DAYS, Tally, tally_run
from trainkeep.reliability import Timeline

# The sliding windows reach back from a period's end, and a failed run loses time for a day more.
_REACH = timedelta(days=max(SLIDING_DAYS) + 1)


@dataclass(frozen=True)
class PeriodRun:
    records: RunRecords
    timeline: Timeline
    tally: Tally


@dataclass(frozen=True)
class PeriodRuns:
    fleet: Fleet
    since: datetime | None
    until: datetime | None
    now: float
    # It may hold runs that lie just outside the period, whose tallies are then empty.
    read: list[tuple[RunRecords, Timeline]]

    def over(self, since: datetime | None, until: datetime | None) -> "PeriodRuns":
        """The same runs, within a part of the period."""
        return replace(self, since=since, until=until)

    @cached_property
    def tallied(self) -> list[PeriodRun]:
        window = units.window(self.since, self.until)
        return [
            PeriodRun(records, timeline, tally_run(records, timeline, *window, self.now))
            for records, timeline in self.read
        ]

    @property
    def active(self) -> list[PeriodRun]:
        return [run for run in self.tallied if "span" in run.tally]

    @cached_property
    def ettr(self) -> schemas.FleetEttr:
        tallies = {run.records.run.name: run.tally for run in self.tallied}
        return describe_fleet(self.fleet, tallies, self.now)


def read_period_runs(fleet: Fleet, since: datetime | None, until: datetime | None) -> PeriodRuns:
    now, runs = timezone.now().timestamp(), fleet.runs.filter(game_day=False)
    attempts = Attempt.objects.filter(run=OuterRef("pk"))
    if since:
        runs = runs.filter(Exists(attempts.exclude(ended_at__lt=since - _REACH)))
    if until:
        begun = Q(started_at__lte=until) | Q(queued_at__lte=until) | Q(allocated_at__lte=until)
        runs = runs.filter(Exists(attempts.filter(begun)))
    read = [(records, records.timeline(now)) for records in read_runs(list(runs))]
    return PeriodRuns(fleet, since, until, now, read)
