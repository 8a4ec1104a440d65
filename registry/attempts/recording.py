"""Recording the start of an attempt, and what is learnt about it later."""

import copy
import uuid
from collections.abc import Iterable
from datetime import datetime
from typing import Any, TypedDict, Unpack

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from kb.fleet import inventory
from registry.history import lineage, updates
from registry.models.attempt import Attempt, AttemptNode
from registry.models.checkpoint import Checkpoint
from registry.rules.facts import CLOCK_TOLERANCE
from registry.slurm import corrections, matching
from registry.slurm.jobs import cluster_in, ids_in
from trainkeep_site.core import authority
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.locks import lock_history


class AttemptChanges(TypedDict, total=False):
    """What a reporter can correct later. A field that is left out stays as it is."""

    nodes: Iterable[str]
    resumed_from: uuid.UUID | None
    weights_from: uuid.UUID | None
    gpus: int | None
    world_size: int | None
    training_at: datetime | None
    ended_at: datetime | None
    reason: str
    # Added to what is already there.
    environment: dict[str, Any]


class NewAttempt(AttemptChanges, total=False):
    fleet: str | None
    queued_at: datetime | None
    allocated_at: datetime | None
    started_at: datetime | None
    clock_offset_seconds: float | None


def start_attempt(
    run_name: str, *, id: uuid.UUID | None = None, **report: Unpack[NewAttempt]
) -> tuple[Attempt, bool]:
    """Record a start. Returns the attempt and whether it is new."""
    digest = request_digest({"run": run_name, **report})
    names = inventory.current_names(inventory.node_names(report.get("nodes", [])))
    stated_start, queued_at = report.get("started_at"), report.get("queued_at")

    def create() -> Attempt:
        lock_history()
        now = timezone.now()
        if queued_at and queued_at > (stated_start or now + CLOCK_TOLERANCE):
            raise ValidationError({"queued_at": "It lies after started_at."})
        named = report.get("fleet")
        fleet = inventory.ensure_fleet(named) if named else inventory.known_fleet(names)
        started_at = min(stated_start or now, now)
        attempt = Attempt(
            id=id or uuid.uuid4(),
            request_digest=digest,
            run=inventory.ensure_run(run_name, fleet),
            queued_at=queued_at and min(queued_at, started_at),
            started_at=started_at,
            reported_started_at=stated_start,
            received_at=now,
            clock_offset_seconds=report.get("clock_offset_seconds"),
            **ids_in(report.get("environment", {})),
            node_count=len(names),
            limited_token=authority.current().runs is not None,
        )
        _apply(attempt, report)
        if allocated_at := report.get("allocated_at"):
            _set_allocated_at(attempt, min(allocated_at, started_at), names)
        attempt.save(force_insert=True)
        _set_nodes(attempt, names)
        with authority.reporting_new_fact(not _interrupts_another(attempt)):
            updates.attempt_recorded(attempt, created=True)
            if matching.take_over_import(attempt):
                attempt.refresh_from_db()
        return attempt

    return create_once(Attempt, id, digest, create)


@transaction.atomic
def update_attempt(attempt_id: uuid.UUID, **changes: Unpack[AttemptChanges]) -> Attempt:
    lock_history()
    attempt = Attempt.objects.select_related("run").get(id=attempt_id)
    if attempt.implicit:
        raise ValidationError(
            "This attempt only groups checkpoints that were registered without an attempt, and "
            "cannot be changed. "
            "Report the real attempt, with its started_at, and the checkpoints will move to it."
        )
    before = copy.copy(attempt)
    _apply(attempt, changes)
    is_new_fact = _only_adds_to(before, attempt)
    if "nodes" in changes:
        names = inventory.current_names(inventory.node_names(changes["nodes"]))
        known = set(attempt.nodes.values_list("name", flat=True))
        is_new_fact &= known == set(names)
        _require_oncall_to_drop(attempt, known - set(names))
        attempt.node_count = len(names)
        attempt.node_links.all().delete()
        _set_nodes(attempt, names)
    # Heartbeats write `last_seen_at` without the lock.
    changed = ["parent", "weights_only", "node_count", "gpus", "world_size"]
    changed += ["environment", "ended_at", "reason", "reported_ended_at", "reported_reason"]
    attempt.save(update_fields=[*changed, "training_at"])
    with authority.reporting_new_fact(is_new_fact):
        if attempt.allocation:
            corrections.correct(attempt.allocation, skip=attempt)
            attempt.refresh_from_db()
        updates.attempt_recorded(attempt, created=False)
    return attempt


def _interrupts_another(attempt: Attempt) -> bool:
    """Whether the record shows an earlier attempt of the run at work after this one's start."""
    if authority.current().is_oncall:
        return False
    start = attempt.started_at
    earlier = attempt.run.attempts.filter(implicit=False, started_at__lt=start)
    previous = earlier.order_by("-started_at").first()
    return previous is not None and _was_at_work_after(previous, start)


def _only_adds_to(before: Attempt, after: Attempt) -> bool:
    """Whether a change only says how the attempt ended, and takes back nothing on record."""
    if (before.parent_id, before.weights_only) != (after.parent_id, after.weights_only):
        return before.parent_id is None
    if after.ended_at in (None, before.ended_at):
        return True
    had_no_end = before.reported_reason in ("", Attempt.Reason.LOST)
    return had_no_end and not _was_at_work_after(before, after.ended_at)


def _was_at_work_after(attempt: Attempt, moment: datetime) -> bool:
    moment += CLOCK_TOLERANCE
    reported_end = attempt.ended_at if attempt.has_known_end else None
    saved_later = attempt.checkpoints.filter(attempt_inferred=False, saved_at__gt=moment)
    signs = filter(None, (reported_end, attempt.last_seen_at))
    return any(at > moment for at in signs) or saved_later.exists()


def _require_oncall_to_drop(attempt: Attempt, nodes: set[str]) -> None:
    """Require the oncall role to remove a node.

    That can leave the attempt's next saves untainted, even if it lifts no taint now.
    """
    if nodes and not authority.current().is_oncall and attempt.exposures.exists():
        raise PermissionDenied(
            "This attempt is under suspicion, so taking nodes off it takes the oncall role."
        )


def _apply(attempt: Attempt, changes: AttemptChanges) -> None:
    attempt.gpus = changes.get("gpus", attempt.gpus)
    attempt.world_size = changes.get("world_size", attempt.world_size)
    training_at = changes.get("training_at", attempt.training_at)
    attempt.training_at = training_at and min(training_at, timezone.now())
    attempt.environment = {**attempt.environment, **changes.get("environment", {})}
    _set_parent(attempt, changes)
    if changes.get("ended_at") or changes.get("reason"):
        _end(attempt, changes.get("ended_at"), changes.get("reason"))


def _end(attempt: Attempt, ended_at: datetime | None, reason: str | None) -> None:
    # Two times from one reporter must agree. Its clock and the server's may differ.
    stated_start = attempt.reported_started_at
    earliest = min(stated_start or attempt.started_at - CLOCK_TOLERANCE, attempt.started_at)
    if ended_at and ended_at < earliest:
        raise ValidationError(
            {"ended_at": f"It lies before the start, {attempt.started_at.isoformat()}."}
        )
    if not reason and attempt.reason in ("", Attempt.Reason.LOST):
        raise ValidationError({"reason": "Say why the attempt ended."})
    # One process of a job may not know what another has already reported.
    if reason == Attempt.Reason.LOST and attempt.reported_reason:
        return
    now = timezone.now()
    attempt.ended_at = max(min(ended_at or attempt.ended_at or now, now), attempt.started_at)
    attempt.reason = reason or attempt.reason
    attempt.reported_ended_at, attempt.reported_reason = attempt.ended_at, attempt.reason


def _set_allocated_at(attempt: Attempt, allocated_at: datetime, nodes: list[str]) -> None:
    """An attempt that follows another in its job did not wait in the queue again."""
    attempt.allocated_at = allocated_at
    attempt.queued_at = attempt.queued_at and min(attempt.queued_at, allocated_at)
    if attempt.job_id:
        same_job = Attempt.objects.filter(
            Q(run=attempt.run) | Q(nodes__name__in=nodes[:100]),
            job_id=attempt.job_id,
            started_at__range=(allocated_at, attempt.started_at),
        )
        earlier = same_job.exclude(received_at=None).order_by("-started_at").first()
        if earlier and cluster_in(earlier.environment) == cluster_in(attempt.environment):
            attempt.queued_at, attempt.allocated_at = None, attempt.took_over_at(earlier)


def _set_parent(attempt: Attempt, changes: AttemptChanges) -> None:
    resumed_from, weights_from = changes.get("resumed_from"), changes.get("weights_from")
    if resumed_from and weights_from:
        raise ValidationError({"weights_from": "Give resumed_from or weights_from, not both."})
    parent_id = resumed_from or weights_from
    if parent_id is None:
        # A null takes back only the kind of parent that it names.
        if ("weights_from" if attempt.weights_only else "resumed_from") in changes:
            attempt.parent, attempt.weights_only = None, False
        return
    field = "resumed_from" if resumed_from else "weights_from"
    parent = Checkpoint.objects.filter(id=parent_id).first()
    if parent is None:
        raise ValidationError({field: f"No checkpoint has the id {parent_id}."})
    # A checkpoint that was assigned to the attempt only by its time is reassigned instead.
    if not attempt._state.adding and any(
        segment.attempt.id == attempt.id and not (segment.last and segment.last.attempt_inferred)
        for segment in lineage.ancestry(parent, through_weights=True)
    ):
        raise ValidationError({field: "That checkpoint descends from this attempt."})
    attempt.parent, attempt.weights_only = parent, bool(weights_from)


def _set_nodes(attempt: Attempt, names: list[str]) -> None:
    ids, _ = inventory.ensure_node_ids(names, attempt.run.fleet)
    links = [AttemptNode(attempt_id=attempt.id, node_id=ids[name]) for name in names]
    AttemptNode.objects.bulk_create(links, batch_size=5_000)
