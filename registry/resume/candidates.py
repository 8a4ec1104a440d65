"""Reads a run's lineage for `registry.rules.resume`, newest first and only as far as needed."""

import uuid
from collections.abc import Iterator
from datetime import datetime

from django.db.models import Exists, OuterRef, Q, QuerySet

from kb.models.run import Run
from registry.history import lineage
from registry.models.attempt import Attempt
from registry.models.checkpoint import UNDECIDED, Checkpoint, Copy, DrillState, Status
from registry.models.taint import Taint, TaintScope
from registry.resume.answer import Skipped
from registry.resume.usability import Allocation, Unusable
from registry.rules.resume import Candidate, Cost

MAX_SKIPPED = 500
UNCONFIRMED = Q(incident__taint_scope__automatic=True) & ~Q(
    incident__taint_scope__approval=TaintScope.Approval.CONFIRMED
)


class Candidates:
    """The checkpoints of a lineage, each with any reason why an allocation cannot use it."""

    def __init__(self, run: Run, allocation: Allocation) -> None:
        self._run, self._allocation = run, allocation
        self.skipped: list[Skipped] = []
        # True if more were skipped than are listed.
        self.skipped_more = False
        # The copies to read for the last usable candidate.
        self.sources: list[tuple[Checkpoint, Copy]] = []

    def __iter__(self) -> Iterator[Candidate[Checkpoint]]:
        behind = Cost()
        for segment in lineage.of_run(self._run):
            newest = None
            for checkpoint in self._rows(segment):
                newest = newest or checkpoint.saved_at
                lost = self._cost(segment.attempt, checkpoint.saved_at, newest)
                yield self._judge(checkpoint, behind + lost)
            if newest:
                behind += self._cost(segment.attempt, segment.attempt.started_at, newest)
        yield Candidate(None, behind)

    def _rows(self, segment: lineage.Segment) -> Iterator[Checkpoint]:
        """Yield every row until the skipped list is full, then only those that could matter."""
        confirmed = Taint.objects.filter(~UNCONFIRMED, checkpoint=OuterRef("pk"))
        rows = segment.checkpoints().annotate(surely_tainted=Exists(confirmed))
        seen: set[uuid.UUID] = set()
        for limit in (4, MAX_SKIPPED + 1):
            page = list(rows[:limit])
            yield from (row for row in page if row.id not in seen)
            seen.update(row.id for row in page)
            if len(page) < limit:
                return
        self.skipped_more = True
        yield from _hopeful(rows.exclude(id__in=seen))

    def _judge(self, checkpoint: Checkpoint, behind: Cost) -> Candidate[Checkpoint]:
        try:
            self.sources = self._allocation.sources(checkpoint)
        except Unusable as problem:
            if len(self.skipped) < MAX_SKIPPED:
                self.skipped.append(Skipped(checkpoint, problem.reason, problem.detail))
            else:
                self.skipped_more = True
            unconfirmed = (
                problem.reason == "tainted"
                and not checkpoint.surely_tainted  # type: ignore[attr-defined]
                and checkpoint.drill != DrillState.FAILED
            )
            return Candidate(checkpoint, behind, problem.reason, unconfirmed)
        return Candidate(checkpoint, behind)

    def _cost(self, attempt: Attempt, since: datetime, until: datetime) -> Cost:
        hours = max((until - since).total_seconds(), 0) / 3600
        gpus = attempt.gpu_count(self._run.fleet.gpus_per_node) if hours else 0
        return Cost(hours, hours * gpus)


def _hopeful(rows: QuerySet[Checkpoint]) -> Iterator[Checkpoint]:
    rows = rows.exclude(drill=DrillState.FAILED)
    yield from rows.filter(Q(status=Status.VERIFIED, tainted=True, surely_tainted=False))[:1]
    yield from rows.filter(status=Status.VERIFIED, tainted=False).iterator(chunk_size=10)
    yield from rows.filter(status__in=UNDECIDED, tainted=False)[:1]
