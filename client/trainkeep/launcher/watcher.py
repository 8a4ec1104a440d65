"""Runs `trainkeep scan` for a wrapped trainer, in a process that cannot take the trainer down."""

import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from trainkeep.launcher.signals import Signals
from trainkeep.slurm.signals import deaf_children
from trainkeep.storage import NotFound, is_s3, normalize_uri, open_location

# Hashing a large last checkpoint takes a while. If it times out, the next start registers it.
_LAST_LOOK_SECONDS = 600.0
_STANDARD_ERROR = 2


def holds_saves(directory: str) -> bool:
    """Whether a finished checkpoint lies there, registered or not."""
    # They load numpy, which a wrapper can do without.
    from trainkeep.discovery.candidates import find_candidates
    from trainkeep.discovery.readiness import examine

    try:
        location = open_location(directory)
        found = find_candidates(location.files(), location.name)
        return any(not examine(location, each).waiting_for for each in found)
    except NotFound:
        return False


def catch_up(directory: str, run: str, keep: int) -> bool:
    """Register what an earlier attempt saved just before it died. Says whether all went well."""
    if not is_s3(place := normalize_uri(directory)) and not any(Path(place).glob("[!.]*")):
        return True
    return subprocess.run(_scan(directory, run, keep), stdout=_STANDARD_ERROR).returncode == 0


@contextmanager
def watching(
    directory: str, run: str, keep: int, environment: Mapping[str, str], signals: Signals
) -> Iterator[None]:
    command = _scan(directory, run, keep)
    with deaf_children(but=frozenset({signal.SIGTERM})):
        watcher = subprocess.Popen([*command, "--watch"], env=environment, stdout=_STANDARD_ERROR)
    try:
        yield
    finally:
        # A scheduler's SIGTERM reaches the watcher too, which then looks before the last save.
        looked_early = signal.SIGTERM in signals.received or watcher.poll() is not None
        watcher.terminate()  # It takes a last look.
        try:
            # Unless the trainer was so quick that the watcher had not begun to listen.
            if watcher.wait(_LAST_LOOK_SECONDS) == -signal.SIGTERM or looked_early:
                with deaf_children():
                    subprocess.run(
                        command, env=environment, stdout=_STANDARD_ERROR, timeout=_LAST_LOOK_SECONDS
                    )
        except subprocess.TimeoutExpired:
            watcher.kill()


def _scan(directory: str, run: str, keep: int) -> list[str]:
    return [sys.executable, "-m", "trainkeep", "scan", directory, f"--run={run}", f"--keep={keep}"]
