"""What each real resume found when it compared itself with its checkpoint's witness.

This is a record and no verdict. The job, not the checkpoint, may be at fault, so it changes neither
the resume point nor when a drill is due.
"""

from typing import Any

from django.db.models import QuerySet

from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.models.drill import ResumeCheck

SHOWN = 10


def record_check(attempt: Attempt, checkpoint: Checkpoint, **found: Any) -> ResumeCheck:
    """An attempt reports again after each of its first steps, and the last report holds."""
    defaults = {"checkpoint": checkpoint, **found}
    return ResumeCheck.objects.update_or_create(attempt=attempt, defaults=defaults)[0]


def checks_of(checkpoint: Checkpoint) -> QuerySet[ResumeCheck]:
    """Newest first."""
    checks = ResumeCheck.objects.filter(checkpoint=checkpoint).select_related("attempt__run")
    return checks.order_by("-attempt__started_at")
