"""Compare two samples of a job, to tell whether anything moved between them."""

from dataclasses import dataclass
from typing import Any

# For each rank. Logs, heartbeats and monitors stay below these; a save or a load does not.
_CHATTER_BYTES = 128 * 1024
_CHATTER_BYTES_A_SECOND = 32 * 1024
_IDLE_CPU_SHARE = 0.05
_IDLE_CPU_SECONDS = 0.05


@dataclass(frozen=True)
class Movement:
    # None if no rank has a flight recorder to tell.
    collectives: bool | None
    io: bool
    # A rank that waits in NCCL spins, so this alone does not show progress.
    cpu: bool


def movement(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> Movement:
    """Each list has the nodes' samples. A node that is in only one of them shows nothing."""
    earlier = {sample["node"]: sample for sample in first}
    pairs = [(earlier[sample["node"]], sample) for sample in second if sample["node"] in earlier]
    changes = [change for pair in pairs for change in _recorder_changes(*pair)]
    return Movement(
        collectives=any(changes) if changes else None,
        io=any(_did_io(*pair) for pair in pairs),
        cpu=any(_used_cpu(*pair) for pair in pairs),
    )


def _recorder_changes(before: dict[str, Any], after: dict[str, Any]) -> list[bool]:
    earlier = {rank["pid"]: rank for rank in before["ranks"]}
    changes = []
    for rank in after["ranks"]:
        was = earlier.get(rank["pid"], {"answered": True, "recorder": None})
        if rank["recorder"] and was["answered"]:
            changes.append(rank["recorder"] != was["recorder"])
    return changes


def _did_io(before: dict[str, Any], after: dict[str, Any]) -> bool:
    if any(before["files"].get(file, now) != now for file, now in after["files"].items()):
        return True
    chatter = max(_CHATTER_BYTES, _CHATTER_BYTES_A_SECOND * (after["clock"] - before["clock"]))
    if after["io_bytes"] - before["io_bytes"] > chatter * (len(after["ranks"]) + 1):
        return True
    earlier = {rank["pid"]: rank["io_bytes"] for rank in before["ranks"]}
    return any(
        rank["io_bytes"] - earlier[rank["pid"]] > chatter
        for rank in after["ranks"]
        if rank["pid"] in earlier
    )


def _used_cpu(before: dict[str, Any], after: dict[str, Any]) -> bool:
    idle = max(_IDLE_CPU_SECONDS, _IDLE_CPU_SHARE * (after["clock"] - before["clock"]))
    return after["cpu_seconds"] - before["cpu_seconds"] > idle
