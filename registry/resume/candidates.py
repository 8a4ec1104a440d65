"""Reads a run's lineage for `registry.rules.resume`, newest first and only as far as needed."""

import uuid
from collections.abc import Iterator
from datetime import datetime
from functools import cache

from django.db.models import Exists, OuterRef, Q, QuerySet

from kb.models.run import Run
from registry.history import lineage
from registry.models.attempt import Attempt
from registry.models.checkpoint import UNDECIDED, Checkpoint, Copy, DrillState, Status
from registry.models.taint import Taint, TaintScope
from registry.resume.answer import Skipped
from registry.resume.usability import Allocation, Unusable
from registry.rules.resume import Candidate, Cost
from registry.verification.criteria import accepted_keys, has_full_saves
from trainkeep.checkpointing.resume_point import FAST_COPY
from trainkeep.verify.basis import is_accepted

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
        # A lineage may pass through several runs.
        self._has_full_saves = cache(has_full_saves)
        self._accepted_keys = cache(accepted_keys)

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
            sources = self._allocation.sources(checkpoint)
            self._require_full(checkpoint)
            _require_sound_past(*sources[-1])
        except Unusable as problem:
            return self._skip(checkpoint, behind, problem)
        self.sources = sources
        return Candidate(checkpoint, behind)

    def _require_full(self, checkpoint: Checkpoint) -> None:
        if checkpoint.has_optimizer is False and self._has_full_saves(checkpoint.run_id):
            detail = "It holds only weights, and the run has saves with the optimizer's state."
            raise Unusable("weights_only", detail)

    def _skip(
        self, checkpoint: Checkpoint, behind: Cost, problem: Unusable
    ) -> Candidate[Checkpoint]:
        is_condemned = (
            checkpoint.surely_tainted  # type: ignore[attr-defined]
            or checkpoint.drill == DrillState.FAILED
        )
        only_likely = problem.only_likely and not is_condemned
        reason, detail = problem.reason, problem.detail
        if only_likely and not checkpoint.tainted and self._is_accepted(checkpoint):
            # So that a start which follows the acceptance at once waits for the new verdict.
            reason, detail = (
                Status.PENDING,
                "Its findings were accepted. It is being verified again.",
            )
        if len(self.skipped) < MAX_SKIPPED:
            can_be_accepted = only_likely and reason == Status.CORRUPT
            self.skipped.append(Skipped(checkpoint, reason, detail, can_be_accepted))
        else:
            self.skipped_more = True
        unconfirmed = reason == "tainted" and not is_condemned
        return Candidate(checkpoint, behind, reason, unconfirmed, only_likely)

    def _is_accepted(self, checkpoint: Checkpoint) -> bool:
        accepted = self._accepted_keys(checkpoint.run_id)
        errors = (each for each in checkpoint.findings if each["severity"] == "error")
        return all(is_accepted(each, accepted) for each in errors)

    def _cost(self, attempt: Attempt, since: datetime, until: datetime) -> Cost:
        hours = max((until - since).total_seconds(), 0) / 3600
        gpus = attempt.gpu_count(self._run.fleet.gpus_per_node) if hours else 0
        return Cost(hours, hours * gpus)


def _require_sound_past(checkpoint: Checkpoint, copy: Copy) -> None:
    """No worker can read a save in the fast tier, so it goes by the last one that was read."""
    if (
        not (copy.hosts and FAST_COPY in checkpoint.metadata)
        or checkpoint.has_optimizer is not None
    ):
        return
    read = Q(bad_contents=True) | Q(has_optimizer__isnull=False)
    earlier = checkpoint.attempt.checkpoints.filter(read, step__lt=checkpoint.step)
    if (last := earlier.order_by("-step").first()) and last.bad_contents:
        detail = f"No worker has read it, and it was trained from {last}, which is corrupt."
        raise Unusable("base_unusable", detail)


def _hopeful(rows: QuerySet[Checkpoint]) -> Iterator[Checkpoint]:
    rows = rows.exclude(drill=DrillState.FAILED)
    yield from rows.filter(Q(status=Status.VERIFIED, tainted=True, surely_tainted=False))[:1]
    yield from rows.filter(status=Status.VERIFIED, tainted=False).iterator(chunk_size=10)
    yield from rows.filter(status__in=UNDECIDED, tainted=False)[:1]
