"""Searches a run's lineage for the first checkpoint that does not replay, one drill at a time."""

import uuid
from collections.abc import Mapping
from itertools import pairwise

from django.utils import timezone

from kb.models.run import Run
from registry.drills.starting import choose_recipe, queue_drill, soundest_copy
from registry.history import lineage
from registry.models.checkpoint import Checkpoint, Status
from registry.models.drill import Bisection, Drill, DrillStatus
from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep_site.core import installation
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.idempotency import create_once, request_digest

MOST_DRILLS = 32
# Reasons that lie in the recipe or the worker, and would spoil every other drill too.
_HOPELESS = ("recipe", "out_of_memory", "disk_full", "nondeterministic", "inactive")


def start_bisection(
    run: Run, *, recipe: str = "", actor: str, id: uuid.UUID | None = None
) -> tuple[Bisection, bool]:
    digest = request_digest({"run": run.name, "recipe": recipe})

    def create() -> Bisection:
        installation.require_active()
        bisection = Bisection.objects.create(
            id=id or uuid.uuid4(),
            request_digest=digest,
            run=run,
            recipe=choose_recipe(run, recipe),
            candidates=_candidates(run),
            created_by=actor,
        )
        if not bisection.candidates:
            raise Conflict(f"No verified checkpoint of {run} has a witness to replay against.")
        advance(bisection)
        return bisection

    return create_once(Bisection, id, digest, create)


def advance(bisection: Bisection) -> None:
    """Queue the next drill, or conclude. Needs a transaction."""
    drills = list(bisection.drills.select_related("checkpoint").order_by("created_at"))
    if drills and drills[-1].status == DrillStatus.CANCELLED:
        return _end(bisection, DrillStatus.CANCELLED, drills[-1].summary)
    if len(drills) >= 3 and all(drill.code in _HOPELESS for drill in drills[-3:]):
        summary = f"Three drills in a row could not decide. {drills[-1].summary}"
        return _end(bisection, DrillStatus.INCONCLUSIVE, summary)
    position = {key: index for index, key in enumerate(bisection.candidates)}
    results = {position[str(drill.checkpoint.id)]: drill.status for drill in drills}
    while len(drills) < MOST_DRILLS and (index := next_probe(len(position), results)) is not None:
        checkpoint = Checkpoint.objects.filter(id=bisection.candidates[index]).first()
        if checkpoint and (copy := soundest_copy(checkpoint)):
            queue_drill(
                checkpoint,
                copy=copy,
                kind=Drill.Kind.RESUME,
                recipe=bisection.recipe,
                trigger=Drill.Trigger.BISECTION,
                bisection=bisection,
                created_by=bisection.created_by,
            )
            return None
        results[index] = DrillStatus.INCONCLUSIVE
    return _conclude(bisection, results)


def next_probe(count: int, results: Mapping[int, str]) -> int | None:
    """The checkpoint to drill next, given the status of those tried, by position."""
    good, bad = _bracket(results)
    if bad is not None:
        untried = [index for index in range(good + 1, bad) if index not in results]
        return untried[len(untried) // 2] if untried else None
    if count - 1 not in results:
        return count - 1
    # The newest replays, so any fault was transient: keep halving the widest untested gap.
    low, high = max(pairwise([-1, *sorted(results)]), key=lambda gap: gap[1] - gap[0])
    return (low + high) // 2 if high - low > 1 else None


def _bracket(results: Mapping[int, str]) -> tuple[int, int | None]:
    """The first failure, and the last pass before it (-1 if there is none)."""
    bad = min((i for i, status in results.items() if status == DrillStatus.FAILED), default=None)
    passes = [i for i, status in results.items() if status == DrillStatus.PASSED]
    return max((i for i in passes if bad is None or i < bad), default=-1), bad


def _conclude(bisection: Bisection, results: Mapping[int, str]) -> None:
    good, bad = _bracket(results)
    count = len(bisection.candidates)
    if good >= 0:
        bisection.last_good = Checkpoint.objects.get(id=bisection.candidates[good])
    if bad is None:
        passes = sum(status == DrillStatus.PASSED for status in results.values())
        summary = f"{passes} of {count} checkpoints were seen to replay, and none failed."
        complete = passes == count
        return _end(
            bisection, DrillStatus.PASSED if complete else DrillStatus.INCONCLUSIVE, summary
        )
    bisection.first_bad = Checkpoint.objects.get(id=bisection.candidates[bad])
    summary = f"The first checkpoint found not to replay is {bisection.first_bad}."
    if bisection.last_good:
        summary += f" The last before it that does is {bisection.last_good}."
    if between := bad - good - 1:
        summary += f" {between} just before it could not be judged."
    return _end(bisection, DrillStatus.FAILED, summary)


def _end(bisection: Bisection, status: str, summary: str) -> None:
    bisection.status, bisection.summary, bisection.finished_at = status, summary, timezone.now()
    bisection.save()


def _candidates(run: Run) -> list[str]:
    newest_first = [
        str(key)
        for segment in lineage.of_run(run)
        if segment.attempt.run_id == run.pk
        for key in segment.checkpoints()
        .filter(status=Status.VERIFIED, witness__steps__gte=MINIMUM_STEPS)
        .values_list("id", flat=True)
    ]
    return newest_first[::-1]
