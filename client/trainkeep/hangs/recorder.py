"""Reduce a dump of torch's flight recorder to where its rank stands in each process group."""

from typing import Any

# The others may rightly be called with another shape on each rank.
_SAME_SHAPE_EVERYWHERE = ("all_reduce", "allreduce", "broadcast", "reduce_scatter")


def summarise(dumps: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Summarise the recorders of one rank; None if they have recorded nothing.

    `groups` has the last collective of each group and backend, and the oldest that is unfinished.
    `forgotten` is the highest count among the groups whose entries have left the recorder's ring.
    `recorded` rises with each operation, and `in_transfer` is an unfinished send or receive.
    """
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    recorded, forgotten, in_transfer = 0, 0, False
    for dump in dumps:
        entries = dump.get("entries") or []
        for entry in entries:
            _note(groups, entry)
            in_transfer = in_transfer or bool(entry.get("is_p2p") and is_unfinished(entry))
        if entries:
            recorded += int(entries[-1].get("record_id", len(entries))) + 1
        # These ids are the rank's own. Only a group's name is the same on every rank.
        present = {str(entry.get("pg_id")) for entry in entries}
        for group_id, status in (dump.get("pg_status") or {}).items():
            if group_id not in present:
                forgotten = max(forgotten, int(status["last_enqueued_collective"]))
    if not recorded:
        return None
    return {
        "groups": list(groups.values()),
        "recorded": recorded,
        "forgotten": forgotten,
        "in_transfer": in_transfer,
    }


def is_unfinished(entry: dict[str, Any]) -> bool:
    # On gloo the state stays "scheduled" for ever, and only `retired` tells.
    return not entry.get("retired") and entry.get("state") != "completed"


def _note(groups: dict[tuple[str, str], dict[str, Any]], entry: dict[str, Any]) -> None:
    name = _text(entry["process_group"][0])
    # One group may have two backends, and each counts for itself.
    backend, _, operation = _text(entry["profiling_name"]).rpartition(":")
    group = groups.setdefault((name, backend), {"name": name, "backend": backend, "waiting": None})
    group["last"] = {
        "number": int(entry.get("collective_seq_id", entry.get("seq_id", 0))),
        "operation": operation,
        "input": _input(entry) if any(map(operation.__contains__, _SAME_SHAPE_EVERYWHERE)) else "",
    }
    # A send or a receive carries the number of the last collective before it.
    if is_unfinished(entry) and not entry.get("is_p2p") and group["waiting"] is None:
        group["waiting"] = group["last"]


def _input(entry: dict[str, Any]) -> str:
    shapes = zip(entry.get("input_dtypes") or [], entry.get("input_sizes") or [], strict=False)
    return ", ".join(f"{_text(dtype)}{list(map(int, size))}" for dtype, size in shapes)[:100]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name in the dump is not text")
    return value[:100]
