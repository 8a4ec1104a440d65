"""Builds a run's timeline from its records, by assigning each second to a bucket."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from trainkeep.reliability._lineage import Lineage
from trainkeep.reliability._mtbf import DAY, burst_starts
from trainkeep.reliability._records import Attempt, Drag, Incident, Save
from trainkeep.reliability._stops import Stop
from trainkeep.reliability._timeline import Label, Span, Timeline

_ABANDONED_AFTER = DAY
_PHASES = ("detection", "localization", "restart", "restart")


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
    # Later spans override earlier ones where they overlap.
    spans = [
        *run.training(),
        *(run.lost_work() if saves_recorded else ()),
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
        for incident in incidents:
            self._place(incident)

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
        return min(self.starts[0], _known(self.attempts[0].queued_at, math.inf))

    def end(self) -> float:
        """Return the end of the timeline.

        For a stopped run that is its stop, unless it failed recently and is still losing time.
        """
        stop = self.stops[-1]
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

    def lost_work(self) -> Iterator[Span]:
        # Until another attempt starts, only a failure is known to have lost anything.
        whole = [stop.planned for stop in self.stops[:-1]] + [not self.stops[-1].failure]
        for number, start, end, by in self.lineage.lost(whole):
            yield Span(start, end, self.stops[by].label("lost_work", self.attempts[number]))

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
            if attempt.training_at is not None:
                ready = min(attempt.training_at, self.stops[number].at)
                yield Span(attempt.started_at, ready, self._getting_ready(number, "restart"))
            yield from self._queue(number, -math.inf)

    def _getting_ready(self, number: int, bucket: str) -> Label:
        attempt, before = self.attempts[number], self.stops[number - 1]
        # Once a planned stop's job is submitted again, it waits like any other.
        if number == 0 or (before.planned and bucket == "queue"):
            return Label(bucket, attempt.id)
        return before.label(bucket, attempt)

    def _queue(self, number: int, not_before: float) -> Iterator[Span]:
        if number < len(self.attempts) and (queued := self.attempts[number].queued_at) is not None:
            start = max(queued, not_before, self.stops[number - 1].at if number else queued)
            yield Span(start, self.starts[number], self._getting_ready(number, "queue"))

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
        return resumed if trained or over > self.stops[number + 1].at else over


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
