"""The backup file: a gzipped tar of a manifest, a SQLite database and the configuration."""

import gzip
import io
import json
import os
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import Any

from trainkeep.errors import TrainkeepError
from trainkeep_site.data_dir import DATABASE

FORMAT = 1
MANIFEST = "trainkeep-backup.json"
CONFIG = "trainkeep.toml"


def require_replaceable(target: Path) -> None:
    """Allow overwriting only an older backup, in case a typo names the database, say."""
    if not target.exists() or not target.stat().st_size:
        return
    try:
        with tarfile.open(target, mode="r|gz") as tar:
            first = tar.next()
    except (tarfile.TarError, zlib.error, EOFError):
        first = None
    if first is None or first.name != MANIFEST:
        raise TrainkeepError(f"{target} exists and is not a trainkeep backup: name another file")


def write(target: Path, manifest: dict[str, Any], members: dict[str, Path]) -> None:
    """The target appears whole or not at all, readable by its owner alone."""
    with tempfile.NamedTemporaryFile(dir=target.parent, prefix=f".{target.name}.") as draft:
        with tarfile.open(fileobj=draft, mode="w:gz", compresslevel=1, dereference=True) as tar:
            content = json.dumps({"format": FORMAT, **manifest}, indent=2).encode()
            header = tarfile.TarInfo(MANIFEST)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
            for name, path in members.items():
                tar.add(path, arcname=name)
        draft.flush()
        os.fsync(draft.fileno())
        Path(draft.name).replace(target)
        Path(draft.name).touch()  # For the context manager to remove.


def unpack(source: Path, directory: Path) -> dict[str, Any]:
    """Unpack a backup into an empty directory, checking all of it, and return its manifest."""
    manifest = None
    try:
        with gzip.open(source) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            for member in tar:
                content = tar.extractfile(member) if member.isfile() else None
                expected = (MANIFEST,) if manifest is None else (DATABASE, CONFIG)
                if content is None or member.name not in expected:
                    raise ValueError(f"it holds {member.name!r}")
                if manifest is None:
                    manifest = _checked(json.loads(content.read(2**20)))
                    continue
                with (directory / member.name).open("wb") as copy:
                    shutil.copyfileobj(content, copy)
            while stream.read(2**20):  # gzip checks its CRC only at the very end.
                pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise TrainkeepError(f"{source} is damaged, or not a trainkeep backup: {error}") from error
    if manifest is None or not (directory / DATABASE).exists():
        raise TrainkeepError(f"{source} is not a trainkeep backup: it holds no database")
    return manifest


def _checked(manifest: Any) -> dict[str, Any]:
    if not isinstance(manifest, dict) or "format" not in manifest:
        raise ValueError("its manifest names no format")
    if manifest["format"] != FORMAT:
        raise TrainkeepError(f"this backup needs trainkeep {manifest.get('version')} or later")
    return manifest
