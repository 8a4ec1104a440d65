"""Converts the times in a spooled request to the server's clock, whenever and wherever it is sent.

A request is spooled with its times as the node read them, and with a note that describes the node's
clock. The body that is sent depends only on those two, so a request that is sent twice has the same
body both times.
"""

import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeep.api.client import Client, parse_timestamp, timestamp
from trainkeep.api.clock import RESOLUTION_SECONDS, storage_offset
from trainkeep.api.disk import UnreadableRecord, read_record, write_record
from trainkeep.distributed.launch import node_name

# `{offset}` once the server has answered. Until then `{id, node, to_storage}`.
ClockNote = dict[str, Any]

_TIME_FIELDS = ("at", "suspect_since", "suspect_until")


class ClockCorrection:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._own: ClockNote | None = None
        self._settled: dict[str, float | None] = {}

    def note(self, client: Client) -> ClockNote:
        """What is known of this process's clock, to be kept with a request that it makes now."""
        if client.offset.seconds is not None:
            return {"offset": client.offset.seconds}
        return self._unmeasured()

    def corrected_body(self, request: dict[str, Any], client: Client) -> dict[str, Any]:
        """Return the body with its times converted to the server's clock.

        This may ask the server for the time. A request without a clock note is sent unchanged.
        """
        body, note = request["body"], request.get("clock")
        if not note:
            return body
        offset = note["offset"] if "offset" in note else self._settled_offset(note, client)
        if offset is None:
            return body
        times = {
            name: timestamp(parse_timestamp(value) + offset)
            for name, value in body.items()
            if offset and isinstance(value, str) and (name.endswith("_at") or name in _TIME_FIELDS)
        }
        return {**body, **times}

    def _unmeasured(self) -> ClockNote:
        if self._own is None:
            with suppress(OSError):
                self._directory.mkdir(parents=True, exist_ok=True)
            to_storage = storage_offset(self._directory)
            self._own = {"id": uuid.uuid4().hex, "node": node_name(), "to_storage": to_storage}
        return self._own

    def _settled_offset(self, note: ClockNote, client: Client) -> float | None:
        """Return the offset to use for a clock's spooled requests.

        The first process to send one of them fixes the offset for all of them.
        """
        if note["id"] not in self._settled:
            folder = self._directory / "clocks" / note["id"]
            decision = _read_decision(folder)
            if decision is None:
                decision = _decide(folder, {"offset": self._estimate(note, client)})
            self._settled[note["id"]] = decision["offset"]
        return self._settled[note["id"]]

    def _estimate(self, note: ClockNote, client: Client) -> float | None:
        """Estimate another process's offset from the storage's clock, which both have read."""
        ours, own = client.measured_offset(), self._unmeasured()
        if ours is None:
            return None
        if None not in (note["to_storage"], own["to_storage"]):
            gap = note["to_storage"] - own["to_storage"]
            if abs(gap) > RESOLUTION_SECONDS:
                return float(round(ours + gap, 3))
        # On another node a gap of zero proves little: Lustre and GPFS timestamp a file by its
        # writer's clock.
        return ours if note["node"] == own["node"] or own["to_storage"] else None


def _read_decision(folder: Path) -> dict[str, Any] | None:
    try:
        return read_record(folder / "offset.json")
    except UnreadableRecord:
        return {"offset": None}


def _decide(folder: Path, decision: dict[str, Any]) -> dict[str, Any]:
    """Store the offset, unless another process stored one first.

    A rename cannot replace a non-empty directory, so only the first writer succeeds.
    """
    draft = folder.with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        write_record(draft / "offset.json", decision)
        draft.rename(folder)
    shutil.rmtree(draft, ignore_errors=True)
    return _read_decision(folder) or decision
