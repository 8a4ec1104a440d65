"""Which S3 endpoint and credentials serve which prefix. All others take the AWS_* settings."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from trainkeep.storage.errors import StorageError, Unreachable
from trainkeep.storage.uris import is_s3, is_within, normalize_uri

VARIABLE = "TRAINKEEP_STORES"


@dataclass(frozen=True)
class Store:
    """What is left out comes from the profile, or else from the usual AWS_* settings."""

    endpoint_url: str | None = None
    region: str | None = None
    profile: str | None = None
    ca_bundle: str | None = None
    access_key_id: str | None = field(default=None, repr=False)
    secret_access_key: str | None = field(default=None, repr=False)


def parse_stores(document: Any) -> dict[str, Store]:
    """Read `{prefix: {setting: text}}`. Raises ValueError, whose message never holds a value."""
    if not isinstance(document, Mapping):
        raise ValueError("it must give a table of settings for each s3:// prefix")
    return {_prefix(prefix): _store(prefix, table) for prefix, table in document.items()}


def store_of(uri: str) -> Store:
    """The store of the innermost prefix that holds this normalised URI."""
    stores = _source()
    prefix = max((each for each in stores if is_within(uri, each)), key=len, default=None)
    return Store() if prefix is None else stores[prefix]


def take_stores_from(source: Callable[[], Mapping[str, Store]]) -> None:
    """The server has them in its own settings. Without this call they are in the environment."""
    global _source
    _source = source


def environment_for(uri: str) -> dict[str, str]:
    """What a child process needs in order to reach this URI, and no other store."""
    place = normalize_uri(uri)
    settings = {name: value for name, value in asdict(store_of(place)).items() if value}
    if not settings:
        return {}
    bucket = place.removeprefix("s3://").partition("/")[0]
    return {VARIABLE: json.dumps({f"s3://{bucket}": settings})}


def _from_environment() -> Mapping[str, Store]:
    try:
        return parse_stores(json.loads(os.environ.get(VARIABLE) or "{}"))
    except ValueError as error:
        raise Unreachable(f"{VARIABLE} is not valid: {error}") from None


_source: Callable[[], Mapping[str, Store]] = _from_environment


def _prefix(text: str) -> str:
    try:
        if is_s3(prefix := normalize_uri(text)):
            return prefix
    except StorageError as error:
        raise ValueError(str(error)) from error
    raise ValueError(f"{text!r} is not an s3:// prefix")


def _store(prefix: str, table: Any) -> Store:
    known = [each.name for each in fields(Store)]
    if not isinstance(table, Mapping):
        raise ValueError(f"{prefix} needs a table with some of {', '.join(known)}")
    for name, value in table.items():
        if name not in known:
            raise ValueError(f"{prefix} has no setting {name!r}: choose from {', '.join(known)}")
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{name} of {prefix} must be text")
    store = Store(**{name: value.strip() for name, value in table.items()})
    if store.endpoint_url and not store.endpoint_url.startswith(("http://", "https://")):
        raise ValueError(f"endpoint_url of {prefix} must begin with http:// or https://")
    if bool(store.access_key_id) != bool(store.secret_access_key):
        raise ValueError(f"{prefix} needs both access_key_id and secret_access_key, or neither")
    return store
