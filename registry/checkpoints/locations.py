"""Checks a copy's URI against the storage roots, and computes the key of its location."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from django.conf import settings
from django.core.exceptions import ValidationError

from trainkeep.storage import OutsideRoots, StorageError, normalize_uri, root_of
from trainkeep_site.core.names import check_node_name

# The demo's invented history has records but no files.
SYNTHETIC = "synthetic://"


def check_uri(uri: str, *, node_local: bool = False) -> str:
    """Return the URI in its one spelling, or refuse it. The storage is not touched."""
    if not (uri.startswith("/") or "://" in uri):
        raise ValidationError({"uri": "Give an absolute path, a file:// URI or an s3:// URI."})
    try:
        if not node_local:
            root_of(uri, settings.STORAGE_ROOTS)
        return normalize_uri(uri)
    except OutsideRoots as error:
        roots = ", ".join(settings.STORAGE_ROOTS)
        raise ValidationError({"uri": f"{error}. The roots are: {roots}."}) from error
    except StorageError as error:
        raise ValidationError({"uri": str(error)}) from error


def place_of(uri: str, hosts: Iterable[str] = ()) -> str:
    """Return a location key that two copies share only if writing one overwrites the other."""
    spelled = "\0".join([normalize_uri(uri), *sorted(set(hosts))])
    return hashlib.blake2b(spelled.encode(errors="replace"), digest_size=16).hexdigest()


def and_parents(uri: str) -> Iterator[str]:
    """The URI and each directory above it."""
    while uri not in ("", "s3:/"):
        yield uri
        uri = uri.rpartition("/")[0]


def check_hosts(hosts: Mapping[str, str], files: list[dict[str, Any]], field: str) -> None:
    """A node-local copy must say where every registered file lies."""
    paths = {file["path"] for file in files}
    if not paths:
        raise ValidationError({field: "A node-local copy needs a checkpoint with known files."})
    if unplaced := paths - hosts.keys():
        raise ValidationError({field: f"{min(unplaced)} has no host. Give one for every file."})
    if unknown := hosts.keys() - paths:
        raise ValidationError({field: f"{min(unknown)!r} is not one of the checkpoint's files."})
    for host in set(hosts.values()):
        check_node_name(host, field)
