"""A checkpoint's identity: one digest of its bytes, wherever they lie and whatever their name."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainkeep.manifest import is_checkpoint_file

_SIDE_FILE = re.compile(
    r"\.(cfg|csv|html|ini|jinja|jpe?g|jsonl?|md|md5|pdf|png|py|rst|sh|sha\w+|toml|txt|ya?ml)$"
    r"|(^|/)(readme|licen[cs]e|notes?|_success|\.git\w+)$",
    re.IGNORECASE,
)


def contents_of(files: Sequence[Mapping[str, Any]]) -> str:
    """The digest of the files' digests, or "" if no file is known or all are empty.

    Only the files that can hold tensors count. A copy may gain or lose a note, a log or a
    configuration file, and still hold the same weights.
    """
    own = [file for file in files if is_checkpoint_file(file["path"])] or files
    counted = [file for file in own if not _SIDE_FILE.search(file["path"])] or own
    digests = sorted(f"{file['digest']} {file['size']}" for file in counted if file["size"])
    if not digests:
        return ""
    return hashlib.blake2b("\n".join(digests).encode(), digest_size=16).hexdigest()


def algorithm_of(files: Sequence[Mapping[str, Any]]) -> str:
    """`blake3` or `sha256`; both, joined by `+`, for a list that mixes them."""
    return "+".join(sorted({file["digest"].partition(":")[0] for file in files}))
