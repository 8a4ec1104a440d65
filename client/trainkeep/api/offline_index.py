"""What a job needs to choose its checkpoint when no server answers."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from trainkeep.api.disk import UnreadableRecord, read_record, write_record

logger = logging.getLogger("trainkeep")

_REMEMBERED_CHECKPOINTS = 20
_REMEMBERED_FIELDS = ("id", "step", "uri", "metadata", "files", "base")


class OfflineIndex:
    """The registry's last answer, the checkpoints saved since, and which of them are suspect."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "journal.json"
        self.is_read_only = False
        self._lock = threading.Lock()

    def read(self) -> dict[str, Any]:
        """Read the index.

        `lineage` is newest first; `heard_at` is None if no registry ever answered.
        """
        blank: dict[str, Any] = {"heard_at": None, "outcome": "empty", "lineage": []}
        return read_record(self.path) or blank

    def answered(self, outcome: str) -> None:
        self._change(lambda notes: notes.update(heard_at=time.time(), outcome=outcome))

    def told(self, origin: str, registered: Iterable[str]) -> None:
        """The user chose where to begin: a URI, or "" for step 0. The next save clears it.

        `registered` are the ids of the run's latest checkpoints at this moment.
        """
        told = {"origin": origin, "registered": sorted(registered)}
        self._change(lambda notes: notes.update(told=told))

    def resumed(self, checkpoint: dict[str, Any] | None) -> None:
        """Record a resume from this checkpoint.

        Newer checkpoints are now on an abandoned branch.
        """

        def cut(notes: dict[str, Any]) -> None:
            notes["tainted_since"] = None
            ids = [entry["id"] for entry in notes["lineage"]]
            if checkpoint is None:
                notes.update(lineage=[], outcome="empty")
            elif checkpoint["id"] in ids:
                notes["lineage"] = notes["lineage"][ids.index(checkpoint["id"]) :]
                notes["lineage"][0]["suspect"] = None
                for entry in notes["lineage"]:  # They precede this start, whatever a clock says.
                    entry["saved_at"] = 0.0
            else:
                chain = [checkpoint, *reversed(checkpoint["bases"])]
                notes["lineage"] = [_entry(each, saved_at=0.0) for each in chain]

        self._change(cut)

    def offered(self, checkpoint: dict[str, Any]) -> None:
        """Record the registry's choice.

        Newer saves stay listed, because a job may not have resumed from it.
        """
        if all(entry["id"] != checkpoint["id"] for entry in self.read()["lineage"]):
            self.resumed(checkpoint)

    def saved(self, checkpoint: dict[str, Any], saved_at: float) -> None:
        def add(notes: dict[str, Any]) -> None:
            for entry in notes["lineage"]:
                if entry["id"] == checkpoint["id"]:  # It has reached a durable tier since.
                    entry["uri"] = checkpoint["uri"]
            if all(entry["id"] != checkpoint["id"] for entry in notes["lineage"]):
                others = [each for each in notes["lineage"] if each["uri"] != checkpoint["uri"]]
                # By step, since a save that a kill left unreported may be noted after a later one.
                chain = sorted([_entry(checkpoint, saved_at), *others], key=lambda e: -e["step"])
                notes["lineage"] = _newest_and_their_bases(chain)
                notes["told"] = None
                # A guard can trip while the last save is still being hashed.
                _spread_taint(notes)

        self._change(add)

    def rotated(self, uri: str) -> None:
        """Forget a checkpoint that lay only there, so that it crowds out none that still exists."""

        def drop(notes: dict[str, Any]) -> None:
            notes["lineage"] = [entry for entry in notes["lineage"] if entry["uri"] != uri]

        self._change(drop)

    def taint_since(self, moment: float) -> None:
        """Mark as tainted what this attempt has saved since the given time, by its own clock."""

        def mark(notes: dict[str, Any]) -> None:
            notes["tainted_since"] = min(moment, notes.get("tainted_since") or moment)
            _spread_taint(notes)

        self._change(mark)

    def lift_since(self, moment: float) -> None:
        """Undo `taint_since`. Where a registry has a say, the marks already made stay."""

        def lift(notes: dict[str, Any]) -> None:
            notes["tainted_since"] = None
            for entry in notes["lineage"] if notes["heard_at"] is None else ():
                if entry["saved_at"] >= moment and entry["suspect"] == "tainted":
                    entry["suspect"] = None

        self._change(lift)

    def learn(self, checkpoints: Iterable[dict[str, Any]]) -> None:
        """Record which checkpoints the registry considers suspect.

        Only the registry's answer to a resume request clears such a mark.
        """
        doubts = {each["id"]: reason for each in checkpoints if (reason := doubt_about(each))}

        def mark(notes: dict[str, Any]) -> None:
            notes["heard_at"] = time.time()
            tainted = False
            for entry in reversed(notes["lineage"]):
                entry["suspect"] = doubts.get(entry["id"], entry["suspect"])
                tainted = tainted or doubts.get(entry["id"]) == "tainted"
                if tainted:  # Also what the registry has not heard of yet.
                    entry["suspect"] = "tainted"

        self._change(mark)

    def _change(self, change: Callable[[dict[str, Any]], None]) -> None:
        if self.is_read_only:
            return
        with self._lock:
            try:
                try:
                    notes = self.read()
                except UnreadableRecord as error:
                    logger.warning("%s Starting a new offline index.", error)
                    notes = {"heard_at": None, "outcome": "undecided", "lineage": []}
                change(notes)
                write_record(self.path, notes)
            except OSError as error:
                logger.warning("Cannot update %s: %s", self.path, error)


def doubt_about(checkpoint: dict[str, Any]) -> str | None:
    """Return why the registry's record forbids a resume. A pending verification does not count."""
    if checkpoint.get("tainted"):
        return "tainted"
    if checkpoint.get("drill") == "failed":
        return "drill_failed"
    status = checkpoint.get("status")
    return status if status in ("corrupt", "missing", "deleted") else None


def _newest_and_their_bases(lineage: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept, bases = [], set()
    for position, entry in enumerate(lineage):
        if position < _REMEMBERED_CHECKPOINTS or entry["id"] in bases:
            kept.append(entry)
            bases.add(entry["base"])
    return kept


def _spread_taint(notes: dict[str, Any]) -> None:
    for entry in notes["lineage"]:
        if notes.get("tainted_since") and entry["saved_at"] >= notes["tainted_since"]:
            entry["suspect"] = "tainted"


def _entry(checkpoint: dict[str, Any], saved_at: float) -> dict[str, Any]:
    fields = {name: checkpoint.get(name) for name in _REMEMBERED_FIELDS}
    if (checkpoint.get("metadata") or {}).get("fast_copy") and checkpoint.get("shared"):
        fields["uri"] = checkpoint["shared"][0]  # It will outlast the one in the fast tier.
    return {**fields, "saved_at": saved_at, "suspect": None}
