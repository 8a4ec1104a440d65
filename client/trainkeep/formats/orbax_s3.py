"""Points tensorstore at the S3 store that serves a URI, with that store's credentials."""

import os
import re
import tempfile
import weakref
from typing import Any

from trainkeep.storage.s3_clients import address, client_for, session_for, translated
from trainkeep.storage.stores import store_of

# Amazon's own endpoints, among which tensorstore finds the bucket's by itself.
_AMAZON = re.compile(r"https://s3([.-][\w-]+)?\.amazonaws\.com")
_PROFILE = "trainkeep"


def kvstore_for(uri: str, owner: object) -> dict[str, Any]:
    """tensorstore's description of the directory at `uri`. It is valid while `owner` lives."""
    place, store = address(uri), store_of(uri)
    path = f"{place['Key']}/".lstrip("/")
    spec: dict[str, Any] = {"driver": "s3", "bucket": place["Bucket"], "path": path}
    if not _AMAZON.fullmatch(endpoint := client_for(uri).meta.endpoint_url):
        spec["endpoint"] = endpoint
    session = session_for(uri)
    usual_region = None if store.region or store.profile else os.environ.get("AWS_REGION")
    if region := usual_region or session.region_name:
        spec["aws_region"] = region
    if store.access_key_id or store.profile:
        with translated(uri):
            keys = session.get_credentials().get_frozen_credentials()
        file = _credentials_file(keys, owner)
        spec["aws_credentials"] = {"type": "profile", "profile": _PROFILE, "credentials_file": file}
    elif "AWS_ACCESS_KEY_ID" in os.environ:
        spec["aws_credentials"] = {"type": "environment"}
    return spec


def _credentials_file(keys: Any, owner: object) -> str:
    """tensorstore takes keys only from the environment or a file. This one has no name on disk."""
    lines = [
        f"[{_PROFILE}]",
        f"aws_access_key_id = {keys.access_key}",
        f"aws_secret_access_key = {keys.secret_key}",
        f"aws_session_token = {keys.token}" if keys.token else "",
    ]
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    weakref.finalize(owner, file.close)
    file.write("\n".join([*lines, ""]).encode())
    return f"/proc/self/fd/{file.fileno()}"
