"""Which of a deleted copy's files a live copy still needs."""

import os
import uuid
from collections.abc import Iterable, Iterator

from registry.checkpoints import locations
from registry.models.checkpoint import Copy, Manifest, Status
from registry.retention.links import real_files, trace_links
from registry.verification.queue import readable_copies
from trainkeep.storage.uris import is_s3, is_within, normalize_uri
from trainkeep_site.core.batches import batched


def unclaimed(copy: Copy, uris: dict[str, str]) -> list[str]:
    """The paths, out of `{path: uri}`, whose files belong to no other copy.

    That copy may be of any run. It may lie at the same place, inside it or around it, or reach
    some of the files through symbolic links.
    """
    top = _real(copy.uri)
    files: set[str] = set()
    wholes = []  # Copies whose files are not known yet claim all that lies there.
    places = _places_around(uris.values())
    linked = {*_linked_to(places), *_twins(copy)}
    for uri, checkpoint_id in linked | set(_neighbours(copy, places)):
        where = _real(uri)
        if not (is_within(where, top) or is_within(top, where) or (uri, checkpoint_id) in linked):
            continue
        if known := Manifest.objects.values_list("files", flat=True).get(checkpoint=checkpoint_id):
            files |= {where, *(_real(f"{where}/{file['path']}") for file in known)}
        else:
            wholes += [where, *real_files(uri)]
    return [
        path
        for path, uri in uris.items()
        if (real := _real(uri)) not in files and not any(is_within(real, w) for w in wholes)
    ]


def _places_around(uris: Iterable[str]) -> set[str]:
    spellings = {each for uri in uris for each in (uri, _real(uri))}
    around = {above for uri in spellings for above in locations.and_parents(uri)}
    return {locations.place_of(uri) for uri in around}


def _linked_to(places: set[str]) -> Iterator[tuple[str, uuid.UUID]]:
    trace_links()
    for batch in batched(places):
        rows = readable_copies().filter(link_targets__place__in=batch)
        yield from rows.values_list("uri", "checkpoint_id")


def _neighbours(copy: Copy, places: set[str]) -> Iterator[tuple[str, uuid.UUID]]:
    live = readable_copies()
    groups = [live.filter(place__in=batch) for batch in batched(places)]
    unread = live.filter(status__in=(Status.PENDING, Status.UNREACHABLE))
    for rows in (live.filter(checkpoint__run=copy.checkpoint.run_id), unread, *groups):
        yield from rows.values_list("uri", "checkpoint_id")


def _twins(copy: Copy) -> Iterator[tuple[str, uuid.UUID]]:
    """The live copies of the same contents, whose files may have been replaced by links."""
    if (contents := copy.checkpoint.contents) and not is_s3(copy.uri):
        rows = readable_copies().filter(checkpoint__contents=contents)
        yield from rows.exclude(uri__startswith="s3://").values_list("uri", "checkpoint_id")


def _real(uri: str) -> str:
    place = normalize_uri(uri)
    return place if is_s3(place) else os.path.realpath(place)
