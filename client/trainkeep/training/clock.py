"""This process's clock, and how far it is from the server's and from the storage's.

An offset is the number of seconds to add to this clock's time to get the other clock's.
"""

import math
import os
import tempfile
import time
from email.utils import parsedate_to_datetime
from pathlib import Path

# By which `trainkeep run` gives its offset to its command, so that both use the same one.
OFFSET_VARIABLE = "TRAINKEEP_CLOCK_OFFSET"
# Of an HTTP date, and of the times on some file systems.
RESOLUTION_SECONDS = 1.0

_BOOTED_AT = time.time() - time.monotonic()


def now() -> float:
    """The node's time, less any jump since this process began: one offset fits all its times."""
    wall, steady = time.time(), _BOOTED_AT + time.monotonic()
    return wall if abs(wall - steady) < RESOLUTION_SECONDS else steady


class ServerOffset:
    """Measured from the `Date` of the server's answers. `seconds` is None before the first."""

    def __init__(self) -> None:
        self.seconds: float | None = None

    def observe(self, date: str | None, asked_at: float, answered_at: float) -> None:
        try:
            stated = parsedate_to_datetime(date or "").timestamp()
        except ValueError:
            return
        # The date is rounded down, and was read at some moment during the request.
        least, most = stated - answered_at, stated + RESOLUTION_SECONDS - asked_at
        # Times keep their order only while the offset stays the same, so it changes reluctantly.
        held = _inherited_offset() if self.seconds is None else self.seconds
        if held is not None and least - RESOLUTION_SECONDS <= held <= most + RESOLUTION_SECONDS:
            self.seconds = held
        else:
            # With the least, no corrected time lies in the server's future.
            self.seconds = 0.0 if least <= 0 <= most else round(least, 3)


def storage_offset(directory: str | Path) -> float | None:
    """To the clock that dates the files in a directory. None if no file can be made there."""
    try:
        before = now()
        with tempfile.TemporaryFile(dir=directory, prefix=".tmp") as probe:
            dated = os.fstat(probe.fileno()).st_mtime
    except OSError:
        return None
    after = now()
    agrees = before - RESOLUTION_SECONDS <= dated <= after + RESOLUTION_SECONDS
    return 0.0 if agrees else round(dated - after, 3)


def _inherited_offset() -> float | None:
    try:
        seconds = float(os.environ.get(OFFSET_VARIABLE, ""))
    except ValueError:
        return None
    return seconds if math.isfinite(seconds) else None
