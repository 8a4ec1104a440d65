"""A person's word that retention need not wait for them before it deletes a checkpoint."""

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
    """Release all that is kept for suspicion alone. Returns how many checkpoints that is."""
    lock_history()
    suspects = [each for each in plan(run).awaiting_release if not each.safe]
    for checkpoint in suspects:
        set_released(checkpoint, True, actor=actor)
    return len(suspects)
