"""Files new alerts. The first of a fault is reported in full, and those like it are only added."""

from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import timedelta
from itertools import islice, takewhile

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb import incidents
from kb.alerts.reading import Firing
from kb.fleet.inventory import DEFAULT_FLEET
from kb.fleet.node_state import MANY_NODES
from kb.incidents import spreading
from kb.incidents.nearby import run_on, runs_by_node
from kb.incidents.reports import JOIN_WINDOW
from kb.models.alert import Alert
from kb.models.fleet import Fleet
from kb.models.incident import Incident, IncidentReport, Spread
from kb.models.run import Run
from trainkeep.causes import HARDWARE_CAUSES, TAINTING_CAUSES

# Alerts of one name that blame no node are one fault, if they start this close together.
_TOGETHER = timedelta(minutes=5)


class Filing:
    def __init__(self, fleet: str | None, actor: str) -> None:
        self._fleet, self._actor = fleet, actor
        # Why an alert could not be filed, by its key.
        self.refused: dict[str, str] = {}

    def in_order(self, firings: Iterable[Firing], *, known: set[str]) -> deque[Firing]:
        """The new ones, with those of one fault side by side and in order of time."""
        new = {one.key: one for one in firings if one.key not in known}.values()
        places: dict[tuple[str, ...], int] = {}
        for one in new:
            places.setdefault(self._likeness(one), len(places))
        return deque(sorted(new, key=lambda one: (places[self._likeness(one)], one.occurred_at)))

    def file_next(self, waiting: deque[Firing], most: int) -> None:
        """File the first that waits, and up to `most` of the same fault. Needs the history lock."""
        first = waiting[0]
        if _fault(first) and _blames(first):
            alike = self._alike(waiting, most, spreading.TOGETHER)
            spread = self._spread_of(first)
            if spread is None and len({one.host for one in alike}) >= MANY_NODES:
                incident = self._report(waiting.popleft())
                alike = alike[1:]
                if incident:
                    spread = spreading.begin_spread(incident, _fault(first), first.occurred_at)
                if spread is None:
                    return
            if spread:
                self._add(spread.incident, [waiting.popleft() for _ in alike], spread)
                return
        if _blames(first) or first.cause in TAINTING_CAUSES:
            self._report(waiting.popleft())
        else:
            self._file_sightings([waiting.popleft() for _ in self._alike(waiting, most, _TOGETHER)])

    def _file_sightings(self, firings: list[Firing]) -> None:
        """Alerts of one name that blame no node make one incident for each run that saw them."""
        runs = runs_by_node([one.host for one in firings], firings[0].occurred_at)
        by_run = defaultdict(list)
        for one in firings:
            by_run[runs.get(one.host)].append(one)
        for first, *rest in by_run.values():
            if incident := self._report(first):
                self._add(incident, rest)
            else:
                self.refused |= dict.fromkeys((one.key for one in rest), self.refused[first.key])

    def _likeness(self, firing: Firing) -> tuple[str, ...]:
        fault = (_blames(firing) and _fault(firing)) or f"{firing.cause}:{firing.name}"
        fleet = self._fleet_of(firing) or DEFAULT_FLEET
        return fault, str(_blames(firing)), fleet, firing.labels.get("run", "")

    def _fleet_of(self, firing: Firing) -> str | None:
        return firing.labels.get("fleet") or self._fleet or firing.host_fleet

    def _alike(self, waiting: deque[Firing], most: int, within: timedelta) -> list[Firing]:
        likeness, until = self._likeness(waiting[0]), waiting[0].occurred_at + within
        return list(
            takewhile(
                lambda one: one.occurred_at <= until and self._likeness(one) == likeness,
                islice(waiting, most),
            )
        )

    def _spread_of(self, firing: Firing) -> Spread | None:
        run = _named_run(firing)
        named = Fleet.objects.filter(name=self._fleet_of(firing) or DEFAULT_FLEET)
        fleet = run.fleet if run else named.first()
        spread = fleet and spreading.spread_at(_fault(firing), fleet.id, firing.occurred_at)
        return spread if spread and (run is None or spread.incident.run == run) else None

    def _sibling(self, firing: Firing) -> Alert | None:
        return Alert.objects.filter(
            name=firing.name,
            started_at__range=(firing.started_at - _TOGETHER, firing.started_at + _TOGETHER),
            incident__status=Incident.Status.OPEN,
            incident__run=None,
            incident__cause=firing.cause,
            incident__fleet__name=self._fleet_of(firing) or DEFAULT_FLEET,
        ).first()

    def _report(self, firing: Firing) -> Incident | None:
        # Asked again under the lock, since two Alertmanagers send each alert at the same time.
        if alert := Alert.objects.filter(key=firing.key).first():
            return alert.incident.merged_into or alert.incident
        try:
            with transaction.atomic():
                incident = self._incident_for(firing)
                _alert(firing, incident).save(force_insert=True)
        except ValidationError as error:
            self.refused[firing.key] = " ".join(error.messages)
            return None
        return incident

    def _add(self, incident: Incident, firings: list[Firing], spread: Spread | None = None) -> None:
        Alert.objects.bulk_create((_alert(one, incident) for one in firings), ignore_conflicts=True)
        if spread:
            source = Incident.Source.ALERT
            IncidentReport.objects.bulk_create(
                (IncidentReport(key=one.key, incident=incident, source=source) for one in firings),
                ignore_conflicts=True,
            )
            hosts, times = zip(*((one.host, one.occurred_at) for one in firings), strict=True)
            spreading.widen(spread, hosts, times, actor=self._actor)

    def _incident_for(self, firing: Firing) -> Incident:
        run = _named_run(firing)
        if firing.host and not _blames(firing) and not run:
            run = run_on([firing.host], firing.occurred_at)
        if not _blames(firing) and not run and (sibling := self._sibling(firing)):
            return sibling.incident
        now, started_at = timezone.now(), firing.started_at
        # After this time, the alert is a repeat of one that people were notified of long ago.
        prompt = started_at <= now <= started_at + JOIN_WINDOW and not firing.resolved_at
        return incidents.report_fault(
            key=firing.key,
            source=Incident.Source.ALERT,
            actor=self._actor,
            title=firing.title,
            cause=firing.cause,
            signature=firing.signature,
            advice=firing.advice,
            nodes=[firing.host] if _blames(firing) else [],
            run=run,
            fleet=None if run else self._fleet_of(firing),
            occurred_at=firing.occurred_at,
            detected_at=now if prompt else started_at,
            details=firing.details,
        )[0]


def _blames(firing: Firing) -> bool:
    """An idle GPU or a slow mount is seen on a node, and is not that node's failure."""
    return bool(firing.host) and firing.cause in HARDWARE_CAUSES | {"unknown"}


def _named_run(firing: Firing) -> Run | None:
    name = firing.labels.get("run")
    return Run.objects.filter(name=name).first() if name else None


def _fault(firing: Firing) -> str:
    return spreading.fault_named(firing.cause, firing.details)


def _alert(firing: Firing, incident: Incident) -> Alert:
    return Alert(
        key=firing.key,
        incident=incident,
        name=firing.name,
        host=firing.host,
        labels=firing.labels,
        started_at=firing.started_at,
        ends_fault=firing.ends_fault,
    )
