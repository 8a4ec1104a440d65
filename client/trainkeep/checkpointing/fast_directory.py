"""A node's fast tier: what kind it is, how much it may hold, and what must go to make room."""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainkeep.errors import TrainkeepError

_IN_MEMORY = ("tmpfs", "ramfs")
# Files in memory count against the job's own limit, beside its copy of the state in host memory.
_SHARE_OF_MEMORY = 0.25
_MOUNTS = Path("/proc/self/mounts")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Space:
    """One node's fast directory before a save."""

    held: dict[str, int]  # The bytes in each checkpoint's folder, whole or not.
    free: int
    cap: int | None


class FastDirectory:
    """One run's folder in it. The path is the same on every node, and the files are its own."""

    def __init__(self, root: str, run: str, durable: str, max_bytes: int | None) -> None:
        # Jobs that have no server all have the same run name.
        self.path = Path(root, f"{run[:200]}-{hashlib.sha256(durable.encode()).hexdigest()[:8]}")
        self.tier = "memory" if _file_system_of(self.path) in _IN_MEMORY else "local"
        if max_bytes is None and self.tier == "memory":
            max_bytes = int(memory_limit() * _SHARE_OF_MEMORY)
        self._cap = max_bytes

    def create(self) -> None:
        """Only for this user, since a place such as /dev/shm is open to all."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise TrainkeepError(f"fast_directory cannot be used: {error}") from error

    def space(self) -> Space:
        try:
            self.create()  # It may have been wiped.
            held = {each.name: _bytes_in(each) for each in self.path.glob("step-*")}
            return Space(held, shutil.disk_usage(self.path).free, self._cap)
        except (OSError, TrainkeepError):
            return Space({}, 0, self._cap)

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            shutil.rmtree(self.path / name, ignore_errors=True)


def make_room(
    needs: Sequence[tuple[Space, int]], removable: Sequence[str], *, leave: int
) -> list[str] | None:
    """Choose which of `removable`, oldest first, must go so that each node can take its bytes.

    At most `leave` of them stay. None if there is no room even without them.
    """

    def fits(space: Space, needed: int, gone: Sequence[str]) -> bool:
        freed = sum(space.held.get(name, 0) for name in gone)
        after = sum(space.held.values()) - freed + needed
        return needed <= space.free + freed and (space.cap is None or after <= space.cap)

    for count in range(max(len(removable) - leave, 0), len(removable) + 1):
        if all(fits(space, needed, removable[:count]) for space, needed in needs):
            return list(removable[:count])
    return None


def memory_limit() -> int:
    """The least of the machine's memory and the limits of this process's control groups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # "max" stands for no limit.
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Slurm and Kubernetes set the limit on a group above the process's own."""
    for line in _lines(_OWN_CGROUPS):
        _, controllers, group = line.split(":", 2)
        for each in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            if not controllers:
                yield _CGROUP_ROOT / each / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUP_ROOT / "memory" / each / "memory.limit_in_bytes"


def _file_system_of(path: Path) -> str:
    kinds = {row[1].replace("\\040", " "): row[2] for row in map(str.split, _lines(_MOUNTS))}
    real = path.resolve()
    return next((kinds[str(each)] for each in (real, *real.parents) if str(each) in kinds), "")


def _lines(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="replace").splitlines()
    return []


def _bytes_in(folder: Path) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):
        return sum(each.stat().st_size for each in folder.iterdir())
    return 0
