"""The thread that polls the node's watchers."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from trainkeep.node_health.fault import Fault
from trainkeep.node_health.infiniband import InfinibandPorts
from trainkeep.node_health.kernel_faults import KernelFaults
from trainkeep.node_health.kernel_log import KernelLog
from trainkeep.node_health.nvml import NvmlEvents
from trainkeep.node_health.oom_kills import OomKills

logger = logging.getLogger(__name__)


class Watcher(Protocol):
    seconds_between_polls: float

    def poll(self) -> list[Fault]:
        """Return the faults that are new since the last call, without waiting for any."""

    def close(self) -> None: ...


class NodeHealth:
    """Calls `on_fault`, from a thread of its own, for each fault that begins inside the block."""

    def __init__(self, on_fault: Callable[[Fault], None]) -> None:
        self._on_fault = on_fault
        self._stopped = threading.Event()

    def __enter__(self) -> "NodeHealth":
        if os.environ.get("TRAINKEEP_NODE_HEALTH") == "0":
            return self
        self._stopped = threading.Event()
        # Shared, so that an Xid which both the kernel log and NVML show is reported once.
        faults = KernelFaults()
        watchers: list[Watcher] = [
            InfinibandPorts(Path(os.environ.get("TRAINKEEP_SYSFS") or "/sys")),
            NvmlEvents(faults),
        ]
        with contextlib.suppress(OSError):  # Most containers and many users may not read it.
            path = Path(os.environ.get("TRAINKEEP_KERNEL_LOG") or "/dev/kmsg")
            kills = OomKills()
            watchers += [kills, KernelLog(path, faults, kills)]
        thread = threading.Thread(
            target=self._run, args=(watchers, self._stopped), name="node-health", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:
            logger.warning("This node's health is not watched: no thread could be started.")
            _close(watchers)
        return self

    def __exit__(self, *exception: object) -> None:
        # The thread is not joined: a broken driver may never let it return.
        self._stopped.set()

    def _run(self, watchers: list[Watcher], stopped: threading.Event) -> None:
        due = dict.fromkeys(watchers, 0.0)
        failed: set[Watcher] = set()
        while not stopped.is_set():
            watcher = min(due, key=due.__getitem__)
            if stopped.wait(max(0.0, due[watcher] - time.monotonic())):
                break
            due[watcher] = time.monotonic() + watcher.seconds_between_polls
            try:
                faults = watcher.poll()
            except Exception as error:
                if watcher not in failed:
                    logger.warning("The watcher %s failed: %r", type(watcher).__name__, error)
                failed.add(watcher)
                continue
            for fault in faults:
                if not stopped.is_set():
                    self._report(fault)
        _close(watchers)

    def _report(self, fault: Fault) -> None:
        try:
            self._on_fault(fault)
        except Exception as error:
            logger.warning("Could not report a fault of this node (%s): %s", fault.title, error)


def _close(watchers: list[Watcher]) -> None:
    for watcher in watchers:
        with contextlib.suppress(Exception):
            watcher.close()
