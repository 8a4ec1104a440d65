"""Finds the runs that have copying to do, and the uploads that a dead job left open."""

import logging
import re
import time

from django.conf import settings

from registry.models.policy import RunPolicy
from registry.replication.choosing import next_due
from registry.replication.copying import KIND, queue_copying
from trainkeep.checkpointing.uploads import OWN_FILE
from trainkeep.storage import StorageError, is_s3, normalize_uri
from trainkeep_site.core import installation, jobs
from trainkeep_site.core.models.job import Job

logger = logging.getLogger(__name__)

# No live upload of one file takes this long.
_DEAD_AFTER_SECONDS = 86_400
_SESSIONS_FILE = re.compile(rf"(.*/)?{OWN_FILE.pattern}")


def queue_due_copies() -> None:
    if not installation.is_active():
        return
    # One that waits to be tried again must not be brought forward.
    busy = set(
        Job.objects.filter(kind=KIND, state__in=jobs.UNFINISHED).values_list("key", flat=True)
    )
    for policy in RunPolicy.objects.exclude(copy_to="", unfinished_copy="").select_related("run"):
        if str(policy.run_id) not in busy and (policy.unfinished_copy or next_due(policy)):
            queue_copying(policy.run_id)


def abort_dead_uploads() -> None:
    """A job's next start does this at once, but a job may never start again.

    Only files that are named as a session names its own: other programs may share the bucket.
    """
    cutoff = time.time() - _DEAD_AFTER_SECONDS

    def is_dead(path: str, began: float) -> bool:
        return began < cutoff and bool(_SESSIONS_FILE.fullmatch(path))

    roots = map(normalize_uri, settings.STORAGE_ROOTS) if installation.is_active() else ()
    for root in filter(is_s3, roots):
        try:
            from trainkeep.storage.s3 import S3Location

            S3Location(root).abort_uploads(is_dead)
        except StorageError as error:
            logger.warning("Could not look for uploads that were cut off: %s", error)
