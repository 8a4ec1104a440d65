"""Which of a run's checkpoints to keep, and why: a function of plain facts, with no database."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from itertools import accumulate, pairwise
from statistics import median

MIN_KEPT = 3
# With no worker to verify them, the checkpoints that are spared meanwhile must not fill the disk.
MOST_UNVERIFIED = 3
# How long a checkpoint is kept after the run can no longer fall back on it, in case that is undone.
SECOND_THOUGHTS = timedelta(days=7)
# How long after an attempt's end its last reports, and incidents about it, are waited for.
LATE_REPORTS = timedelta(days=1)


class Bytes(StrEnum):
    """What is known of a checkpoint's files."""

    SOUND = "sound"
    UNCHECKED = "unchecked"  # Pending or unreachable.
    IMPLAUSIBLE = "implausible"  # Corrupt, by a verdict that rests on plausibility.
    DAMAGED = "damaged"  # Corrupt, by a digest, a CRC or a broken structure.
    GONE = "gone"  # Missing or deleted: neither kept nor deleted.


class Ending(StrEnum):
    UNKNOWN = "unknown"  # It is running, or has not reported its end.
    COMPLETED = "completed"
    STOPPED = "stopped"


@dataclass(frozen=True)
class Save:
    """One checkpoint of the run."""

    id: Hashable
    attempt: Hashable
    step: int
    saved_at: datetime  # By a node's clock.
    registered_at: datetime  # By the server's.
    bytes: Bytes = Bytes.SOUND
    tainted: bool = False
    drill_failed: bool = False
    # False for a save of the weights alone. None if it is not known.
    has_optimizer: bool | None = None
    # It has a sound copy that would outlive any node.
    durable: bool = True
    # Equal for the same files registered twice. Empty if unknown.
    contents: str = ""
    base: Hashable | None = None
    # Why it must stay whatever else holds: "pinned", a drill, a fork, an override, an alias.
    in_use: str = ""
    # A built-in alias names it. This is given as the reason only where there is no other.
    aliased: str = ""
    # A person has allowed retention to delete it under the ordinary rules.
    released: bool = False
    # From the last `Decision.uncounted_since`.
    uncounted_since: datetime | None = None

    @property
    def is_safe(self) -> bool:
        return self.bytes == Bytes.SOUND and not self.tainted and not self.drill_failed


@dataclass(frozen=True)
class Attempt:
    """One reported attempt of the run."""

    id: Hashable
    parent: Hashable | None = None
    ending: Ending = Ending.UNKNOWN
    # When the server last had news of it. None while it is the run's newest attempt.
    last_heard_at: datetime | None = None


@dataclass(frozen=True)
class Limits:
    keep_last: int = MIN_KEPT
    keep_days: int = 90


@dataclass
class Decision:
    keep: dict[Hashable, str] = field(default_factory=dict)  # With the reason.
    delete: set[Hashable] = field(default_factory=set)
    # Those of `keep` that stay until a person releases them.
    awaiting_release: set[Hashable] = field(default_factory=set)
    # The safe ones on the lineage, newest first.
    counted: list[Hashable] = field(default_factory=list)
    # The safe ones that something uses, or that a finished attempt ended with.
    needed: set[Hashable] = field(default_factory=set)
    # When the run stopped being able to fall back on each one; None for all others. The caller
    # stores this for the next call.
    uncounted_since: dict[Hashable, datetime] = field(default_factory=dict)
    # How far back from its newest safe checkpoint the run can still roll.
    horizon_seconds: float | None = None


def decide(
    saves: Sequence[Save],
    lineage: Sequence[Hashable],
    attempts: Sequence[Attempt],
    *,
    now: datetime,
    limits: Limits = Limits(),  # noqa: B008
    safe_elsewhere: frozenset[Hashable] = frozenset(),
) -> Decision:
    """`lineage` holds checkpoint ids, newest first. Those that are not in `saves` are passed over.

    `safe_elsewhere` names the bases in other runs that are safe, with their own bases.
    """
    stored = {save.id: save for save in saves if save.bytes != Bytes.GONE}
    counted = _counted(stored, lineage, safe_elsewhere)
    counted_ids = {save.id for save in counted}
    until_released = _suspects(stored) | _final_saves(saves, attempts)
    unchecked = {key for key, save in stored.items() if save.bytes == Bytes.UNCHECKED}
    uncounted_since = {
        key: save.uncounted_since or now
        for key, save in stored.items()
        if key not in counted_ids and key not in until_released and key not in unchecked
    }

    # Where several reasons hold, the one that is added last is shown.
    keep = dict(_needed_by_late_reports(stored, attempts, now))
    for key, since in uncounted_since.items():
        if now - since < SECOND_THOUGHTS:
            keep[key] = (
                "off the run's lineage or not safe, and kept until "
                f"{since + SECOND_THOUGHTS:%Y-%m-%d} in case that changes"
            )
    ages = _ages(counted)
    if len(counted) < MIN_KEPT:
        keep |= dict.fromkeys(stored, f"fewer than {MIN_KEPT} safe checkpoints")
    else:
        # It may be the work of a rollback that has not been reported yet, though its step is lower.
        keep[max(counted, key=lambda save: save.saved_at).id] = "the one that was saved last"
        keep |= _spaced(counted, ages, limits)
    keep |= dict.fromkeys(unchecked, "not yet verified")
    keep |= until_released
    keep |= {key: save.in_use for key, save in stored.items() if save.in_use}
    keep = {key: save.aliased for key, save in stored.items() if save.aliased} | keep
    _keep_bases(stored, keep)
    _keep_copies(stored, keep)

    reach = [age.agreed for save, age in zip(counted, ages, strict=True) if save.id in keep]
    parents = {each.parent for each in attempts if each.last_heard_at is None}
    return Decision(
        keep=keep,
        delete=stored.keys() - keep.keys(),
        awaiting_release=set(until_released),
        counted=[save.id for save in counted],
        needed={
            key
            for key, save in stored.items()
            if save.is_safe and (save.in_use or key in parents or key in until_released)
        },
        uncounted_since=uncounted_since,
        horizon_seconds=max(reach, default=None),
    )


def _counted(
    stored: Mapping[Hashable, Save],
    lineage: Sequence[Hashable],
    safe_elsewhere: frozenset[Hashable],
) -> list[Save]:
    """The checkpoints that the run could fall back on, newest first."""

    def is_whole(save: Save) -> bool:
        while save.is_safe and save.base in stored:
            save = stored[save.base]
        return save.is_safe and (save.base is None or save.base in safe_elsewhere)

    safe = [stored[key] for key in lineage if key in stored and is_whole(stored[key])]
    if any(save.has_optimizer for save in stored.values()):
        safe = [save for save in safe if save.has_optimizer is not False]
    distinct: dict[Hashable, Save] = {}
    for save in [each for each in safe if each.durable] or safe:
        distinct.setdefault(save.contents or save.id, save)
    return list(distinct.values())


def _suspects(stored: Mapping[Hashable, Save]) -> dict[Hashable, str]:
    """Keep suspect checkpoints: suspicion is enough to skip one, but never to delete it."""
    reasons = {}
    for key, save in stored.items():
        if save.released or save.bytes == Bytes.DAMAGED:
            continue
        if save.bytes == Bytes.IMPLAUSIBLE:
            reasons[key] = "judged corrupt, but not proven so"
        elif save.tainted:
            reasons[key] = "tainted, which correcting or dismissing the incident would undo"
        elif save.drill_failed:
            reasons[key] = "failed a drill, which does not prove it damaged"
    return reasons


def _final_saves(saves: Sequence[Save], attempts: Sequence[Attempt]) -> dict[Hashable, str]:
    completed = {each.id for each in attempts if each.ending == Ending.COMPLETED}
    ends = _ends_of(
        completed, [save for save in saves if save.released or save.bytes != Bytes.GONE]
    )
    return {
        save.id: "the last checkpoint of a completed attempt" for save in ends if not save.released
    }


def _ends_of(attempts: set[Hashable], saves: Sequence[Save]) -> Iterator[Save]:
    """Each attempt's last checkpoint and, if training cannot go on from it, the last that can."""
    by_attempt: dict[Hashable, list[Save]] = defaultdict(list)
    for save in saves:
        if save.attempt in attempts:
            by_attempt[save.attempt].append(save)
    for own in by_attempt.values():
        # Once a released one is gone, the one before it must not take its place.
        safe = [save for save in own if save.is_safe or save.bytes == Bytes.GONE]
        for group in filter(None, (own, safe, [save for save in safe if save.has_optimizer])):
            last_step = max(save.step for save in group)
            yield from (save for save in group if save.step == last_step)


def _needed_by_late_reports(
    stored: Mapping[Hashable, Save], attempts: Sequence[Attempt], now: datetime
) -> Iterator[tuple[Hashable, str]]:
    """Keep what a late report could make necessary.

    An incident may yet taint all of a recent attempt, or the attempt may turn out to have
    completed.
    """
    recent = [
        each
        for each in attempts
        if each.last_heard_at is None or now - each.last_heard_at < LATE_REPORTS
    ]
    unfinished = {each.id for each in recent if each.ending == Ending.UNKNOWN}
    for save in _ends_of(unfinished, list(stored.values())):
        if not save.released:
            yield save.id, "the last checkpoint of an attempt that has not reported its end"
    for attempt in recent:
        if attempt.parent in stored:
            which = "a recent" if attempt.last_heard_at else "the latest"
            yield attempt.parent, f"{which} attempt resumed from it"


@dataclass(frozen=True)
class _Age:
    """Seconds before the newest checkpoint that counts."""

    # Estimated from the steps in between, at the run's usual pace, so one wrong clock cannot change
    # it.
    trained: float
    # The median of `trained`, the age by the nodes' clocks and the age by the server's.
    agreed: float


def _ages(counted: Sequence[Save]) -> list[_Age]:
    if not counted:
        return []
    gaps = [
        (max(newer.step - older.step, 1), (newer.saved_at - older.saved_at).total_seconds())
        for newer, older in pairwise(counted)
    ]
    paces = sorted(seconds / steps for steps, seconds in gaps if seconds > 0)
    pace = paces[(len(paces) - 1) // 2] if paces else 1e-3
    ages = []
    for save, steps in zip(counted, accumulate((n for n, _ in gaps), initial=0), strict=True):
        by_nodes = (counted[0].saved_at - save.saved_at).total_seconds()
        by_server = (counted[0].registered_at - save.registered_at).total_seconds()
        ages.append(_Age(steps * pace, median((steps * pace, by_nodes, by_server))))
    return ages


def _spaced(counted: Sequence[Save], ages: Sequence[_Age], limits: Limits) -> dict[Hashable, str]:
    """The last few, then the oldest of each span of ages, the spans doubling in length.

    Keeping a span's oldest lets it age into the next span, so the far ones never run out.
    """
    last = counted[: max(limits.keep_last, MIN_KEPT)]
    oldest_in_span = {}
    for save, age in list(zip(counted, ages, strict=True))[len(last) :]:
        if age.agreed <= limits.keep_days * 86_400:
            oldest_in_span[math.frexp(age.trained)[1]] = save.id
    reasons = dict.fromkeys(oldest_in_span.values(), "a fallback if corruption is found late")
    return reasons | {save.id: f"one of the last {len(last)} safe ones" for save in last}


def _keep_bases(stored: Mapping[Hashable, Save], keep: dict[Hashable, str]) -> None:
    for key in list(keep):
        save = stored[key]
        while save.base in stored and save.base not in keep:
            keep[save.base] = f"the base of step {save.step}"
            save = stored[save.base]


def _keep_copies(stored: Mapping[Hashable, Save], keep: dict[Hashable, str]) -> None:
    """Keep both locations of bytes that were registered twice, since they are one checkpoint."""
    kept = {(save.contents, save.step) for key, save in stored.items() if key in keep}
    for key, save in stored.items():
        if save.contents and save.is_safe and (save.contents, save.step) in kept:
            keep.setdefault(key, "a copy of a checkpoint that is kept")
