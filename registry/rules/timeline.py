"""Puts attempts and checkpoints in order: which attempt saved what, and what descends from what."""

import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from uuid import UUID

from registry.rules import clocks
from registry.rules.facts import SILENCE_LIMIT, Attempt, Save


@dataclass(eq=False, slots=True)
class Segment:
    """An attempt with its checkpoints, or an implicit chain of checkpoints that have no attempt."""

    id: UUID
    run: int
    started_at: datetime
    # None for an implicit chain.
    attempt: Attempt | None = None
    parent: UUID | None = None
    # As reported. For an attempt that never reported its end, the start of the next one.
    ended_at: datetime | None = None
    # Oldest first: by step in an attempt, and in order of saving in an implicit chain.
    saves: list[Save] = field(default_factory=list)

    @property
    def nodes(self) -> frozenset[int]:
        return self.attempt.nodes if self.attempt else frozenset()


class Timeline:
    """The order that follows from all the attempts and checkpoints of some runs.

    `chain_ids` maps checkpoints to ids for their implicit chains, so that a chain keeps its id.
    """

    def __init__(
        self,
        attempts: Iterable[Attempt],
        saves: Iterable[Save],
        chain_ids: Mapping[UUID, UUID] | None = None,
    ) -> None:
        self.saves = {save.id: save for save in saves}
        # When each checkpoint was saved, with its clock corrected.
        self.saved_at: dict[UUID, datetime] = {}
        self.segments: dict[UUID, Segment] = {}
        self.segment_of: dict[UUID, Segment] = {}
        # Each run's segments, oldest first.
        self.runs: dict[int, list[Segment]] = defaultdict(list)
        # For known bytes that were registered again: the checkpoint that they are a copy of.
        self.original_of: dict[UUID, Save] = {}
        self._attempts = {attempt.id: attempt for attempt in attempts}
        self._chain_ids = chain_ids or {}

        runs: dict[int, tuple[list[Attempt], list[Save]]] = defaultdict(lambda: ([], []))
        for attempt in self._attempts.values():
            runs[attempt.run][0].append(attempt)
        for save in self.saves.values():
            runs[save.run][1].append(save)
        for facts in runs.values():
            self.saved_at |= clocks.save_times(*facts)
        self._find_copies()
        for run, facts in runs.items():
            self._arrange(run, *facts)

    def was_found(self, save: Save) -> bool:
        """Whether no attempt is known to have computed it, as after a copy and a scan."""
        if save.attempt is None:
            return True
        started_at = self._attempts[save.attempt].started_at
        return started_at is not None and save.saved_at < min(started_at, save.received_at)

    def stamp_of(self, save: Save) -> datetime:
        """The time that its writer gave it, by that writer's clock."""
        return self.original_of.get(save.id, save).saved_at

    def last_sign_of_life(self, segment: Segment) -> datetime:
        heard = segment.attempt and segment.attempt.last_seen_at
        saved = (self.saved_at[save.id] for save in segment.saves)
        return max([segment.started_at, heard or segment.started_at, *saved])

    def head(self, run: int) -> Segment | None:
        """The newest segment, ignoring attempts that name no parent and have saved nothing."""
        return next((each for each in reversed(self.runs[run]) if each.parent or each.saves), None)

    def lineage(self, run: int) -> Iterator[tuple[Segment, list[Save]]]:
        """The run's lineage, newest first, as far up as training can be resumed."""
        head = self.head(run)
        return self.upward(head) if head else iter(())

    def upward(self, segment: Segment) -> Iterator[tuple[Segment, list[Save]]]:
        """A segment and those before it, each with its checkpoints on the path, newest first."""
        saves, seen = segment.saves, set()
        while segment not in seen:
            seen.add(segment)
            yield segment, saves[::-1]
            parent = self.saves.get(segment.parent) if segment.parent else None
            if parent is None or (segment.attempt and segment.attempt.weights_only):
                return
            segment = self.segment_of[parent.id]
            saves = segment.saves[: segment.saves.index(parent) + 1]

    def _find_copies(self) -> None:
        """A copy dates from when its original was saved, not from when the files were copied."""
        same_bytes = defaultdict(list)
        for save in self.saves.values():
            if save.contents:
                same_bytes[save.contents, save.step].append(save)
        for group in same_bytes.values():
            if len(group) > 1:
                original = min(group, key=lambda save: (self.was_found(save), *self._by_time(save)))
                for save in group:
                    if save is not original and self.was_found(save):
                        self.original_of[save.id] = original
                        self.saved_at[save.id] = self.saved_at[original.id]

    def _arrange(self, run: int, attempts: list[Attempt], saves: list[Save]) -> None:
        starts = clocks.attempt_starts(attempts, saves, self.saved_at)
        reported = [
            Segment(each.id, run, starts[each.id], each, each.parent, each.ended_at)
            for each in sorted(attempts, key=lambda each: (starts[each.id], each.id))
        ]
        for earlier, later in pairwise(reported):
            earlier.ended_at = earlier.ended_at or later.started_at
        self.segments |= {segment.id: segment for segment in reported}

        unplaced, copies = [], []
        for save in saves:
            original = self.original_of.get(save.id)
            if save.attempt:
                self._add(save, self.segments[save.attempt])
            elif original and original.run == run:
                copies.append((save, original))
            else:
                unplaced.append(save)
        chains = self._place_by_time(run, sorted(unplaced, key=self._by_time), reported)
        for save, original in copies:
            self._add(save, self.segment_of[original.id])

        for segment in reported:
            segment.saves.sort(key=lambda save: (save.step, *self._by_time(save)))
        for chain in chains:
            chain.saves.sort(key=self._by_time)
            chain.parent = self._parent_of(chain, saves)
        self.runs[run] = sorted([*reported, *chains], key=lambda each: each.started_at)

    def _place_by_time(self, run: int, saves: list[Save], reported: list[Segment]) -> list[Segment]:
        """Each joins the attempt that was running when it was saved, else an implicit chain."""
        starts = [segment.started_at for segment in reported]
        alive_at: dict[Segment, datetime] = {}
        between_attempts = defaultdict(list)
        for save in saves:
            saved_at = self.saved_at[save.id]
            position = bisect_right(starts, saved_at)
            if position:
                segment = reported[position - 1]
                seen = alive_at.get(segment) or self.last_sign_of_life(segment)
                reported_end = segment.attempt and segment.attempt.ended_at
                if saved_at <= (reported_end or seen + SILENCE_LIMIT):
                    alive_at[segment] = max(seen, saved_at)
                    self._add(save, segment)
                    continue
            between_attempts[position].append(save)
        return [self._new_chain(run, group) for group in between_attempts.values()]

    def _new_chain(self, run: int, saves: list[Save]) -> Segment:
        known = (self._chain_ids.get(save.id) for save in saves)
        key = next((each for each in known if each and each not in self.segments), None)
        key = key or uuid.uuid5(saves[0].id, "implicit chain")
        chain = self.segments[key] = Segment(key, run, self.saved_at[saves[0].id])
        for save in saves:
            self._add(save, chain)
        return chain

    def _parent_of(self, chain: Segment, saves: list[Save]) -> UUID | None:
        """The last checkpoint that was saved before the chain began, at a lower step."""
        earlier = (
            save
            for save in saves
            if save.step < chain.saves[0].step
            and self.saved_at[save.id] < chain.started_at
            and self.segment_of[save.id].started_at < chain.started_at
        )
        parent = max(earlier, key=self._by_time, default=None)
        return parent.id if parent else None

    def _add(self, save: Save, segment: Segment) -> None:
        segment.saves.append(save)
        self.segment_of[save.id] = segment

    def _by_time(self, save: Save) -> tuple[datetime, int, datetime]:
        return self.saved_at[save.id], save.step, save.received_at
