"""The files through which a supervisor, its wrappers and the trainer's ranks hear of one another.

The board is in a directory that all nodes share, and has what goes up to the supervisor. Marks are
on each node's own disk, and have the wrapper's requests to its ranks.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeep.api.disk import UnreadableRecord, read_record, write_record

BOARD_VARIABLE, MARKS_VARIABLE = "TRAINKEEP_BOARD", "TRAINKEEP_MARKS"
_PROGRESS_SECONDS = 0.5

Note = dict[str, Any]


class Board:
    """One attempt's. Nothing here raises, since the storage may be what has failed."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @classmethod
    def of(cls, home: Path, attempt: str) -> "Board":
        return cls(home / "supervised" / attempt)

    def post(self, name: str, **facts: Any) -> None:
        with suppress(OSError):
            write_record(self.directory / f"{name}.json", facts)

    def read(self, prefix: str, skip: Any = ()) -> dict[str, Note]:
        """The notes whose names begin like this, by name, but for those in `skip`."""
        notes = {}
        # Listing the directory bypasses an NFS client's cached "no such file".
        with suppress(OSError, UnreadableRecord):
            for path in self.directory.glob(f"{prefix}*.json"):
                if path.stem not in skip and (note := read_record(path)) is not None:
                    notes[path.stem] = note
        return notes

    def post_changes(self, name: str, look: Callable[[], Note | None]) -> threading.Event:
        """From a thread, post what `look` returns whenever it changes. Set the event to end it."""
        ended = threading.Event()

        def follow() -> None:
            posted, is_last = None, False
            while not is_last:
                is_last = ended.wait(_PROGRESS_SECONDS)
                if (note := look()) and note != posted:
                    self.post(name, **(posted := note))

        threading.Thread(target=follow, name="trainkeep-progress", daemon=True).start()
        return ended


class Marks:
    # Save as soon as you can.
    SAVE = "save"
    # The supervisor is stopping the job, and reports why.
    STOP = "stop"

    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def put(self, name: str) -> None:
        if self.directory:
            with suppress(OSError):
                (self.directory / name).touch()

    def has(self, name: str) -> bool:
        return self.directory is not None and (self.directory / name).exists()

    def clear(self, name: str) -> None:
        if self.directory:
            (self.directory / name).unlink(missing_ok=True)


def own_board() -> Board | None:
    return Board(Path(path)) if (path := os.environ.get(BOARD_VARIABLE)) else None


def own_marks() -> Marks:
    return Marks(Path(path) if (path := os.environ.get(MARKS_VARIABLE)) else None)
