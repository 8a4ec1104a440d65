"""Looks whether a copy's files are still there, where a start has several copies to choose from."""

from contextlib import suppress

from django.conf import settings
from django.db import DatabaseError

from registry.models.checkpoint import Copy
from registry.verification.queue import URGENT_PRIORITY, queue_verification
from trainkeep.storage import StorageError, open_location


def first_present(copies: list[Copy]) -> Copy:
    """Return the first copy whose files exist, else the first. A single copy is not checked."""
    if len(copies) == 1:
        return copies[0]
    for copy in copies:
        if copy.hosts or _is_present(copy):
            return copy
        # A full disk must not stop anyone from asking where to resume.
        with suppress(DatabaseError):
            queue_verification(copy, priority=URGENT_PRIORITY)
    return copies[0]


def _is_present(copy: Copy) -> bool:
    try:
        sizes = {
            each.path: each.size for each in open_location(copy.uri, settings.STORAGE_ROOTS).files()
        }
    except StorageError:
        return False
    return all(sizes.get(file["path"]) == file["size"] for file in copy.checkpoint.manifest.files)
