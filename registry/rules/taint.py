"""From a fault's windows to every checkpoint whose training ran in one, and what that costs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from registry.rules.facts import CLOCK_TOLERANCE, Fault, Save
from registry.rules.timeline import Segment, Timeline
from registry.rules.windows import Window, faulty_segment, suspect_windows, was_running


@dataclass(frozen=True, slots=True)
class Exposure:
    """A segment whose next checkpoint the fault may taint."""

    # A next step saved from this time on is tainted, with no other effect. None if the fault's
    # taint has to be derived again to tell.
    taints_from: datetime | None
    # The training time that went into its tainted checkpoints.
    lost_seconds: float


@dataclass(frozen=True, slots=True)
class Reach:
    """All that one fault taints."""

    faulty: UUID | None = None
    tainted: set[UUID] = field(default_factory=set)
    exposures: dict[UUID, Exposure] = field(default_factory=dict)
    # The runs that hold the tainted checkpoints.
    runs: set[int] = field(default_factory=set)


def reach_of(timeline: Timeline, fault: Fault) -> Reach:
    """A checkpoint is tainted if any of the training that led to it ran in one of the windows."""
    faulty = faulty_segment(timeline, fault)
    windows: dict[Segment, list[Window]] = defaultdict(list)
    for window in suspect_windows(timeline, fault, faulty):
        if _may_taint(fault, window.segment.run) and _overlaps(timeline, window):
            windows[window.segment].append(window)
    suspects = [
        save.id
        for group in windows.values()
        for window in group
        for save in _trained_in(timeline, fault, window)
    ]
    tainted = _with_descendants(timeline, fault, suspects)
    exposed = {*windows, *(timeline.segment_of[key] for key in tainted)}
    exposed.update(
        segment
        for segment in timeline.segments.values()
        if segment.parent in tainted and _may_taint(fault, segment.run)
    )
    exposures = {
        segment.id: Exposure(
            _taints_from(timeline, fault, segment, windows[segment], tainted),
            _lost_seconds(timeline, segment, tainted),
        )
        for segment in exposed
    }
    runs = {timeline.saves[key].run for key in tainted}
    return Reach(faulty.id if faulty else None, tainted, exposures, runs)


def _may_taint(fault: Fault, run: int) -> bool:
    return fault.limited_to_runs is None or run in fault.limited_to_runs


def _overlaps(timeline: Timeline, window: Window) -> bool:
    """Whether the segment may have trained in the window at all."""
    segment = window.segment
    if segment.attempt is None:
        return True
    ended_at = segment.attempt.ended_at
    for save in segment.saves[-1:]:
        if ended_at and timeline.saved_at[save.id] > save.saved_at:
            # Its clock was behind, so it ended later than it says.
            ended_at = max(ended_at, timeline.saved_at[save.id])
    if window.since and ended_at and ended_at + CLOCK_TOLERANCE < window.since:
        return False
    first = [timeline.saved_at[save.id] for save in segment.saves[:1]]
    return window.until is None or min([segment.started_at, *first]) < window.until


def _trained_in(timeline: Timeline, fault: Fault, window: Window) -> Iterator[Save]:
    saves = _trained_after_opening(timeline, fault, window)
    if window.segment.attempt:
        # The attempt overlaps the window, so even a save after it closed holds its effects.
        return iter(saves)
    began = _begun_before_closing(timeline, fault, window)
    return (save for save in saves if save.id in began)


def _trained_after_opening(timeline: Timeline, fault: Fault, window: Window) -> list[Save]:
    segment, since = window.segment, window.since
    stated_start = segment.attempt and segment.attempt.started_at
    if stated_start and not fault.from_trainer:
        # The window is taken to be on the server's clock, so the corrected start counts.
        stated_start = segment.started_at
    if since is None or (stated_start and stated_start >= since):
        return segment.saves
    if not fault.from_trainer and since <= fault.received_at:
        return [save for save in segment.saves if timeline.saved_at[save.id] >= since]
    # The window is on the node's own clock, and so compares with the stamps as they were sent.
    opened = min(since, fault.received_at) if fault.from_trainer else since
    first = len(segment.saves)
    while first and (
        timeline.stamp_of(segment.saves[first - 1]) >= since
        or timeline.saved_at[segment.saves[first - 1].id] >= opened
    ):
        first -= 1
    earlier = (save for save in segment.saves[:first] if timeline.saved_at[save.id] >= opened)
    return [*earlier, *segment.saves[first:]]


def _begun_before_closing(timeline: Timeline, fault: Fault, window: Window) -> set[UUID]:
    """Return a chain's checkpoints whose training may have begun before the window closed.

    An implicit chain reports no end. A restart that the incident records counts as its end, and so
    does a rollback after the fault was noticed.
    """
    chain, restarted_at = window.segment, fault.restarted_at
    # A trainer notices its own fault at once. Its report may say no more than when it arrived.
    detected_at = None if fault.from_trainer else fault.detected_at
    stated = (fault.occurred_at, detected_at, fault.suspect_since)
    noticed_at = fault.suspect_until or min(max(filter(None, stated)), fault.received_at)
    closes = [window.until, None if fault.suspect_until else restarted_at]
    until = min(filter(None, closes), default=None)
    found, previous = set(), None
    for save in chain.saves:
        saved_at = timeline.saved_at[save.id]
        began_at = timeline.saved_at[previous.id] if previous else None
        if previous and _is_rollback(previous, save):
            # Suspicion ends here only if something had been saved when the fault was noticed.
            if saved_at > noticed_at and began_at and chain.started_at <= noticed_at:
                break
            began_at = saved_at
        elif restarted_at and (began_at or restarted_at) <= restarted_at < saved_at:
            began_at = restarted_at
        if until is None or began_at is None or began_at < until:
            found.add(save.id)
        previous = save
    return found


def _is_rollback(previous: Save, save: Save) -> bool:
    """With no attempts reported, a step that does not advance is the only sign of a rollback."""
    is_copy = save.step == previous.step and save.contents and save.contents == previous.contents
    return save.step <= previous.step and not is_copy


def _with_descendants(timeline: Timeline, fault: Fault, suspects: list[UUID]) -> set[UUID]:
    """Taint passes to later saves, to differentials, and to the same bytes found elsewhere."""
    if not suspects:
        return set()
    heirs, found = defaultdict(list), defaultdict(list)
    for segment in timeline.segments.values():
        for save, predecessor in _predecessors(timeline, segment):
            heirs[predecessor].append(save.id)
            heirs[save.base].append(save.id)
            if save.contents and timeline.was_found(save):
                found[save.contents].append(save)

    tainted: set[UUID] = set()
    while suspects:
        save = timeline.saves[suspects.pop()]
        if save.id in tainted or not _may_taint(fault, save.run):
            continue
        tainted.add(save.id)
        suspects += heirs[save.id]
        if same_bytes := found.get(save.contents):
            since = timeline.saved_at[save.id]
            found[save.contents] = []
            for other in same_bytes:
                if other.step == save.step or timeline.saved_at[other.id] >= since:
                    suspects.append(other.id)
                else:
                    found[save.contents].append(other)
    return tainted


def _predecessors(timeline: Timeline, segment: Segment) -> Iterator[tuple[Save, UUID | None]]:
    """Each checkpoint of a segment, with the one that its training went on from."""
    parent = timeline.saves.get(segment.parent) if segment.parent else None
    path = [parent] if parent else []
    for save in segment.saves:
        while segment.attempt is None and path and _is_rollback(path[-1], save):
            path.pop()
        yield save, path[-1].id if path else None
        path.append(save)


def _taints_from(
    timeline: Timeline, fault: Fault, segment: Segment, windows: list[Window], tainted: set[UUID]
) -> datetime | None:
    is_silent = segment.ended_at is None and not was_running(timeline, segment, fault.moment)
    if is_silent and segment.nodes and segment.started_at <= fault.moment:
        # A sign of life from it may move the opening of the window for other attempts.
        return None
    times = [timeline.saved_at[save.id] for save in segment.saves[-1:] if save.id in tainted]
    if segment.attempt:
        times += [window.since or segment.started_at for window in windows]
        times += [segment.started_at] if segment.parent in tainted else []
    return min(times, default=None)


def _lost_seconds(timeline: Timeline, segment: Segment, tainted: set[UUID]) -> float:
    lost, previous = 0.0, segment.started_at
    for save in segment.saves:
        saved_at = max(timeline.saved_at[save.id], previous)
        if save.id in tainted:
            lost += (saved_at - previous).total_seconds()
        previous = saved_at
    return lost
