"""Checks a drill's files against their records: its verdict is only about the registered bytes."""

from collections.abc import Callable

from trainkeep.errors import TrainkeepError
from trainkeep.manifest import FileRecord, new_hasher
from trainkeep.storage import Location


class WrongBytes(TrainkeepError):
    """A file's size or digest is not the registered one."""


def check_file(
    location: Location, path: str, record: FileRecord | None, take: Callable[[memoryview], object]
) -> None:
    """Read a file through `take`, and compare it with its record, if it has one."""
    algorithm, _, digest = (record.digest if record else "blake3:").partition(":")
    hasher = new_hasher(algorithm)
    with location.open(path) as reader:
        for chunk in reader.views():
            hasher.update(chunk)
            take(chunk)
        if record is None:
            return
        reader.check_unchanged()
    if reader.size != record.size:
        raise WrongBytes(f"{path} has {reader.size:,} bytes, not {record.size:,}.")
    if hasher.hexdigest() != digest:
        raise WrongBytes(f"{path} has another digest.")
