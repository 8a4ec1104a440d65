"""What people and drills record about a checkpoint: pins, holds and the drill verdict."""

from django.db import transaction

from registry import follow_ups
from registry.models.checkpoint import Checkpoint, DrillState, Hold, Status
from registry.models.policy import RunEvent
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.locks import lock_history


def record(checkpoint: Checkpoint, kind: str, text: str, *, actor: str) -> None:
    RunEvent.objects.create(
        run=checkpoint.run, checkpoint=checkpoint, kind=kind, text=text, actor=actor
    )


@transaction.atomic
def set_pinned(checkpoint: Checkpoint, pinned: bool, *, actor: str) -> None:
    lock_history(shared=True)
    if pinned:
        if Checkpoint.objects.filter(id=checkpoint.id, status=Status.DELETED).exists():
            raise Conflict(f"Step {checkpoint.step} is deleted, so there is nothing to pin.")
        end_grace(checkpoint)
    if Checkpoint.objects.filter(id=checkpoint.id, pinned=not pinned).update(pinned=pinned):
        verb = "Pinned" if pinned else "Unpinned"
        record(checkpoint, verb.lower(), f"{verb} {checkpoint}.", actor=actor)
    checkpoint.pinned = pinned


def end_grace(checkpoint: Checkpoint) -> None:
    """Call off a deletion that retention has announced, since the plan now keeps it."""
    announced = checkpoint.copies.filter(delete_after__isnull=False)
    announced.exclude(status=Status.DELETED).update(delete_after=None)


@transaction.atomic
def set_drill_state(checkpoint: Checkpoint, state: str) -> None:
    """`failed` takes the checkpoint out of resume until another state replaces it."""
    lock_history()
    row = Checkpoint.objects.filter(id=checkpoint.id)
    previous = row.values_list("drill", flat=True).get()
    row.update(drill=state)
    checkpoint.drill = state
    if previous != state and DrillState.FAILED in (previous, state):
        follow_ups.safety_changed(checkpoint.run)


@transaction.atomic
def hold(checkpoint: Checkpoint, *, key: str, reason: str) -> None:
    """Keep retention away from a checkpoint until `release(key)`."""
    lock_history()
    Hold.objects.get_or_create(checkpoint=checkpoint, key=key, defaults={"reason": reason})


def release(key: str) -> None:
    Hold.objects.filter(key=key).delete()
