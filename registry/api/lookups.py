"""Finding what a URL or a body names, as far as the caller's token reaches."""

import uuid

from django.core.exceptions import ValidationError
from django.http import Http404

from kb.models.run import Run
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from trainkeep_site.core.api.base import ApiView


class RegistryView(ApiView):
    run_scoped = True

    def find_run(self, name: str) -> Run | None:
        self.require_run(name)
        return (
            None if "\0" in name else Run.objects.select_related("policy").filter(name=name).first()
        )

    def run_named(self, name: str) -> Run:
        run = self.find_run(name)
        if run is None:
            raise Http404(f"No run is named {name}.")
        return run

    def checkpoint_with(self, checkpoint_id: uuid.UUID) -> Checkpoint:
        checkpoint = Checkpoint.objects.select_related("run").filter(id=checkpoint_id).first()
        if checkpoint is None:
            raise Http404(f"No checkpoint has the id {checkpoint_id}.")
        self.require_run(checkpoint.run.name)
        return checkpoint

    def checkpoint_in_body(self, checkpoint_id: uuid.UUID) -> Checkpoint:
        self.require_checkpoints(checkpoint_id)
        if checkpoint := Checkpoint.objects.filter(id=checkpoint_id).first():
            return checkpoint
        raise ValidationError({"checkpoint": "No checkpoint has this id."})

    def attempt_in_body(self, run: str, attempt_id: uuid.UUID) -> Attempt:
        self.require_run(run)
        if attempt := Attempt.objects.filter(id=attempt_id, run__name=run).first():
            return attempt
        raise ValidationError({"attempt": f"{run} has no attempt with this id."})

    def require_checkpoints(self, *ids: uuid.UUID | None) -> None:
        """Stop a run-limited token from building on, and so seeing, another run's checkpoint."""
        if any(ids) and getattr(self.request.user, "allowed_runs", None) is not None:
            named = Checkpoint.objects.filter(id__in=[key for key in ids if key])
            for name in named.values_list("run__name", flat=True):
                self.require_run(name)
