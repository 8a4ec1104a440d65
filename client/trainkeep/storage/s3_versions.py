"""Deleting objects so that their space is freed. In a versioned bucket, a delete only hides."""

from collections import defaultdict
from typing import Any

from trainkeep.storage.errors import Unreachable
from trainkeep.storage.s3_clients import address, refusal_code, translated

_Version = dict[str, Any]


def delete_objects(client: Any, prefix: str, uris: list[str]) -> list[str]:
    """Delete these objects under `prefix`, and return those whose bytes the bucket still holds."""
    histories = _histories(client, prefix)
    return [uri for uri in uris if not _delete(client, uri, histories.get(address(uri)["Key"]))]


def _histories(client: Any, prefix: str) -> dict[str, list[_Version]]:
    """Each key's versions and delete markers. Empty where the store will not list them."""
    histories = defaultdict(list)
    place = address(prefix)
    try:
        with translated(prefix):
            paginator = client.get_paginator("list_object_versions")
            for page in paginator.paginate(Bucket=place["Bucket"], Prefix=place["Key"]):
                for version in (*page.get("Versions", ()), *page.get("DeleteMarkers", ())):
                    histories[version["Key"]].append(version)
    except Unreachable as error:
        if refusal_code(error) is None:
            raise
    return histories


def _delete(client: Any, uri: str, history: list[_Version] | None) -> bool:
    def remove(**version: str) -> dict[str, Any]:
        with translated(uri):
            return dict(client.delete_object(**address(uri), **version))

    contents = [each for each in history or () if "ETag" in each]
    if all(each.get("VersionId") in (None, "", "null") for each in contents):
        return not remove().get("DeleteMarker") or history is not None
    newest = max(contents, key=lambda each: (each["IsLatest"], each["LastModified"]))
    # Other bytes that once had this key are not this checkpoint's. They stay, and stay hidden.
    own = [each for each in contents if each["ETag"] == newest["ETag"]]
    if len(own) < len(contents):
        remove()
    else:
        own += [each for each in history or () if "ETag" not in each]
    try:
        # Markers last, so that a deletion that is cut short brings nothing back.
        for version in sorted(own, key=lambda each: ("ETag" not in each, each["IsLatest"])):
            remove(VersionId=version["VersionId"])
    except Unreachable as error:
        if refusal_code(error) is None:
            raise
        remove()  # No right to delete versions, or an object lock.
        return False
    return True
