"""This process's clock, and how far it is from the server's and from the storage's.

An offset is the number of seconds to add to this clock's time to get the other clock's.
"""

import math
import os
import tempfile
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path

# `trainkeep run` passes its offset to its command in this variable, so that both use the same one.
OFFSET_VARIABLE = "TRAINKEEP_CLOCK_OFFSET"
# The header with the server's Unix time. `Date` is used instead if a proxy drops this header.
TIME_HEADER = "Trainkeep-Time"
# The resolution of an HTTP date, and of file times on some file systems.
RESOLUTION_SECONDS = 1.0

_NEGLIGIBLE_SECONDS = 0.05
_BOOTED_AT = time.time() - time.monotonic()


def now() -> float:
    """Return the node's time, ignoring any clock jump since this process began.

    One offset is then valid for every time that the process reports.
    """
    wall, steady = time.time(), _BOOTED_AT + time.monotonic()
    return wall if abs(wall - steady) < RESOLUTION_SECONDS else steady


class ServerOffset:
    """Measured from the server's answers. `seconds` is None before the first."""

    def __init__(self) -> None:
        self.seconds: float | None = None

    def observe(self, headers: Mapping[str, str], asked_at: float, answered_at: float) -> None:
        if (stated := _number(headers.get(TIME_HEADER))) is not None:
            rounding = 0.0
        else:
            try:
                stated = parsedate_to_datetime(headers.get("Date", "")).timestamp()
            except ValueError:
                return
            rounding = RESOLUTION_SECONDS
        # The server read its clock at some moment during the request.
        least, most = stated - answered_at, stated + rounding - asked_at
        # Corrected times stay in order only while the offset is constant, so avoid changing it.
        held = _number(os.environ.get(OFFSET_VARIABLE)) if self.seconds is None else self.seconds
        if held is not None and least - RESOLUTION_SECONDS <= held <= most + RESOLUTION_SECONDS:
            self.seconds = held
        elif least - _NEGLIGIBLE_SECONDS <= 0 <= most + _NEGLIGIBLE_SECONDS:
            self.seconds = 0.0
        else:
            # Use the lower bound, so that no corrected time lies in the server's future.
            self.seconds = round(least, 6)


def storage_offset(directory: str | Path) -> float | None:
    """Return the offset to the clock that timestamps the files in a directory.

    None if no file can be created there.
    """
    try:
        before = now()
        with tempfile.TemporaryFile(dir=directory, prefix=".tmp") as probe:
            dated, after = os.fstat(probe.fileno()).st_mtime, now()
    except OSError:
        return None
    agrees = before - RESOLUTION_SECONDS <= dated <= after + RESOLUTION_SECONDS
    return 0.0 if agrees else round(dated - after, 3)


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if math.isfinite(number) else None
