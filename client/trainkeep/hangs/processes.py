"""What /proc says about processes. Where there is no /proc, there are none."""

import contextlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

STOPPED_STATES = ("T", "t")
_PROC = Path("/proc")
_IO_COUNTER = re.compile(r"^(?:rchar|wchar|read_bytes): (\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Process:
    pid: int
    state: str
    # The nearest comes first, and the root of the tree last.
    ancestors: tuple[int, ...]


def tree(root_pid: int) -> list[Process]:
    """The living processes from `root_pid` down, parents first, without the caller itself."""
    states, children = {}, defaultdict(list)
    for path in _PROC.glob("[0-9]*"):
        if fields := _stat(path.name):
            states[int(path.name)] = fields[0]
            children[int(fields[1])].append(int(path.name))
    found = [Process(root_pid, states[root_pid], ())] if root_pid in states else []
    for parent in found:
        line = (parent.pid, *parent.ancestors)
        found += [Process(pid, states[pid], line) for pid in children.pop(parent.pid, [])]
    return [one for one in found if one.state not in "ZX" and one.pid != os.getpid()]


def is_frozen(process: Process) -> bool:
    """Whether a signal, a debugger or its cgroup's freezer has stopped the process."""
    if process.state in STOPPED_STATES:
        return True
    return _read(f"{process.pid}/wchan") in ("__refrigerator", "do_freezer_trap")


def variables(pid: int) -> dict[str, str]:
    """The environment that the process started with."""
    pairs = (entry.partition("=") for entry in _read(f"{pid}/environ").split("\0"))
    return {name: value for name, _, value in pairs}


def arguments(pid: int) -> list[str]:
    return _read(f"{pid}/cmdline").split("\0")


def catches(pid: int, signal: int) -> bool:
    mask = re.search(r"^SigCgt:\s*(\w+)", _read(f"{pid}/status"), re.MULTILINE)
    return bool(mask and int(mask[1], 16) >> (signal - 1) & 1)


def io_bytes(pid: int, without_thread: int | None) -> int:
    """Bytes read and written by the process, and by the children that it has waited for."""

    def total(folder: str) -> int:
        return sum(map(int, _IO_COUNTER.findall(_read(f"{folder}/io"))))

    return total(str(pid)) - (total(f"{pid}/task/{without_thread}") if without_thread else 0)


def cpu_seconds(pid: int, without_thread: int | None) -> float:
    ticks = sum(map(int, _stat(str(pid))[11:15]))
    if without_thread:
        ticks -= sum(map(int, _stat(f"{pid}/task/{without_thread}")[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def open_files(pid: int) -> dict[int, str]:
    """The path behind each descriptor. The files are not touched: their storage may hang."""
    found = {}
    with contextlib.suppress(OSError):
        for link in (_PROC / f"{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found[int(link.name)] = str(link.readlink())
    return found


def file_position(pid: int, descriptor: int) -> int:
    position = re.match(r"pos:\s*(\d+)", _read(f"{pid}/fdinfo/{descriptor}"))
    return int(position[1]) if position else 0


def _stat(folder: str) -> list[str]:
    """The fields after the program's name, which may itself hold spaces and brackets."""
    return _read(f"{folder}/stat").rpartition(")")[2].split()


def _read(name: str) -> str:
    try:
        return (_PROC / name).read_bytes().decode(errors="replace")
    except OSError:
        return ""
