"""Builds a run's timeline from its records, by assigning each second to a bucket."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter, itemgetter

from trainkeep.reliability._lineage import Lineage
from trainkeep.reliability._mtbf import DAY, burst_starts
from trainkeep.reliability._records import Attempt, Drag, Incident, Save
from trainkeep.reliability._stops import Stop
from trainkeep.reliability._timeline import Label, Span, Timeline

_ABANDONED_AFTER = DAY
_PHASES = ("detection", "localization", "restart", "restart")
_saved_at = attrgetter("at")


def run_timeline(
    attempts: Iterable[Attempt],
    saves: Iterable[Save] = (),
    incidents: Iterable[Incident] = (),
    drags: Iterable[Drag] = (),
    *,
    now: float,
    saves_recorded: bool = True,
) -> Timeline:
    """Account for a run from its submission to its end, or to `now` while it goes on.

    Pass `saves_recorded=False` where the records say nothing of checkpoints (a scheduler's, for
    instance): lost work is then unknown, and none is booked.
    """
    ordered = sorted((a for a in attempts if a.started_at <= now), key=lambda a: a.started_at)
    if not ordered:
        return Timeline(now, now, [])
    saved = list(saves)
    logged = sorted((i for i in incidents if i.began <= now), key=lambda i: i.began)
    run = _Run(ordered, saved, logged, now)
    if (silent_since := run.abandoned_at()) is not None:
        ordered[-1] = ordered[-1]._replace(ended_at=silent_since, reason="lost")
        run = _Run(ordered, saved, logged, now)
    if saves_recorded:
        run.find_rollbacks()
    # Later spans override earlier ones where they overlap.
    spans = [
        *run.training(),
        *run.silence(),
        *run.lost_work,
        *run.saving(),
        *run.waiting(),
        *run.standing_still(),
        *run.recovering(),
        *run.planned,
    ]
    return Timeline(run.start(), run.end(), spans, list(drags), run.interruptions())


class _Run:
    def __init__(
        self, attempts: list[Attempt], saves: list[Save], incidents: list[Incident], now: float
    ) -> None:
        self.attempts, self.now = attempts, now
        self.starts = [attempt.started_at for attempt in attempts]
        self.numbers = {attempt.id: number for number, attempt in enumerate(attempts)}
        self.stops: list[Stop] = []
        for attempt, resumed in zip(attempts, [*self.starts[1:], math.inf], strict=True):
            ended = max(attempt.started_at, _known(attempt.ended_at, math.inf))
            self.stops.append(Stop(attempt, min(ended, resumed, now), resumed))
        self.lineage = Lineage(attempts, [stop.at for stop in self.stops], saves)
        self.planned: list[Span] = []
        # Incidents that stalled an attempt without ending it, each with the attempt's number and
        # the stall's end.
        self.stalls: list[tuple[Incident, int, float]] = []
        self.lost_work: list[Span] = []
        self._faults = {incident.id: incident for incident in incidents if not incident.planned}
        for incident in incidents:
            if not incident.outside:
                self._place(incident)
            elif (number := self.numbers.get(incident.attempt or "")) is not None:
                stop = self.stops[number]
                stop.consider(
                    incident, bool(self.lineage.last_save(number, incident.began, stop.at))
                )

    def _place(self, incident: Incident) -> None:
        """Decide whether an incident ended an attempt, paused one, or never touched the job."""
        began, over = incident.began, incident.over_at
        number = self.numbers.get(incident.attempt or "", bisect_left(self.starts, began) - 1)
        stop = self.stops[max(0, number)]
        if incident.planned and incident.halts:
            # A planned stop is what its times say, wherever the attempts begin and end.
            end = _known(over, stop.resumed_at if began >= stop.at else began)
            self.planned.append(Span(began, end, Label("planned", stop.attempt.id, incident.id)))
        saved_since = self.lineage.last_save(max(0, number), began, stop.at) is not None
        if number < 0 or stop.consider(incident, saved_since):
            return
        if incident.planned or not incident.halts:
            return
        # Of open incidents, only a hang is evidence that a live attempt stands still.
        hanging = incident.cause == "hang" and stop.attempt.ended_at is None
        end = min(_known(over, math.inf if hanging else began), stop.at)
        if began < end and self.lineage.last_save(number, began, end) is None:
            self.stalls.append((incident, number, end))

    def abandoned_at(self) -> float | None:
        """When the last attempt fell silent, if that was long ago and nobody has ended it."""
        for incident, number, end in self.stalls:
            silent = self.attempts[number].ended_at is None and incident.over_at is None
            if silent and end == self.now and incident.began < self.now - _ABANDONED_AFTER:
                return incident.began
        return None

    def start(self) -> float:
        return min(self._allocated(0), _known(self.attempts[0].queued_at, math.inf))

    def end(self) -> float:
        """Return the end of the timeline.

        For a stopped run that is its stop, unless it failed recently and is still losing time.
        """
        stop = self.stops[-1]
        if stop.attempt.ended_at is None and not any(end == self.now for _, _, end in self.stalls):
            # What it has done since its last sign of life is not known yet.
            return min(self.now, self._last_sign(len(self.stops) - 1))
        abandoned = stop.at + _ABANDONED_AFTER
        recovered = stop.incident is not None and stop.incident.recovered_at is not None
        if stop.failure and not recovered and self.now < abandoned:
            return self.now
        noted = [time for time in stop.incident.times if time < abandoned] if stop.incident else []
        return min(self.now, max([stop.at, *noted]))

    def interruptions(self) -> list[tuple[float, str]]:
        stalls = {incident.began: incident.cause for incident, _, _ in reversed(self.stalls)}
        return [
            *((stop.at, stop.cause) for stop in self.stops if stop.failure),
            *((at, stalls[at]) for at in burst_starts(stalls)),
        ]

    def training(self) -> Iterator[Span]:
        for stop in self.stops:
            yield Span(stop.attempt.started_at, stop.at, Label("productive", stop.attempt.id))

    def silence(self) -> Iterator[Span]:
        """From each attempt's last sign of life to its end. Finishing is a sign of life."""
        for number, stop in enumerate(self.stops):
            if stop.attempt.reason != "completed" and (since := self._last_sign(number)) < stop.at:
                yield Span(since, stop.at, stop.label("detection", stop.attempt))

    def _last_sign(self, number: int) -> float:
        """An attempt that sends no heartbeats is taken to be alive for as long as it lasts."""
        attempt, saves = self.attempts[number], self.lineage.saves[number]
        seen = _known(attempt.last_seen_at, math.inf)
        return max(seen, attempt.started_at, saves[-1].at if saves else seen)

    def _allocated(self, number: int) -> float:
        """When the attempt began to hold its nodes."""
        start = min(self.starts[number], _known(self.attempts[number].allocated_at, math.inf))
        return max(start, self.stops[number - 1].at) if number else start

    def find_rollbacks(self) -> None:
        """Work out which training was thrown away, and for what fault, however the job stopped."""
        whole = [
            stop.planned and not self.lineage.went_back(number)
            for number, stop in enumerate(self.stops[:-1])
        ]
        # Until another attempt starts, only a failure is known to have lost anything.
        lost = self.lineage.lost([*whole, not self.stops[-1].failure])
        for by, group in groupby(lost, key=itemgetter(3)):
            stop, parts = self.stops[by], [part[:3] for part in group]
            skipped = [save for part in parts for save in self.lineage.saves_in(*part)]
            fault = self._fault_behind(skipped)
            if fault and stop.incident is None and stop.attempt.reason == "cancelled":
                stop.incident = fault._replace(halts=False)
            damaged = bool(skipped) and not any(s.usable or s.spoiled_by for s in skipped)
            for number, start, end in parts:
                label = stop.label("lost_work", self.attempts[number])
                if fault:
                    label = Label("lost_work", label.attempt, fault.id, fault.cause)
                elif damaged and not stop.failure:
                    label = Label("lost_work", label.attempt, None, "checkpoint")
                self.lost_work.append(Span(start, end, label))

    def _fault_behind(self, skipped: list[Save]) -> Incident | None:
        """The real incident that taints the oldest of the saves that a restart passed over."""
        names = (save.spoiled_by or "" for save in sorted(skipped, key=_saved_at))
        return next((self._faults[name] for name in names if name in self._faults), None)

    def saving(self) -> Iterator[Span]:
        for stop, saves in zip(self.stops, self.lineage.saves, strict=True):
            label, started = Label("saving", stop.attempt.id), stop.attempt.started_at
            for save in saves:
                if save.blocking > 0:
                    yield Span(max(started, save.at - save.blocking), min(save.at, stop.at), label)

    def waiting(self) -> Iterator[Span]:
        """The gaps between attempts, and each attempt's queueing and start-up."""
        for stop in self.stops:
            bucket = "queue" if stop.requeued else "restart"
            yield Span(stop.at, stop.resumed_at, stop.label(bucket, stop.attempt))
        for number, attempt in enumerate(self.attempts):
            ready = max(attempt.started_at, _known(attempt.training_at, -math.inf))
            ready = min(ready, self.stops[number].at)
            if (allocated := self._allocated(number)) < ready:
                yield Span(allocated, ready, self._getting_ready(number, "restart"))
            yield from self._queue(number, -math.inf)

    def _getting_ready(self, number: int, bucket: str) -> Label:
        attempt, before = self.attempts[number], self.stops[number - 1]
        # Once a planned stop's job is submitted again, it waits and starts up like any other.
        if number == 0 or before.planned:
            return Label(bucket, attempt.id)
        return before.label(bucket, attempt)

    def _queue(self, number: int, not_before: float) -> Iterator[Span]:
        if number < len(self.attempts) and (queued := self.attempts[number].queued_at) is not None:
            start = max(queued, not_before, self.stops[number - 1].at if number else queued)
            if start < (allocated := self._allocated(number)):
                yield Span(start, allocated, self._getting_ready(number, "queue"))

    def standing_still(self) -> Iterator[Span]:
        for incident, number, end in reversed(self.stalls):
            found = incident.localized_at is not None or incident.over_at is not None
            under_way = "detection" if incident.detected_at is None else "localization"
            last = "restart" if found else under_way
            yield from _phases(incident, self.attempts[number], incident.began, end, last)

    def recovering(self) -> Iterator[Span]:
        """The phases of the incidents that ended attempts."""
        for number, stop in enumerate(self.stops):
            incident = stop.incident
            if incident is None or stop.planned or not incident.halts:
                continue
            # A save shows that the job was still training, whatever had already gone wrong.
            save = self.lineage.last_save(number, incident.began, stop.at)
            start = max(self.starts[number], save.at if save else min(incident.began, stop.at))
            if incident.detected_at is None:
                # The job's death counts as detection of the fault.
                later = incident._replace(occurred_at=None).began
                incident = incident._replace(detected_at=min(stop.at, later))
            end = self._training_again(number, incident.over_at)
            last = "queue" if stop.requeued else "restart"
            yield from _phases(incident, stop.attempt, start, end, last)
            diagnosed = _known(incident.localized_at, _known(incident.detected_at, start))
            yield from self._queue(number + 1, diagnosed)

    def _training_again(self, number: int, over: float | None) -> float:
        """Return when the job was training again.

        An incident may stay open much longer, until its node is repaired.
        """
        resumed = self.stops[number].resumed_at
        if over is None or over <= resumed or self.attempts[number + 1].training_at is not None:
            return resumed
        trained = self.lineage.last_save(number + 1, resumed, over)
        return resumed if trained or over >= self.stops[number + 1].at else over


def _phases(
    incident: Incident, attempt: Attempt, start: float, end: float, last: str
) -> Iterator[Span]:
    """Split a span into phases.

    Time before a known timestamp belongs to the phase that the timestamp ends, and the rest to
    `last`.
    """
    stamps = (
        incident.detected_at,
        incident.localized_at,
        incident.restarted_at,
        incident.recovered_at,
    )
    for bucket, stamp in (*zip(_PHASES, stamps, strict=True), (last, end)):
        if stamp is not None and start < (until := min(stamp, end)):
            yield Span(start, until, Label(bucket, attempt.id, incident.id, incident.cause))
            start = until


def _known(value: float | None, otherwise: float) -> float:
    return otherwise if value is None else value
