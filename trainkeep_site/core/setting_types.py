"""The types of the server's settings, where pydantic has none that fits."""

import json
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, PlainValidator
from pydantic_settings import NoDecode

from trainkeep.storage.stores import Store, parse_stores
from trainkeep.times import parse_duration, parse_zone

ANY_CASE = BeforeValidator(lambda value: str(value).strip().lower())


def url_with_scheme(*schemes: str) -> AfterValidator:
    def check(value: str) -> str:
        url = value.strip().rstrip("/")
        if url and urlsplit(url).scheme not in schemes:
            raise ValueError(f"must begin with {' or '.join(f'{each}://' for each in schemes)}")
        return url

    return AfterValidator(check)


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    parts = json.loads(value) if value.lstrip().startswith('["') else value.split(",")
    return [item for part in parts if (item := str(part).strip())]


def _storage_root(root: str) -> str:
    """Make a path absolute, so that it means the same to every process."""
    if "://" not in root:
        return str(Path(root).expanduser().absolute())
    if not root.startswith(("file://", "s3://")):
        raise ValueError("a storage root must be a path, file:// or s3://")
    return root


def _stores(value: Any) -> dict[str, Store]:
    return parse_stores(json.loads(value) if isinstance(value, str) else value)


def _zone_name(name: str) -> str:
    parse_zone(name)
    return name


Trimmed = Annotated[str, AfterValidator(str.strip)]
WebAddress = Annotated[str, url_with_scheme("http", "https")]
ZoneName = Annotated[str, AfterValidator(_zone_name)]
# Written as `12h` or `90 min`.
Seconds = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
# Values between commas, or a JSON list where a value holds a comma.
Names = Annotated[list[str], NoDecode, BeforeValidator(_split)]
StorageRoots = Annotated[
    list[Annotated[str, AfterValidator(_storage_root)]], NoDecode, BeforeValidator(_split)
]
# A table in the file, or JSON in the environment.
Stores = Annotated[dict[str, Store], NoDecode, PlainValidator(_stores)]
