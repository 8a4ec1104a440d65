"""A simulated cluster: which steps ran on which node and when, and what was really broken.

This is the oracle. It knows nothing of windows, reports or clocks: a state is bad if any of the
training that led to it ran while its attempt, or one of its nodes, was at fault.
"""

import random
import uuid
from dataclasses import dataclass, field

MINUTE, HOUR, DAY = 60, 3_600, 86_400
NEVER = float("inf")
NODES = [1, 2, 3, 4]
# The one run whose trainer reports no attempts. It has a node to itself.
SILENT_RUN, ITS_NODE = 3, 9
# Files are only ever copied into this run.
MOVED_RUN = 4


@dataclass(eq=False)
class Attempt:
    id: uuid.UUID
    run: int
    nodes: list[int]
    start: float
    end: float
    parent: "Save | None"
    weights_only: bool = False
    # None if it was killed, and told nobody.
    reason: str | None = None
    # How far ahead its nodes' clocks are.
    skew: float = 0
    saves: list["Save"] = field(default_factory=list)


@dataclass(eq=False)
class Save:
    id: uuid.UUID
    attempt: Attempt
    step: int
    at: float
    # The state that its training went on from, and when that training began.
    previous: "Save | None"
    trained_since: float
    base: "Save | None" = None
    overwritten_at: float = NEVER


@dataclass(eq=False)
class Copy:
    id: uuid.UUID
    of: Save
    run: int
    at: float


@dataclass(eq=False)
class Fault:
    """From `since` until `until`, the attempt or the node computes wrongly."""

    id: uuid.UUID
    since: float
    until: float
    noticed_at: float
    attempt: Attempt | None = None
    node: int | None = None
    # The attempt in which it showed, which may have inherited it.
    seen_in: Attempt | None = None
    # It never happened: whoever reports it is mistaken.
    imagined: bool = False

    def spoils(self, save):
        is_hit = save.attempt is self.attempt or self.node in save.attempt.nodes
        return is_hit and save.trained_since < self.until and self.since < save.at


def is_bad(save, faults):
    while save:
        if any(fault.spoils(save) for fault in faults):
            return True
        save = save.previous
    return False


class World:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.attempts, self.saves, self.copies, self.faults = [], [], [], []
        # These runs save to one place again and again, like last.ckpt.
        self.in_place = {run for run in (1, 2) if chance.random() < 0.15}
        for _ in range(chance.randint(1, 4)):
            self._train(chance.choice([1, 1, 2]))
        sound_nodes = list(NODES)
        for _ in range(chance.choice([0, 1, 1, 1, 2])):
            self._break_something(sound_nodes)
        if chance.random() < 0.15:
            self._train_in_silence()
        for _ in range(chance.choice([0, 0, 1, 2]) if self.saves else 0):
            self._copy(chance.choice(self.saves))
        times = [each.end for each in self.attempts] + [each.at for each in self.copies]
        self.end = max(times) + HOUR

    @property
    def real_faults(self):
        return [fault for fault in self.faults if not fault.imagined]

    def new_id(self):
        return uuid.UUID(int=self.chance.getrandbits(128), version=4)

    def lineage(self, run, known=None):
        """The states that the run's training has passed through, newest first."""
        for attempt in reversed(self.attempts):
            saves = [each for each in attempt.saves if known is None or each.id in known]
            is_known = known is None or attempt.id in known or saves
            if attempt.run == run and is_known and (saves or attempt.parent):
                break
        else:
            return
        save = saves[-1] if saves else None if attempt.weights_only else attempt.parent
        while save:
            if known is None or save.id in known:
                yield save
            took_weights_only = save is save.attempt.saves[0] and save.attempt.weights_only
            save = None if took_weights_only else save.previous

    def is_on_disk(self, save):
        copied = any(each.of is save and each.run == save.attempt.run for each in self.copies)
        return save.overwritten_at == NEVER or copied

    def resume_point(self, run):
        """The newest good state that the run can still load."""
        if run == MOVED_RUN:
            copied = {each.of for each in self.copies if each.run == run}
            states = sorted(copied, key=lambda each: each.at, reverse=True)
        else:
            states = filter(self.is_on_disk, self.lineage(run))
        return next((each for each in states if not is_bad(each, self.real_faults)), None)

    def _train(self, run):
        chance = self.chance
        busy_until = max((each.end for each in self.attempts if each.run == run), default=0)
        latest = max([busy_until, *(each.start for each in self.attempts)])
        pause = 60 * DAY if chance.random() < 0.25 else chance.randrange(3) * HOUR
        # The runs are out of step, so that no fault begins just as the other run saves.
        start = (latest // HOUR + 1) * HOUR + pause + (450 if run == 2 else 0)
        parent, weights_only = self._choose_parent(run, start)
        if chance.random() < 0.2:
            # It dies within a minute, on a fast clock, and the next one starts straight away.
            brief = self._attempt(run, start, start + 40, parent, weights_only, 2 * MINUTE)
            self._save(brief, start + 20, steps=3)
            if chance.random() < 0.7 or run in self.in_place:
                parent, weights_only = brief.saves[0], False
            start, skew = start + MINUTE, 0
            count = chance.randint(0 if parent is brief.saves[0] else 1, 5)
        else:
            count, skew = chance.randint(0, 6), chance.choice([0, 0, 2 * MINUTE, -2 * MINUTE])
        end = start + count * HOUR + 30 * MINUTE
        attempt = self._attempt(run, start, end, parent, weights_only, skew)
        for index in range(count):
            self._save(attempt, start + (index + 1) * HOUR)

    def _choose_parent(self, run, start):
        chance = self.chance
        loadable = [each for each in self.saves if each.at < start < each.overwritten_at]
        own = [each for each in loadable if each.attempt.run == run]
        if own and chance.random() < 0.6:
            return own[-1], False
        if loadable and chance.random() < 0.8:
            parent = chance.choice(loadable)
            return parent, parent.attempt.run != run and chance.random() < 0.4
        return None, False

    def _attempt(self, run, start, end, parent, weights_only=False, skew=0):
        nodes = [ITS_NODE] if run == SILENT_RUN else self.chance.sample(NODES, 2)
        reason = self.chance.choice([None, None, "failed", "time_limit", "completed"])
        attempt = Attempt(self.new_id(), run, nodes, start, end, parent, weights_only, reason, skew)
        self.attempts.append(attempt)
        return attempt

    def _save(self, attempt, at, steps=100):
        own = attempt.saves[-1] if attempt.saves else None
        previous = own or attempt.parent
        step = previous.step if own or (previous and not attempt.weights_only) else 0
        since = own.at if own else attempt.start
        save = Save(self.new_id(), attempt, step + steps, at, previous, since)
        if attempt.run in self.in_place:
            for each in self.saves:
                if each.attempt.run == attempt.run:
                    each.overwritten_at = min(each.overwritten_at, at)
        elif own and self.chance.random() < 0.2:
            save.base = own.base or own
        attempt.saves.append(save)
        self.saves.append(save)

    def _moment_in(self, attempt, after=0):
        """Far enough from its saves, its start and its end that no clock leaves it in doubt."""
        moments = range(int(attempt.start) + 15 * MINUTE, int(attempt.end), 30 * MINUTE)
        return self.chance.choice([each for each in moments if each >= after])

    def _break_something(self, sound_nodes):
        chance = self.chance
        lasting = [each for each in self.attempts if each.end - each.start > MINUTE]
        attempt = chance.choice([*lasting, lasting[-1]])
        crowded = any(0 < attempt.start - each.start <= MINUTE for each in self.attempts)
        from_start = chance.random() < 0.4 and not crowded
        since = attempt.start if from_start else self._moment_in(attempt)
        noticed_at = self._moment_in(attempt, after=since)
        until = chance.choice([NEVER, noticed_at + MINUTE])
        fault = Fault(self.new_id(), since, until, noticed_at, seen_in=attempt)
        fault.imagined = chance.random() < 0.2
        nodes = [node for node in attempt.nodes if node in sound_nodes]
        if nodes and chance.random() < 0.5:
            fault.node = chance.choice(nodes)
            sound_nodes.remove(fault.node)
            fault.until += chance.choice([0, HOUR, 3 * HOUR])
        else:
            fault.attempt = attempt
            heirs = [
                each
                for each in self.attempts
                if each.run == attempt.run
                and each.parent in attempt.saves
                and fault.spoils(each.parent)
                and each.end - each.start > MINUTE
            ]
            if heirs and since > attempt.start and chance.random() < 0.5:
                fault.seen_in, fault.until = heirs[0], NEVER
                fault.noticed_at = self._moment_in(heirs[0])
        self.faults.append(fault)

    def _train_in_silence(self):
        chance = self.chance
        first = self._attempt(SILENT_RUN, HOUR, 4.5 * HOUR, None)
        for hour in (2, 3, 4):
            self._save(first, hour * HOUR)
        since = self._moment_in(first)
        noticed_at = self._moment_in(first, after=since)
        until = chance.choice([NEVER, noticed_at + MINUTE])
        fault = Fault(self.new_id(), since, until, noticed_at, attempt=first, seen_in=first)
        self.faults.append(fault)
        good = [each for each in first.saves if not is_bad(each, [fault])]
        if good and len(good) < 3 and chance.random() < 0.7:
            second = self._attempt(SILENT_RUN, 5 * HOUR, 7.5 * HOUR, good[-1])
            for hour in (6, 7):
                self._save(second, hour * HOUR)

    def _copy(self, save):
        at = min(save.at + self.chance.randrange(8) * HOUR + 20 * MINUTE, save.overwritten_at - 1)
        # The run that files are moved to has one source, as a real one would.
        may_move = save.attempt is self.attempts[0]
        run = MOVED_RUN if may_move and self.chance.random() < 0.5 else save.attempt.run
        if not save.base:
            self.copies.append(Copy(self.new_id(), save, run, at))
