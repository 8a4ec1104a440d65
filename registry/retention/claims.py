"""Which of a deleted copy's files a live copy still needs."""

import os
import uuid
from collections.abc import Iterable, Iterator

from registry.checkpoints import locations
from registry.models.checkpoint import Copy, Manifest
from registry.verification.queue import readable_copies
from trainkeep.storage.uris import is_s3, is_within, normalize_uri
from trainkeep_site.core.batches import batched


def unclaimed(copy: Copy, uris: dict[str, str]) -> list[str]:
    """The paths, out of `{path: uri}`, whose files belong to no other copy.

    That copy may lie at the same place, inside it or around it. Within the run, it may also be
    registered through a link such as `best`.
    """
    top = _real(copy.uri)
    files: set[str] = set()
    wholes = []  # Copies whose files are not known yet claim all that lies there.
    for uri, checkpoint_id in set(_neighbours(copy, uris.values())):
        where = _real(uri)
        if not (is_within(where, top) or is_within(top, where)):
            continue
        if known := Manifest.objects.values_list("files", flat=True).get(checkpoint=checkpoint_id):
            files |= {where, *(_real(f"{where}/{file['path']}") for file in known)}
        else:
            wholes.append(where)
    return [
        path
        for path, uri in uris.items()
        if (real := _real(uri)) not in files and not any(is_within(real, w) for w in wholes)
    ]


def _neighbours(copy: Copy, uris: Iterable[str]) -> Iterator[tuple[str, uuid.UUID]]:
    live = readable_copies()
    around = {above for uri in uris for above in locations.and_parents(uri)}
    keys = [locations.place_of(uri) for uri in around]
    groups = [live.filter(place__in=batch) for batch in batched(keys)]
    for rows in (live.filter(checkpoint__run=copy.checkpoint.run_id), *groups):
        yield from rows.values_list("uri", "checkpoint_id")


def _real(uri: str) -> str:
    place = normalize_uri(uri)
    return place if is_s3(place) else os.path.realpath(place)
