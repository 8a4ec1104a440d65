"""Normalises URIs to one spelling for each location, without touching the storage."""

import os
import posixpath
import re
from collections.abc import Sequence
from urllib.parse import unquote

from trainkeep.storage.errors import OutsideRoots, StorageError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)


def is_s3(uri: str) -> bool:
    return uri.startswith("s3://")


def normalize_uri(uri: str | os.PathLike[str]) -> str:
    """An absolute path, or `s3://bucket/key`, with no `.`, `..` or trailing slash."""
    text = os.fspath(uri)
    if match := _SCHEME.fullmatch(text):
        scheme, rest = match[1].lower(), match[2]
        if scheme == "s3":
            return _normalize_s3(rest)
        if scheme != "file":
            raise StorageError(f"{scheme}:// is not supported: use a path, file:// or s3://")
        host, _, path = rest.partition("/")
        if host not in ("", "localhost"):
            raise StorageError(f"{text} names another host: write file:///path")
        text = "/" + unquote(path)
    if not text or "\0" in text:
        raise StorageError(f"{text!r} is not a path")
    return "/" + posixpath.abspath(text).lstrip("/")


def root_of(uri: str | os.PathLike[str], roots: Sequence[str]) -> str:
    """The innermost root that holds `uri`, normalised. Links are checked later, when reading."""
    place = normalize_uri(uri)
    holders = [root for root in map(normalize_uri, roots) if is_within(place, root)]
    if not holders:
        raise OutsideRoots(f"{place} is outside the storage roots")
    return max(holders, key=len)


def is_within(place: str, root: str) -> bool:
    return place == root or place.startswith(root.rstrip("/") + "/")


def check_relative(path: str) -> str:
    """Return `path` if it can only name something inside a directory."""
    if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
        raise OutsideRoots(f"{path!r} is not a plain relative path")
    return path


def _normalize_s3(rest: str) -> str:
    bucket, _, key = rest.rstrip("/").partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise StorageError(f"s3://{rest} names no valid bucket")
    # S3 takes `..` literally, but some of its clones and proxies resolve it.
    return f"s3://{bucket}/{check_relative(key)}" if key else f"s3://{bucket}"
