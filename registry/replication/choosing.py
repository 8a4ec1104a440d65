"""Which checkpoint is copied on next, and which of the copies there must stay."""

import uuid
from datetime import timedelta

from django.db.models import QuerySet

from registry.checkpoints.locations import SYNTHETIC
from registry.history import lineage
from registry.models.attempt import Attempt
from registry.models.checkpoint import GONE, Checkpoint, Copy, Status
from registry.models.policy import RunPolicy

_LOOKED_AT = 1_000
_COUNTING = (Status.VERIFIED, Status.PENDING, Status.UNREACHABLE)


def folder_for(policy: RunPolicy, checkpoint: Checkpoint) -> str:
    """One for each checkpoint, so that no copy overwrites anything."""
    return f"{policy.copy_to}/{policy.run.name}/{checkpoint.step:08d}-{checkpoint.id.hex[:12]}"


def source_of(checkpoint: Checkpoint) -> Copy | None:
    """A verified copy that a worker can read."""
    shared = checkpoint.copies.filter(hosts={}).exclude(uri__startswith=SYNTHETIC)
    copies = shared.defer("versions", "findings").order_by("created_at")
    return next((copy for copy in copies if copy.status == Status.VERIFIED), None)


def next_due(policy: RunPolicy) -> Checkpoint | None:
    """The newest safe checkpoint that is `copy_every_seconds` from all that are there.

    It looks back only until `copy_keep_last` are there, so a slow store never falls far behind.
    The last checkpoint of a completed run is due whatever the interval.
    """
    if not policy.copy_to or policy.run.archived_at:
        return None
    there = _statuses_there(policy)
    safe = list(_safe(policy)[:_LOOKED_AT])
    times = [each.saved_at for each in safe if there.get(each.id) in _COUNTING]
    gap, newer = timedelta(seconds=policy.copy_every_seconds), 0
    head = lineage.head_attempt(policy.run)
    final = head and head.reason == Attempt.Reason.COMPLETED and safe[:1]
    for checkpoint in safe:
        if checkpoint.id in there:
            newer += there[checkpoint.id] in _COUNTING
            if newer >= policy.copy_keep_last:
                break
            continue
        is_due = [checkpoint] == final or all(abs(checkpoint.saved_at - at) >= gap for at in times)
        if is_due and (first := _first_of_chain(checkpoint, there)):
            return first
    return None


def kept_copies(policy: RunPolicy) -> dict[uuid.UUID, uuid.UUID]:
    """The ids of the copies there that the plan must not drop, each with its checkpoint's."""
    if not policy.copy_to:
        return {}
    sound = _copies_there(policy).filter(checkpoint__in=_safe(policy).order_by().values("id"))
    rows = sound.order_by("-checkpoint__saved_at", "-checkpoint__step")
    copies = {
        checkpoint: (key, base)
        for key, checkpoint, base, status in rows.values_list(
            "id", "checkpoint", "checkpoint__base", "status"
        )
        if status == Status.VERIFIED
    }
    kept = {}
    for checkpoint in list(copies)[: policy.copy_keep_last]:
        while checkpoint in copies:
            key, base = copies[checkpoint]
            kept[key], checkpoint = checkpoint, base
    return kept


def kept_only_there(policy: RunPolicy) -> dict[uuid.UUID, str]:
    """For the retention plan: the checkpoints that have nothing left but a copy that stays."""
    if not (kept := kept_copies(policy)):
        return {}
    others = Copy.objects.filter(checkpoint__in=kept.values(), hosts={}).exclude(id__in=kept)
    elsewhere = {
        key for key, status in others.values_list("checkpoint", "status") if status not in GONE
    }
    reason = f"one of the last {policy.copy_keep_last} copies in {policy.copy_to}"
    return {key: reason for key in kept.values() if key not in elsewhere}


def _safe(policy: RunPolicy) -> QuerySet[Checkpoint]:
    rows = policy.run.checkpoints.filter(Checkpoint.SAFE).defer("findings", "metadata")
    return rows.order_by(*Checkpoint.NEWEST_FIRST)


def _copies_there(policy: RunPolicy) -> QuerySet[Copy]:
    return Copy.objects.filter(uri__startswith=f"{policy.copy_to}/")


def _statuses_there(policy: RunPolicy) -> dict[uuid.UUID, str]:
    """Of the safe checkpoints' copies. One that is damaged or was deleted is not made again."""
    rows = _copies_there(policy).filter(checkpoint__in=_safe(policy).order_by().values("id"))
    worst_first = sorted(
        rows.values_list("checkpoint", "status"), key=lambda row: -Status.values.index(row[1])
    )
    return dict(worst_first)


def _first_of_chain(checkpoint: Checkpoint, there: dict[uuid.UUID, str]) -> Checkpoint | None:
    """A differential checkpoint is no use without its bases, so the oldest of them goes first."""
    chain = [checkpoint]
    while (base := chain[-1].base) and base.id not in there and base.run_id == checkpoint.run_id:
        chain.append(base)
    is_copyable = all(each.safe and each.file_count and source_of(each) for each in chain)
    return chain[-1] if is_copyable else None
