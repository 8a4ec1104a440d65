"""Corrects the times that nodes report, where they contradict lineage or the order of receipt."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from uuid import UUID

from registry.rules.facts import CLOCK_TOLERANCE, Attempt, Save

_TICK = timedelta(microseconds=1)


def claimed_start(attempt: Attempt) -> datetime:
    """Return the reported start, but no later than the time when the server received the report."""
    return min(filter(None, (attempt.started_at, attempt.received_at)))


def save_times(attempts: Sequence[Attempt], saves: Sequence[Save]) -> dict[UUID, datetime]:
    """When each checkpoint of one run was saved.

    A stamp is worthless if it lies after its own receipt, or well before a checkpoint that it was
    trained from. Such a checkpoint is dated by what must have followed it: its receipt, a later
    step, the end of its attempt, or an attempt that loaded it.
    """
    times = {save.id: min(save.saved_at, save.received_at) for save in saves}
    not_before = _stamps_behind(attempts, saves)
    times |= {save.id: save.received_at for save in saves if save.id in not_before}
    loaded_at: dict[UUID | None, datetime] = {}
    for attempt in sorted(attempts, key=claimed_start, reverse=True):
        loaded_at[attempt.parent] = claimed_start(attempt) - _TICK
    ends = {attempt.id: attempt.ended_at for attempt in attempts}
    by_attempt = defaultdict(list)
    for save in saves:
        by_attempt[save.attempt].append(save)

    for named, group in by_attempt.items():
        # An attempt only goes forward. Without one, a lower step that arrives later is a rollback.
        group.sort(key=lambda save: (save.step if named else 0, save.received_at), reverse=True)
        bound, bound_step = ends.get(named) if named else None, None
        for save in group:
            if save.id in not_before:
                limits = filter(None, (times[save.id], bound, loaded_at.get(save.id)))
                possible = (each for each in limits if each >= not_before[save.id])
                times[save.id] = min(possible, default=times[save.id])
            is_ahead = save.saved_at > save.received_at
            if is_ahead and bound and (named or bound_step is None or bound_step > save.step):
                times[save.id] = min(times[save.id], bound)
            is_undated = not named and save.saved_at == save.received_at
            if (is_ahead or is_undated) and save.id in loaded_at:
                times[save.id] = min(times[save.id], loaded_at[save.id])
            if bound is None or times[save.id] <= bound:
                bound, bound_step = times[save.id], save.step
    return times


def _stamps_behind(attempts: Sequence[Attempt], saves: Sequence[Save]) -> dict[UUID, datetime]:
    """The checkpoints that are stamped well before an ancestor, each with the ancestor's stamp."""
    by_id = {save.id: save for save in saves}
    newest = {each.id: by_id.get(each.parent) if each.parent else None for each in attempts}
    found = {}
    for save in sorted(saves, key=lambda save: (save.step, save.received_at)):
        if save.attempt is None:
            continue
        earlier = newest[save.attempt]
        if earlier and earlier.saved_at > earlier.received_at:
            earlier = None
        if earlier is None or earlier.saved_at <= save.saved_at:
            newest[save.attempt] = save
        elif (
            earlier.step < save.step
            and earlier.received_at <= save.received_at
            and save.saved_at + CLOCK_TOLERANCE < earlier.saved_at
        ):
            found[save.id] = earlier.saved_at
    return found


def attempt_starts(
    attempts: Sequence[Attempt], saves: Sequence[Save], times: Mapping[UUID, datetime]
) -> dict[UUID, datetime]:
    """When each attempt of one run started. Sorted by these times, the attempts are in order."""
    by_id = {save.id: save for save in saves}
    saved = defaultdict(list)
    for save in saves:
        saved[save.attempt].append(times[save.id])
    parents = {each.id: by_id[each.parent] for each in attempts if each.parent in by_id}

    starts = {attempt.id: claimed_start(attempt) for attempt in attempts}
    for attempt in attempts:
        if _is_ahead(attempt):
            ended = [attempt.ended_at] if attempt.ended_at else []
            starts[attempt.id] = min([starts[attempt.id], *ended, *saved[attempt.id]])
    _follow_receipt(attempts, starts)
    _follow_survival(attempts, starts, saved, parents)
    _follow_cause(starts, parents, times)
    return starts


def _is_ahead(attempt: Attempt) -> bool:
    return attempt.started_at is not None and claimed_start(attempt) < attempt.started_at


def _is_live(attempt: Attempt) -> bool:
    """Whether it may have been reported as it started, by a clock that nobody has checked."""
    received = attempt.received_at
    if received is None or attempt.clock_checked:
        return False
    return timedelta() <= received - (attempt.started_at or received) <= CLOCK_TOLERANCE


def _follow_receipt(attempts: Sequence[Attempt], starts: dict[UUID, datetime]) -> None:
    """Order an attempt that was reported live after everything the server had received by then."""
    latest = None
    for attempt in sorted(attempts, key=lambda each: each.received_at or starts[each.id]):
        if latest and _is_live(attempt):
            starts[attempt.id] = max(starts[attempt.id], latest + _TICK)
        latest = max(latest or starts[attempt.id], starts[attempt.id])


def _follow_survival(
    attempts: Sequence[Attempt],
    starts: dict[UUID, datetime],
    saved: Mapping[UUID | None, list[datetime]],
    parents: Mapping[UUID, Save],
) -> None:
    """Of two starts too close for their clocks to order, treat the one that ran on as the newer."""
    ordered = sorted(attempts, key=lambda each: starts[each.id])
    claimed = [starts[each.id] for each in ordered]
    last_save = {each.id: max(saved[each.id], default=starts[each.id]) for each in ordered}
    for index, attempt in enumerate(ordered):
        if last_save[attempt.id] <= claimed[index] + CLOCK_TOLERANCE:
            continue
        close = slice(index + 1, bisect_left(claimed, claimed[index] + CLOCK_TOLERANCE))
        for other, start in zip(ordered[close], claimed[close], strict=True):
            was_known = (attempt.received_at or start) <= (other.received_at or start)
            are_checked = other.clock_checked and attempt.clock_checked
            is_certain = are_checked or (_is_live(other) and was_known)
            outlived = last_save[attempt.id] > max(start, last_save[other.id]) + CLOCK_TOLERANCE
            if outlived and not is_certain and attempt.id not in _ancestors(other.id, parents):
                starts[attempt.id] = start + _TICK


def _follow_cause(
    starts: dict[UUID, datetime], parents: Mapping[UUID, Save], times: Mapping[UUID, datetime]
) -> None:
    """An attempt is newer than the one whose checkpoint it loaded, whatever their clocks say."""
    settled: set[UUID] = set()
    for key in starts:
        unsettled = []
        for each in _ancestors(key, parents):
            if each in settled:
                break
            unsettled.append(each)
        for each in reversed(unsettled):
            settled.add(each)
            if parent := parents.get(each):
                earlier = starts[parent.attempt] if parent.attempt else times[parent.id]
                starts[each] = max(starts[each], earlier + _TICK)


def _ancestors(key: UUID | None, parents: Mapping[UUID, Save]) -> Iterator[UUID]:
    """The attempt, the one whose checkpoint it loaded, and so on."""
    while key:
        yield key
        key = parents[key].attempt if key in parents else None
