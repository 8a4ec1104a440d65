"""Take a sample of one node: where each of its ranks stands, and how much work it has done."""

import contextlib
import json
import re
import shutil
import subprocess
import time
import uuid
from pathlib import Path
from typing import Any

from trainkeep.hangs import processes
from trainkeep.hangs.finding_ranks import find_ranks, may_be_a_rank
from trainkeep.hangs.probe import Probe, remove_leftovers
from trainkeep.hangs.processes import Process
from trainkeep.hangs.recorder import summarise

_POLL_SECONDS = 0.005
_PY_SPY_SECONDS = 2.0
_MOST_FILES = 64
_NOT_DATA = re.compile(
    r"^(?!/)|^/(dev|proc|sys)/|[./_-](logs?|out|err|stdout|stderr)([./_-]\d+)*$"
    r"|\.(txt|jsonl|csv|wandb)$|tfevents|/logs?/"
)


def take_sample(directory: Path, root_pid: int, node: str, timeout: float = 1.0) -> dict[str, Any]:
    """Ask the ranks from `root_pid` down. `directory` is the one given to `probe.environment`.

    A stack is a list of [file, line, function], innermost first. `recorder` is what
    `recorder.summarise` returns. A rank's counters include those of its workers, and the node's
    include every process of the command.
    """
    tree = processes.tree(root_pid)
    request = uuid.uuid4().hex
    probes = {process.pid: Probe(directory, process.pid, request) for process in tree}
    probes = {pid: probe for pid, probe in probes.items() if probe.ask()}
    frozen = {process.pid for process in tree if processes.is_frozen(process)}
    _wait_for([probe for pid, probe in probes.items() if pid not in frozen], timeout)

    own_threads = {pid: probe.thread_id() for pid, probe in probes.items()}
    io = {one.pid: processes.io_bytes(one.pid, own_threads.get(one.pid)) for one in tree}
    cpu = {one.pid: processes.cpu_seconds(one.pid, own_threads.get(one.pid)) for one in tree}
    ranks = find_ranks(tree, {pid: probe.about() for pid, probe in probes.items()})
    py_spy_deadline = time.monotonic() + _PY_SPY_SECONDS
    described = []
    for process, identity in ranks.items():
        family = [one.pid for one in tree if process.pid in (one.pid, *one.ancestors)]
        rank = {
            **identity,
            **_describe(process, probes.get(process.pid), process.pid in frozen),
            "io_bytes": sum(io[pid] for pid in family),
            "cpu_seconds": sum(cpu[pid] for pid in family),
        }
        if not rank["stack"]:
            rank["stack"] = _py_spy_stack(process.pid, py_spy_deadline - time.monotonic())
        described.append(rank)
    remove_leftovers(directory, io)
    return {
        "node": node,
        "clock": time.monotonic(),
        "ranks": sorted(described, key=lambda rank: rank["rank"]),
        # Each may be a rank that was stuck before it was ever asked which it is.
        "unnumbered": [
            _describe(process, probe, process.pid in frozen)
            for process in tree
            if (probe := probes.get(process.pid))
            and not probe.has_answered()
            and may_be_a_rank(process, ranks)
        ],
        "io_bytes": sum(io.values()),
        "cpu_seconds": sum(cpu.values()),
        "files": _data_file_positions(tree, directory),
    }


def _wait_for(probes: list[Probe], timeout: float) -> None:
    started = time.monotonic()
    while probes := [probe for probe in probes if not probe.has_answered()]:
        waited = time.monotonic() - started
        if waited > timeout:
            return
        if waited > timeout * 0.7:
            for probe in probes:
                probe.signal_for_stack()
        time.sleep(_POLL_SECONDS)


def _describe(process: Process, probe: Probe | None, is_frozen: bool) -> dict[str, Any]:
    about, stack, recorder, answered = {}, [], None, False
    if probe and probe.has_answered():
        about, answered = probe.about(), True
        stack = about.get("stack", [])
        with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
            recorder = summarise([json.loads(dump) for dump in probe.recorder_dumps()])
    elif probe:
        stack = probe.signalled_stack()
    return {
        "pid": process.pid,
        "state": process.state,
        # A tracer such as strace stops a process for an instant, again and again.
        "frozen": is_frozen and not answered,
        "asked": probe is not None,
        "answered": answered,
        "stack": stack,
        "in_wait": about.get("in_wait", False),
        "recorder": recorder,
    }


def _py_spy_stack(pid: int, timeout: float) -> list[list[Any]]:
    program = shutil.which("py-spy")
    if not program or timeout <= 0:
        return []
    command = [program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=timeout).stdout)
        # Unless it may pause the process, py-spy may not know the threads' ids. The oldest is last.
        main = next((one for one in threads if one["os_thread_id"] == pid), threads[-1])
        return [[frame["filename"], frame["line"], frame["name"]] for frame in main["frames"]]
    except (OSError, subprocess.SubprocessError, ValueError, TypeError, LookupError):
        return []


def _data_file_positions(tree: list[Process], directory: Path) -> dict[str, int]:
    """How far each open file that is not a log has been read or written."""
    positions: dict[str, int] = {}
    own_files = f"{directory.resolve()}/"
    for process in tree:
        files = processes.open_files(process.pid)
        output = {files.get(1), files.get(2)}
        for descriptor, path in files.items():
            if path in output or path.startswith(own_files) or _NOT_DATA.search(path):
                continue
            position = processes.file_position(process.pid, descriptor)
            if position and len(positions) < _MOST_FILES:
                positions[f"{process.pid}:{descriptor}:{path[-80:]}"] = position
    return positions
