"""Finding what a URL names, as far as the caller's token reaches."""

import uuid

from django.http import Http404

from kb.models.run import Run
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

    def require_checkpoints(self, *ids: uuid.UUID | None) -> None:
        """Stop a run-limited token from building on, and so seeing, another run's checkpoint."""
        if any(ids) and getattr(self.request.user, "allowed_runs", None) is not None:
            named = Checkpoint.objects.filter(id__in=[key for key in ids if key])
            for name in named.values_list("run__name", flat=True):
                self.require_run(name)
