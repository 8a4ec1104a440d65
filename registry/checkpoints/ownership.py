"""Keeps a token that is limited to some runs away from the files of other runs."""

import os
from contextlib import suppress

from django.conf import settings

from registry.checkpoints import locations
from registry.verification.queue import readable_copies
from trainkeep.storage import StorageError, is_s3, normalize_uri, open_location
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched


def require_own_place(uri: str) -> None:
    """Refuse a location that overlaps a checkpoint of a run that the token may not access.

    That includes a location that is, contains, lies in or links to such a checkpoint.

    Verification would otherwise show that run's files and tensors to the caller.
    """
    caller = authority.current()
    if caller.runs is None:
        return
    reached = {normalize_uri(uri)}
    with suppress(StorageError):
        location = open_location(uri, settings.STORAGE_ROOTS)
        reached |= {location.uri_of(each.path) for each in location.files()}
    reached |= {os.path.realpath(each) for each in reached if not is_s3(each)}
    keys = {locations.place_of(above) for each in reached for above in locations.and_parents(each)}
    for batch in batched(keys):
        owners = readable_copies().filter(place__in=batch).values_list("checkpoint__run__name")
        caller.require_runs((name for (name,) in owners), "register another run's files")
