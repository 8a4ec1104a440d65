"""Ends the processes of one attempt, also those that have left its process group. Linux only."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

# Every process of an attempt inherits this, as ATTEMPT/WRAPPER/.
VARIABLE = "TRAINKEEP_STARTED_BY"
_EXIT_SECONDS = 5.0


def name_of(attempt: str, wrapper: int, part: str = "command") -> str:
    return f"{attempt}/{wrapper}/{part}"


def kill_all(started_by: str) -> None:
    """Kill the processes whose variable begins like this, and wait a little for them to go."""
    wanted = f"\0{VARIABLE}={started_by}".encode()
    deadline = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < deadline:
        found = False
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if wanted in b"\0" + (process / "environ").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)
                    found = True
        if not found:
            return
        time.sleep(0.02)
