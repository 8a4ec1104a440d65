"""Find and open the log files of a job."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from trainkeep.diagnose.reading import LogError

# A job's directory also holds its checkpoints, code and settings, which only look like faults.
_NOT_LOGS = frozenset(
    {".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".distcp", ".pkl", ".npy", ".npz", ".parquet"}
    | {".arrow", ".py", ".pyc", ".sh", ".sbatch", ".yaml", ".yml", ".toml", ".md", ".png", ".so"}
)


def open_logs(paths: Iterable[str | os.PathLike[str]]) -> Iterator[tuple[str, BinaryIO]]:
    """Yield each file's name and content, with one file open at a time."""
    for given in map(Path, paths):
        for path in _within(given) if given.is_dir() else [given]:
            try:
                stream = path.open("rb")
            except OSError as error:
                raise LogError(f"cannot read {path}: {error.strerror}") from None
            with stream:
                yield str(path), stream


def files_within(directory: Path) -> list[Path]:
    """Every file below `directory` that is not hidden."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )


def may_be_a_log(path: Path) -> bool:
    return path.suffix not in _NOT_LOGS


def _within(directory: Path) -> list[Path]:
    found = list(filter(may_be_a_log, files_within(directory)))
    if not found:
        raise LogError(f"{directory} holds no log files")
    return found
