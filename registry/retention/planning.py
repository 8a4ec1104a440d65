"""Which of a run's checkpoints to keep, and why."""

import math
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from kb import installation
from kb.batches import batched
from kb.idempotency import request_digest
from kb.models.incident import Incident
from kb.models.run import Run
from registry import lineage, taint
from registry.models.attempt import Attempt
from registry.models.checkpoint import UNDECIDED, Checkpoint, Copy, Hold, Manifest, Status, Tier
from registry.models.policy import MIN_KEPT, RunPolicy
from registry.models.taint import Taint
from registry.policies import policy_of, standing_override

# A verdict can be corrected and a branch taken up again, but seldom after a week.
SECOND_THOUGHTS = timedelta(days=7)


@dataclass
class Plan:
    """Both lists are newest first."""

    keep: list[tuple[Checkpoint, str]] = field(default_factory=list)
    delete: list[Checkpoint] = field(default_factory=list)
    # How far back from its newest safe checkpoint the run can still roll.
    horizon_seconds: float | None = None


def plan(run: Run) -> Plan:
    policy = policy_of(run)
    present = (Status.VERIFIED, *UNDECIDED, Status.CORRUPT)
    stored = run.checkpoints.filter(status__in=present).defer("findings", "metadata")
    checkpoints = {each.id: each for each in stored.order_by(*Checkpoint.NEWEST_FIRST)}
    usable = _one_for_each_save(_usable(run, checkpoints), max(policy.keep_last, MIN_KEPT))

    if len(usable) < MIN_KEPT:
        reasons = dict.fromkeys(checkpoints, f"fewer than {MIN_KEPT} safe checkpoints")
    else:
        reasons = _in_doubt(run, checkpoints, usable) | _spaced(usable, policy)
    if not installation.is_active():
        reasons = dict.fromkeys(checkpoints, "this installation is not activated") | reasons
    reasons |= _in_use(run, checkpoints)
    _keep_bases(checkpoints, reasons)

    result = Plan()
    for key, checkpoint in checkpoints.items():
        if key in reasons:
            result.keep.append((checkpoint, reasons[key]))
        else:
            result.delete.append(checkpoint)
    if kept := [each.saved_at for each in usable if each.id in reasons]:
        result.horizon_seconds = (max(kept) - min(kept)).total_seconds()
    return result


def _usable(run: Run, checkpoints: dict[uuid.UUID, Checkpoint]) -> list[Checkpoint]:
    """The safe checkpoints on the lineage that would outlive any node, newest first."""
    segments = {segment.attempt.id: segment for segment in lineage.of_run(run)}
    shared = Copy.objects.filter(hosts={}).exclude(tier=Tier.MEMORY)
    copies = _pointing_at(checkpoints, shared.values_list("checkpoint", "status"), "checkpoint")
    durable = {key for key, status in copies if status == Status.VERIFIED}

    def whole(checkpoint: Checkpoint | None) -> bool:
        while checkpoint:
            if not checkpoint.safe:
                return False
            base_id = checkpoint.base_id
            checkpoint = (checkpoints.get(base_id) or checkpoint.base) if base_id else None
        return True

    usable = [
        checkpoint
        for checkpoint in checkpoints.values()
        if (segment := segments.get(checkpoint.attempt_id))
        and segment.holds(checkpoint)
        and whole(checkpoint)
    ]
    return [each for each in usable if each.id in durable] or usable


def _one_for_each_save(checkpoints: list[Checkpoint], needed: int) -> list[Checkpoint]:
    """Files that were registered several times are still only one checkpoint to fall back on.

    File lists are bulky, so they are compared only until `needed` different saves are found.
    """
    saves: list[Checkpoint] = []
    seen: set[object] = set()
    for checkpoint in checkpoints:
        marks: set[object] = {(checkpoint.uri, checkpoint.step)}
        if len(saves) < needed and (contents := _contents(checkpoint)):
            marks.add(contents)
        if seen.isdisjoint(marks):
            saves.append(checkpoint)
        seen |= marks
    return saves


def _contents(checkpoint: Checkpoint) -> str | None:
    """The same for the same bytes under any name, as through a link."""
    files = Manifest.objects.filter(checkpoint=checkpoint).values_list("files", flat=True).first()
    return request_digest({"digests": sorted(file["digest"] for file in files)}) if files else None


def _spaced(usable: list[Checkpoint], policy: RunPolicy) -> dict[uuid.UUID, str]:
    """The last few, then the oldest of each span of ages, the spans doubling in length.

    Keeping a span's oldest lets it age into the next span, so the far ones never run out.
    """
    newest = usable[0].saved_at
    oldest_in_span = {}
    for checkpoint in usable[policy.keep_last :]:
        age = newest - checkpoint.saved_at
        if age <= timedelta(days=policy.keep_days):
            oldest_in_span[math.frexp(age.total_seconds())[1]] = checkpoint.id
    reasons = dict.fromkeys(oldest_in_span.values(), "a fallback if corruption is found late")
    last = usable[: max(policy.keep_last, MIN_KEPT)]
    return reasons | {each.id: f"one of the last {len(last)} safe ones" for each in last}


def _in_doubt(
    run: Run, checkpoints: dict[uuid.UUID, Checkpoint], usable: list[Checkpoint]
) -> dict[uuid.UUID, str]:
    if taint.waiting_for(run):
        return dict.fromkeys(checkpoints, "taint is waiting for confirmation")
    open_taint = Taint.objects.filter(checkpoint__run=run, incident__status=Incident.Status.OPEN)
    disputed = set(open_taint.values_list("checkpoint_id", flat=True))
    counted = {each.id for each in usable}
    recent = timezone.now() - SECOND_THOUGHTS
    reasons = {}
    for key, checkpoint in checkpoints.items():
        if key not in counted and (reason := _doubt(checkpoint, key in disputed, recent)):
            reasons[key] = reason
    return reasons


def _doubt(checkpoint: Checkpoint, disputed: bool, recent: datetime) -> str | None:
    if checkpoint.status in UNDECIDED:
        return "not yet verified"
    if disputed:
        return "tainted by an open incident"
    if checkpoint.saved_at < recent:
        return None
    return "recent, though it does not count" if checkpoint.safe else "unsafe, kept as evidence"


def _in_use(run: Run, checkpoints: dict[uuid.UUID, Checkpoint]) -> dict[uuid.UUID, str]:
    head = lineage.head_attempt(run)
    starts = Attempt.objects.filter(~Q(run=run) | Q(id=head.id if head else None), implicit=False)
    children = _pointing_at(checkpoints, starts.values_list("parent", "run__name"), "parent")
    reasons = {
        parent: "the latest attempt resumed from it" if name == run.name else f"forked by {name}"
        for parent, name in children
    }
    elsewhere = Checkpoint.objects.filter(~Q(run=run), ~Q(status=Status.DELETED))
    bases = _pointing_at(checkpoints, elsewhere.values_list("base", flat=True), "base")
    reasons |= dict.fromkeys(bases, "a base in another run")
    holds = Hold.objects.values_list("checkpoint", "reason")
    reasons |= dict(_pointing_at(checkpoints, holds, "checkpoint"))
    for other in _pointing_at(checkpoints, RunPolicy.objects.select_related("run"), "override"):
        if chosen := standing_override(other.run, other):
            reasons[chosen.id] = "chosen by an operator to resume from"
    return reasons | {key: "pinned" for key, each in checkpoints.items() if each.pinned}


def _pointing_at(ids: Iterable[uuid.UUID], rows: QuerySet[Any, Any], field: str) -> Iterator[Any]:
    """By id, since a join through the run would walk every checkpoint that it ever deleted."""
    for batch in batched(ids):
        yield from rows.filter(**{f"{field}__in": batch})


def _keep_bases(checkpoints: dict[uuid.UUID, Checkpoint], reasons: dict[uuid.UUID, str]) -> None:
    for key in list(reasons):
        kept = checkpoints.get(key)
        while kept and kept.base_id and kept.base_id not in reasons:
            reasons[kept.base_id] = f"the base of {kept}"
            kept = checkpoints.get(kept.base_id)
