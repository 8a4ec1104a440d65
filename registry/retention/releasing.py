"""Releasing a checkpoint: a person allows retention to delete it under the ordinary rules."""

from django.db import transaction

from kb.models.run import Run
from registry.checkpoints import pins
from registry.models.checkpoint import Checkpoint
from registry.retention.planning import plan
from trainkeep_site.core.locks import lock_history


@transaction.atomic
def set_released(checkpoint: Checkpoint, released: bool, *, actor: str) -> None:
    """A released checkpoint falls under the ordinary rules. Nothing is deleted at once."""
    lock_history(shared=True)
    row = Checkpoint.objects.filter(id=checkpoint.id, released=not released)
    if row.update(released=released, uncounted_since=None):
        if released:
            pins.record(checkpoint, "released", f"Released {checkpoint}.", actor=actor)
        else:
            text = f"Took back the release of {checkpoint}."
            pins.record(checkpoint, "release_withdrawn", text, actor=actor)
    checkpoint.released = released


@transaction.atomic
def release_suspects(run: Run, *, actor: str) -> int:
    """Release every checkpoint that is kept only as a suspect. Returns how many there were."""
    lock_history()
    suspects = [each for each in plan(run).awaiting_release if not each.safe]
    for checkpoint in suspects:
        set_released(checkpoint, True, actor=actor)
    return len(suspects)
