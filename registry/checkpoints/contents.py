"""A checkpoint's identity: one digest of its bytes, wherever they lie and whatever their name."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from trainkeep.manifest import is_checkpoint_file


def contents_of(files: Sequence[Mapping[str, Any]]) -> str:
    """The digest of the files' digests, or "" if no file is known or all are empty.

    Manifests, logs and pointer files are left out, since one list has them and another does not.
    """
    counted = [file for file in files if is_checkpoint_file(file["path"])] or files
    digests = sorted(f"{file['digest']} {file['size']}" for file in counted if file["size"])
    if not digests:
        return ""
    return hashlib.blake2b("\n".join(digests).encode(), digest_size=16).hexdigest()


def algorithm_of(files: Sequence[Mapping[str, Any]]) -> str:
    """`blake3` or `sha256`; both, joined by `+`, for a list that mixes them."""
    return "+".join(sorted({file["digest"].partition(":")[0] for file in files}))
