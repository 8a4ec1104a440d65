"""Which training a fault puts under suspicion: in which attempts, and from when to when."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from registry.rules.facts import CLOCK_TOLERANCE, SILENCE_LIMIT, Fault
from registry.rules.timeline import Segment, Timeline

# A node that failed in a job may wait this long for the diagnosis that finds it corrupting.
_RECENT_USE = timedelta(days=7)


@dataclass(frozen=True, slots=True)
class Window:
    """The training that a segment did between two times is suspect. None leaves an end open."""

    segment: Segment
    since: datetime | None
    until: datetime | None


def faulty_segment(timeline: Timeline, fault: Fault) -> Segment | None:
    """The attempt that the reporter named, else the one that was running when the fault struck."""
    if fault.attempt in timeline.segments:
        return timeline.segments[fault.attempt]
    if fault.run is None:
        return _only_attempt_on_nodes(timeline, fault) if fault.cause == "numerics" else None
    segments = timeline.runs[fault.run]
    if begun := [each for each in segments if start_of(timeline, each) <= fault.moment]:
        return begun[-1]
    if not segments:
        return None
    # Nobody knows when an implicit chain began to train, and an attempt's clock may be fast.
    first, latest = segments[0], min(fault.moment + CLOCK_TOLERANCE, fault.received_at)
    return first if first.attempt is None or first.started_at <= latest else None


def suspect_windows(timeline: Timeline, fault: Fault, faulty: Segment | None) -> list[Window]:
    if fault.cause == "sdc" and fault.nodes:
        return [each for node in fault.nodes for each in _on_node(timeline, fault, node, faulty)]
    return list(_in_run(timeline, fault, faulty, fault.suspect_since, fault.suspect_until))


def start_of(timeline: Timeline, segment: Segment) -> datetime:
    """An attempt that gave no time for its start had begun by its first save."""
    if segment.attempt and segment.attempt.started_at is None and segment.saves:
        return min(segment.started_at, timeline.saved_at[segment.saves[0].id])
    return segment.started_at


def was_running(timeline: Timeline, segment: Segment, moment: datetime) -> bool:
    if start_of(timeline, segment) > moment or (segment.ended_at or moment) < moment:
        return False
    reported_end = segment.attempt and segment.attempt.ended_at
    return bool(reported_end) or moment <= timeline.last_sign_of_life(segment) + SILENCE_LIMIT


def _only_attempt_on_nodes(timeline: Timeline, fault: Fault) -> Segment | None:
    running = [
        segment
        for segment in timeline.segments.values()
        if not segment.nodes.isdisjoint(fault.nodes)
        and was_running(timeline, segment, fault.moment)
    ]
    return running[0] if len(running) == 1 else None


def _on_node(
    timeline: Timeline, fault: Fault, node: int, faulty: Segment | None
) -> Iterator[Window]:
    """Every attempt on the node, from its last clean check until it was cleared."""
    passed = (at for at in fault.nodes[node].passed_checks if at <= fault.moment)
    since = fault.suspect_since or max(passed, default=None)
    until = fault.suspect_until or fault.nodes[node].cleared_at
    on_node = [segment for segment in timeline.segments.values() if node in segment.nodes]
    # Corruption is found late, when the run may long have moved to sound nodes.
    stay = _last_stay(fault, faulty, on_node)
    faulty = stay or faulty
    opening = since or _default_opening(timeline, fault, faulty, on_node)
    for segment in on_node:
        # From an attempt's start means all that it saved, whatever the clocks of its hosts say.
        whole = since is None and start_of(timeline, segment) >= opening
        yield Window(segment, None if whole else opening, until)
    for window in _in_run(timeline, fault, faulty, since, until):
        # Earlier attempts that named their nodes are covered above, or were on sound ones.
        if stay is None or window.segment is stay or not window.segment.nodes:
            yield window


def _last_stay(fault: Fault, faulty: Segment | None, on_node: list[Segment]) -> Segment | None:
    """Return the run's last attempt on the node, up to and including the faulty attempt.

    If the reporter named the attempt, only that attempt is considered.
    """
    if faulty is None or not faulty.nodes:
        return None
    if fault.attempt == faulty.id:
        return faulty if faulty in on_node else None
    stays = (
        each for each in on_node if each.run == faulty.run and each.started_at <= faulty.started_at
    )
    return max(stays, key=lambda each: each.started_at, default=None)


def _default_opening(
    timeline: Timeline, fault: Fault, faulty: Segment | None, on_node: list[Segment]
) -> datetime:
    """Return the default start of the window.

    That is the start of the faulty attempt, else of the attempts then on the node, else of the last
    attempt on it, if that was there within the week before.
    """
    if faulty:
        return start_of(timeline, faulty)
    starts = {each: start_of(timeline, each) for each in on_node}
    running = [at for each, at in starts.items() if was_running(timeline, each, fault.moment)]
    begun = (
        at
        for each, at in starts.items()
        if at <= fault.moment <= _left_at(timeline, each) + _RECENT_USE
    )
    return min(running) if running else max(begun, default=fault.moment)


def _left_at(timeline: Timeline, segment: Segment) -> datetime:
    reported_end = segment.attempt and segment.attempt.ended_at
    return reported_end or timeline.last_sign_of_life(segment)


def _in_run(
    timeline: Timeline,
    fault: Fault,
    faulty: Segment | None,
    since: datetime | None,
    until: datetime | None,
) -> Iterator[Window]:
    if faulty is None:
        return
    # With no stated opening, the whole of a faulty attempt is suspect, whatever the clocks say.
    yield Window(faulty, since, None if since is None and faulty.attempt else until)
    if fault.suspect_since is None:
        return
    # A time before the attempt's start means the state that it inherited too. A trainer's window
    # is on its own clock, like the start that it stated.
    stated_start = faulty.attempt.started_at if faulty.attempt and fault.from_trainer else None
    opens_within = stated_start is not None and stated_start <= fault.suspect_since
    for segment, saves in () if opens_within else timeline.upward(faulty):
        if segment is not faulty:
            last = timeline.saved_at[saves[0].id]
            if segment.run != faulty.run or last < fault.suspect_since:
                break
            yield Window(segment, since, min(until or last, last))
    if faulty.ended_at and faulty.ended_at < fault.suspect_since:
        # Training went on with no attempt reported, and the fault came before its first save.
        segments = timeline.runs[faulty.run]
        following = segments[segments.index(faulty) + 1 :][:1]
        yield from (Window(each, since, until) for each in following if each.attempt is None)
