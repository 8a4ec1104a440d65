"""Small files that survive a crash: a reader sees the old content or the new."""

import errno
import json
import os
from pathlib import Path
from typing import Any

from trainkeep.errors import TrainkeepError

FORMAT_VERSION = 1


class UnreadableRecord(TrainkeepError):
    """One of the client's own files is damaged, or was written by a newer client."""


def write_record(path: Path, fields: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(json.dumps({"version": FORMAT_VERSION, **fields}, default=str))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def read_record(path: Path) -> dict[str, Any] | None:
    """None where there is no such file."""
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("version")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableRecord(f"{path} is damaged ({error}).") from None
    if version != FORMAT_VERSION:
        raise UnreadableRecord(f"{path} has format {version}: upgrade trainkeep-client.")
    return fields


def sync(path: Path) -> None:
    """Flush a file, or a directory's entries, to the device."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no fsync for directories.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
