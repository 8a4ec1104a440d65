"""The background work that a change to a run calls for."""

from kb.models.run import Run
from registry.reliability import changes
from trainkeep_site.core import jobs


def refresh_resume_soon(run_id: int) -> None:
    """Have a worker refresh the stored resume answer. A burst of changes costs one refresh."""
    jobs.enqueue("refresh_resume_state", key=str(run_id))


def safety_changed(run: Run) -> None:
    """A checkpoint stopped or started being safe, or an operator moved the resume point."""
    refresh_resume_soon(run.pk)
    changes.note_run(run)
