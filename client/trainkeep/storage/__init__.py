"""Local files and S3 behind one small interface, confined to the storage roots."""

# ruff: noqa: F401

from collections.abc import Sequence
from os import PathLike

from trainkeep.storage.base import FileInfo, Location, Reader
from trainkeep.storage.errors import Changed, NotFound, OutsideRoots, StorageError, Unreachable
from trainkeep.storage.limiter import RateLimiter
from trainkeep.storage.local import LocalLocation
from trainkeep.storage.uris import is_s3, normalize_uri, root_of

# The other names here are for trainkeep's own use, and may change.
__all__ = [
    "Changed",
    "FileInfo",
    "NotFound",
    "OutsideRoots",
    "RateLimiter",
    "StorageError",
    "Unreachable",
]


def open_location(
    uri: str | PathLike[str],
    roots: Sequence[str] | None = None,
    limiter: RateLimiter | None = None,
    *,
    patience: float = 0,
) -> Location:
    """Open the file or directory at `uri`, without touching storage.

    `roots=None` allows any URI. `patience` is for how many seconds S3 may throttle a request.
    """
    uri = normalize_uri(uri)
    if roots is not None:
        root_of(uri, roots)
    if is_s3(uri):
        from trainkeep.storage.s3 import S3Location

        return S3Location(uri, roots, limiter, patience)
    return LocalLocation(uri, roots, limiter)
