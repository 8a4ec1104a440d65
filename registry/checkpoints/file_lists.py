"""The list of files that a registration brings."""

from typing import Any

from django.core.exceptions import ValidationError

from trainkeep.manifest import FileRecord, ManifestError

MAX_FILES = 100_000
_MAX_FILE_SIZE = 2**46


def parse_files(entries: list[Any]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Check a request's `files`. Returns them in order of path, and the host of each shard."""
    if len(entries) > MAX_FILES:
        raise ValidationError({"files": f"A checkpoint can have at most {MAX_FILES:,} files."})
    files: dict[str, dict[str, Any]] = {}
    hosts = {}
    for index, entry in enumerate(entries):
        try:
            record = _parse_file(entry)
            if record.path in files:
                raise ManifestError(f"{record.path} is listed twice")
        except ManifestError as error:
            message = str(error).encode(errors="replace").decode()[:500]
            raise ValidationError({"files": f"Entry {index}: {message}."}) from error
        files[record.path] = {"path": record.path, "size": record.size, "digest": record.digest}
        if entry.get("host"):
            hosts[record.path] = entry["host"]
    return [files[path] for path in sorted(files)], hosts


def _parse_file(entry: Any) -> FileRecord:
    if not isinstance(entry, dict) or entry.keys() - {"path", "size", "digest", "host"}:
        raise ManifestError("a file is an object with path, size, digest and optionally host")
    record = FileRecord.from_dict(entry)
    if record.size > _MAX_FILE_SIZE:
        raise ManifestError(f"the size of {record.path} is above 64 TiB")
    if len(record.path) > 4096 or any("\ud800" <= letter <= "\udfff" for letter in record.path):
        raise ManifestError("a path must be valid text of at most 4,096 characters")
    if not isinstance(entry.get("host") or "", str):
        raise ManifestError(f"the host of {record.path} must be a name")
    return record
