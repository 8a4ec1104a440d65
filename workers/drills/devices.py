"""The devices of this worker, and one drill at a time on each GPU."""

import fcntl
import functools
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainkeep_site.core.jobs import Retry
from workers.drills.errors import Obstacle
from workers.drills.recipes import inherited_environment

logger = logging.getLogger(__name__)

Device = dict[str, Any]
CPU: Device = {"device": "cpu", "type": "cpu", "model": "CPU"}
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


@functools.cache
def devices() -> list[Device]:
    """The GPUs that torch can use, else the CPU."""
    if not any(map(os.path.exists, _DRIVER_FILES)):
        return [CPU]
    try:
        listing = subprocess.run(
            [sys.executable, "-m", "trainkeep.drill.environment"],
            env=inherited_environment(),
            capture_output=True,
            timeout=300,
            check=True,
        )
        return json.loads(listing.stdout.splitlines()[-1]) or [CPU]
    except (subprocess.SubprocessError, ValueError, IndexError) as error:
        logger.warning("Drills will run on the CPU: torch could not list the GPUs (%s)", error)
        return [CPU]


@contextmanager
def reserve(count: int, first: str = "") -> Iterator[list[Device]]:
    """Hold `count` GPUs, `first` among them. Raises Retry while they are busy."""
    gpus = [device for device in devices() if "uuid" in device]
    if not gpus or not count:
        yield [CPU]
        return
    if count > len(gpus):
        raise Obstacle("recipe", f"The recipe needs {count} GPUs; this worker has {len(gpus)}.")
    names = [gpu["device"] for gpu in gpus]
    if first in names:
        # Always the same neighbours, so that a rerun meets the same hardware.
        gpus = (gpus * 2)[names.index(first) :][:count]
    with ExitStack() as locks:
        held: list[Device] = []
        for gpu in gpus:
            if len(held) < count and _lock(gpu, locks):
                held.append(gpu)
        if len(held) < count:
            raise Retry("Waiting for a free GPU.", timedelta(seconds=5))
        yield held


def child_device(held: list[Device]) -> str:
    return "cuda" if "uuid" in held[0] else "cpu"


def child_environment(held: list[Device]) -> dict[str, str]:
    """Hides every other GPU from the child."""
    if "uuid" not in held[0]:
        return {}
    indexes = [int(gpu["device"].partition(":")[2]) for gpu in held]
    ours = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    return {"CUDA_VISIBLE_DEVICES": ",".join(ours[n] if ours else str(n) for n in indexes)}


def _lock(gpu: Device, locks: ExitStack) -> bool:
    # In the machine's own temporary directory, since several workers may see the same GPU.
    path = Path(tempfile.gettempdir(), f"trainkeep-{gpu['uuid']}.lock")
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    locks.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
