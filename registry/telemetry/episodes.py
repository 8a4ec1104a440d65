"""Stretches in which a job went on but lost time, to a slow node or to waiting for data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from registry.telemetry.rounds import Round
from trainkeep.reliability.stragglers import ROUNDS, Straggler, find_stragglers, usual_time

DATA_WAIT_SHARE = 0.1
# Fetching a batch that is ready takes about this long, however short the step.
_LEAST_WAIT_SECONDS = 0.002
# The longer look finds stalls that are rare but long, such as one at every new shard.
_LONG_LOOK_ROUNDS = 40
# An episode ends only after this much quiet, so that a fault that comes and goes is one incident.
_QUIET_SECONDS = 60
# More slow nodes than this at once is uneven work, such as a heavy pipeline stage, not a fault.
_MOST_NODES, _MOST_NODES_SHARE = 2, 0.05
_STALL = "dataloader"


class Episode(TypedDict):
    cause: str
    node: str
    ranks: list[int]
    step: int
    began: float
    detected: float
    # The end of the last round that lost time. `lost` and `total` are step time up to then.
    last: float
    lost: float
    total: float
    # Step time since then, which counts if the fault comes back.
    since_last: float
    waits: dict[str, int]
    over: bool


@dataclass
class Episodes:
    current: dict[str, Episode] = field(default_factory=dict)
    ended: list[Episode] = field(default_factory=list)
    # The last rounds without their ranks' times.
    waiting: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self,
        closed: Round,
        recent: list[Round],
        nodes: dict[str, str],
        slow_ratio: float,
        sample: Sequence[str] = (),
    ) -> None:
        """Judge the round that has just closed, the last of `recent`."""
        going_on = self._follow_slow_nodes(recent, nodes, slow_ratio, sample)
        going_on |= self._follow_waits(closed)
        for key, episode in list(self.current.items()):
            if key not in going_on and closed["at"] - episode["last"] >= _QUIET_SECONDS:
                episode["over"] = True
                self.ended.append(self.current.pop(key))

    def take_news(self) -> list[Episode]:
        """The episodes that go on, and those that ended since the last call."""
        ended, self.ended = self.ended, []
        return [*ended, *self.current.values()]

    def _follow_slow_nodes(
        self, recent: list[Round], nodes: dict[str, str], slow_ratio: float, sample: Sequence[str]
    ) -> set[str]:
        slow: dict[str, list[Straggler[str]]] = {}
        for straggler in find_stragglers([one["compute"] for one in recent], slow_ratio):
            place = nodes[straggler.rank] or f"rank {straggler.rank}"
            slow.setdefault(f"fail_slow:{place}", []).append(straggler)
        share = len(slow) / max(1, len(set(nodes.values())))
        if sample:  # The other ranks report because they are slow, so they say nothing of a share.
            share = sum(one.rank in sample for found in slow.values() for one in found) / len(
                sample
            )
        if len(slow) > _MOST_NODES and share > _MOST_NODES_SHARE:
            slow = {key: found for key, found in slow.items() if key in self.current}

        for key, episode in self.current.items():
            if episode["cause"] == "fail_slow":
                _count_slowness(episode, recent[-1], slow_ratio)
                if key in slow:
                    ranks = {*episode["ranks"], *(int(one.rank) for one in slow[key])}
                    episode["ranks"] = sorted(ranks)
        for key in slow.keys() - self.current.keys():
            rounds = recent[min(one.rounds[0] for one in slow[key]) :]
            episode = self.current[key] = _begin("fail_slow", rounds[0], rounds[-1])
            episode["node"] = nodes[slow[key][0].rank]
            episode["ranks"] = sorted(int(one.rank) for one in slow[key])
            for one in rounds:
                _count_slowness(episode, one, slow_ratio)
        return set(slow)

    def _follow_waits(self, closed: Round) -> set[str]:
        latest = {name: value for name, value in closed.items() if name not in ("compute", "wait")}
        self.waiting = [*self.waiting, latest][-_LONG_LOOK_ROUNDS:]
        looks = (self.waiting[-ROUNDS:], self.waiting) if len(self.waiting) >= ROUNDS else ()
        stalled = next(filter(_shows_stall, looks), None)
        if _STALL in self.current:
            _count_wait(self.current[_STALL], latest)
        elif stalled:
            rounds = stalled[next(at for at, one in enumerate(stalled) if _starved([one])) :]
            self.current[_STALL] = _begin(_STALL, rounds[0], latest)
            for one in rounds:
                _count_wait(self.current[_STALL], one)
        return {_STALL} if stalled else set()


def _shows_stall(look: list[dict[str, Any]]) -> bool:
    # Without the worst round: one slow fetch, as at the start of an epoch, is no stall.
    usual = sorted(look, key=lambda one: one["waited"])[:-1]
    return _starved(usual) and any(_starved([one]) for one in look)


def _starved(rounds: list[dict[str, Any]]) -> bool:
    waited, worked, steps = (
        sum(one[name] for one in rounds) for name in ("waited", "worked", "steps")
    )
    return waited > max(DATA_WAIT_SHARE * (waited + worked), _LEAST_WAIT_SECONDS * steps)


def _begin(cause: str, first: Any, latest: Any) -> Episode:
    return Episode(
        cause=cause,
        node="",
        ranks=[],
        step=first["step"],
        began=first["began"],
        detected=latest["at"],
        last=first["at"],
        lost=0,
        total=0,
        since_last=0,
        waits={},
        over=False,
    )


def _count_slowness(episode: Episode, one: Round, slow_ratio: float) -> None:
    usual = usual_time(one["compute"])
    slowest = max(one["compute"].get(str(rank), usual) for rank in episode["ranks"])
    lost = slowest - usual if slowest > usual * slow_ratio else 0
    _count(episode, one["at"], lost * one["steps"], max(slowest, usual) * one["steps"])


def _count_wait(episode: Episode, one: dict[str, Any]) -> None:
    lost = one["waited"] if _starved([one]) else 0
    _count(episode, one["at"], lost, one["waited"] + one["worked"])
    episode["waits"] = dict(Counter(episode["waits"]) + Counter(one["waits"]))


def _count(episode: Episode, at: float, lost: float, total: float) -> None:
    episode["since_last"] += total
    if lost:
        episode["last"] = at
        episode["lost"] += lost
        episode["total"] += episode["since_last"]
        episode["since_last"] = 0
