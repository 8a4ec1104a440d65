"""Where the files of live copies really lie, for those that are reached through symbolic links.

Links can only be followed forwards. So each copy is traced once, before the next deletion.
"""

import os
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.db import transaction

from registry.checkpoints.locations import place_of
from registry.models.checkpoint import Copy, LinkTarget, Status
from registry.verification.queue import readable_copies
from trainkeep.storage import NotFound, StorageError, open_location
from trainkeep.storage.uris import is_s3, is_within, normalize_uri


def trace_links() -> None:
    """Trace the copies that are new, or were read or moved since their last tracing."""
    untraced = readable_copies().filter(is_traced=False).exclude(status=Status.MISSING)
    for key, uri, status, checked_at in untraced.values_list("id", "uri", "status", "checked_at"):
        with suppress(StorageError):  # The next deletion tries again.
            targets = [LinkTarget(copy_id=key, place=place_of(each)) for each in _targets(uri)]
            with transaction.atomic():
                # A copy that nobody has read yet may still get more files.
                is_whole = status in (Status.VERIFIED, Status.CORRUPT)
                unchanged = Copy.objects.filter(id=key, uri=uri)
                unchanged.filter(checked_at=checked_at).update(is_traced=is_whole)
                if unchanged.exists():
                    LinkTarget.objects.bulk_create(targets, ignore_conflicts=True)


def real_files(uri: str) -> list[str]:
    """Where the files at a location on a file system really lie."""
    if not is_s3(uri):
        with suppress(NotFound):
            location = open_location(uri, settings.STORAGE_ROOTS)
            return [os.path.realpath(location.uri_of(each.path)) for each in location.files()]
    return []


def _targets(uri: str) -> set[str]:
    """The directories outside a copy's own that hold its files."""
    own = normalize_uri(uri)
    return {str(Path(file).parent) for file in real_files(uri) if not is_within(file, own)}
