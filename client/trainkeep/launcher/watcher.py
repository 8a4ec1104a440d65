"""Runs `trainkeep scan` for a wrapped trainer, in a process that cannot take the trainer down."""

import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from trainkeep.storage import is_s3, normalize_uri

# Hashing a large last checkpoint takes a while. If it times out, the next start registers it.
_LAST_LOOK_SECONDS = 600.0
_STANDARD_ERROR = 2


def catch_up(directory: str, run: str, keep: int) -> bool:
    """Register what an earlier attempt saved just before it died. Says whether all went well."""
    if not is_s3(place := normalize_uri(directory)) and not any(Path(place).glob("[!.]*")):
        return True
    return subprocess.run(_scan(directory, run, keep), stdout=_STANDARD_ERROR).returncode == 0


@contextmanager
def watching(directory: str, run: str, keep: int, environment: Mapping[str, str]) -> Iterator[None]:
    command = _scan(directory, run, keep)
    watcher = subprocess.Popen([*command, "--watch"], env=environment, stdout=_STANDARD_ERROR)
    try:
        yield
    finally:
        watcher.terminate()  # It takes a last look.
        try:
            # Unless the trainer was so quick that the watcher had not begun to listen.
            if watcher.wait(_LAST_LOOK_SECONDS) == -signal.SIGTERM:
                subprocess.run(command, env=environment, stdout=_STANDARD_ERROR)
        except subprocess.TimeoutExpired:
            watcher.kill()


def _scan(directory: str, run: str, keep: int) -> list[str]:
    return [sys.executable, "-m", "trainkeep", "scan", directory, f"--run={run}", f"--keep={keep}"]
