"""Tell whether a GPU that the kernel complains of is this job's, on a node that jobs may share."""

import os
from pathlib import Path

_DRIVER_GPUS = Path("/proc/driver/nvidia/gpus")


class JobGpus:
    def __init__(self) -> None:
        # Only the folders' names are read here. Their files ask the driver, which may be stuck.
        try:
            self._on_node = sorted(path.name.lower()[:-2] for path in _DRIVER_GPUS.iterdir())
        except OSError:
            self._on_node = []

    def surely_include(self, address: str | None) -> bool:
        """`address` is such as `0000:91:00`. None stands for a part that all GPUs share."""
        if not self._on_node:  # Nothing suggests that the node is shared.
            return True
        if address and address.lower() not in self._on_node:  # A container sees only its own.
            return False
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        if given is None:
            return True
        # Which GPU an index means depends on cgroups and on CUDA's own order, so only a job that
        # has all of them is sure. Another learns of its own GPU's fault from CUDA's error.
        return len([name for name in given.split(",") if name.strip()]) >= len(self._on_node)
