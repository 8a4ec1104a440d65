"""A drill's scratch directory, and the end of everything that was started from it.

The worker holds a lock in the directory for as long as it lives, so a directory whose lock is
free was left by a worker that died. Each child carries the directory's path in its environment:
that finds it even after torchrun has moved it to a session of its own.
"""

import fcntl
import hashlib
import os
import shutil
import signal
import socket
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.conf import settings

from trainkeep_site.core.config import config
from workers.drills import slurm

_MARK = "TRAINKEEP_DRILL_SCRATCH"
_GRACE_SECONDS = 3
_PATIENCE_SECONDS = 30


class Scratch:
    def __init__(self, path: Path) -> None:
        self.path = path
        # By the whole path: a copied data directory must not cancel the original's Slurm job.
        self.job_name = f"trainkeep-drill-{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
        self.mark = {_MARK: str(path)}
        self._slurm_note = path / "slurm"

    def expect_slurm_job(self, search_path: str) -> None:
        """On disk, so that a worker that comes back knows to cancel it, and with which PATH."""
        self._slurm_note.write_text(search_path)

    def end_processes(self, *sessions: int) -> None:
        """Ask the processes to exit, then kill them.

        `sessions` are those known to be the drill's.
        """
        known, asked = set(sessions), False
        began = time.monotonic()
        while (pids := self._processes(known)) and time.monotonic() - began < _PATIENCE_SECONDS:
            overdue = time.monotonic() - began > _GRACE_SECONDS
            for pid in pids if overdue or not asked else ():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
            asked = True
            time.sleep(0.02)
        with suppress(FileNotFoundError):
            slurm.cancel(self.job_name, self._slurm_note.read_text())
            self._slurm_note.unlink()

    def remove(self) -> None:
        self.end_processes()
        remove_tree(self.path)

    def _processes(self, sessions: set[int]) -> list[int]:
        """Find the processes that carry the drill's marker, and the rest of their sessions.

        Those sessions are added to `sessions`.
        """
        mark = os.fsencode(f"{_MARK}={self.path}")
        session_of = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                state, _, _, session = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:4]
                if state != b"Z" and int(session) != os.getsid(0):
                    session_of[int(entry.name)] = int(session)
                    if mark in (entry / "environ").read_bytes().split(b"\0"):
                        sessions.add(int(session))
        return [pid for pid, session in session_of.items() if session in sessions]


@contextmanager
def new_scratch() -> Iterator[Scratch]:
    remove_abandoned()
    with _locked(_root() / ".lock"):
        scratch = Scratch(Path(tempfile.mkdtemp(prefix=_prefix(), dir=_root())))
        owner = (scratch.path / "lock").open("w")
        fcntl.flock(owner, fcntl.LOCK_EX)
    with owner:
        try:
            yield scratch
        finally:
            scratch.remove()


def remove_abandoned() -> None:
    """End the processes and remove the files of drills whose worker on this machine died."""
    with _locked(_root() / ".lock"):
        for path in _root().glob(f"{_prefix()}*"):
            with suppress(BlockingIOError, FileNotFoundError), (path / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                Scratch(path).remove()


def remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        # A recipe may leave directories that it made read-only.
        for parent, directories, _ in os.walk(path):
            for directory in (Path(parent, name) for name in directories):
                if not directory.is_symlink():
                    with suppress(OSError):
                        directory.chmod(stat.S_IRWXU)
        shutil.rmtree(path, ignore_errors=True)


def _root() -> Path:
    root = Path(config().scratch_dir or settings.DATA_DIR / "scratch").absolute()
    root.mkdir(parents=True, exist_ok=True)
    return root


def _prefix() -> str:
    # Machines may share the directory, and only this one can end its own processes.
    name = config().node or socket.gethostname()
    return f"drill-{hashlib.sha256(name.encode()).hexdigest()[:6]}-"


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
