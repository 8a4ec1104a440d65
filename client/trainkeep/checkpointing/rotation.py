"""Lets a framework rotate its checkpoints, except those that the registry says must stay."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from trainkeep.api.client import Client, route
from trainkeep.api.disk import UnreadableRecord, read_record, write_record
from trainkeep.api.run_context import RunContext
from trainkeep.storage import normalize_uri

logger = logging.getLogger("trainkeep")

# The maximum number of safe checkpoints kept from rotation, in addition to pinned ones.
LAST_SAFE = 3
# While the registry is unreachable, at most this many more are kept, so the disk cannot fill up.
_HELD_IN_AN_OUTAGE = 3


def spared_by_registry(client: Client, run: str, last_safe: int) -> list[dict[str, Any]]:
    """Return what the registry wants kept (pinned, last safe and so on), most important first."""
    return list(client.get(route("runs", run, "retention", "spare"), last_safe=last_safe)["spare"])


class GuardedRotation:
    """Defers the framework's deletion of each checkpoint until it is known not to be needed.

    The list is kept on disk, so that the next attempt removes what this one had to spare.
    """

    def __init__(
        self, context: RunContext, remove: Callable[[str], None], *, last_safe: int
    ) -> None:
        self._context, self._remove, self._last_safe = context, remove, last_safe
        self._path = context.home / "rotation.json"
        self._lock = threading.Lock()
        notes: dict[str, Any] = {}
        with suppress(UnreadableRecord):
            notes = read_record(self._path) or {}
        # Oldest first.
        self._unwanted: list[str] = notes.get("unwanted", [])
        self._spared: dict[str, str] = notes.get("spared", {})

    def discard(self, uris: Iterable[str], *, only_these: bool = False) -> None:
        with self._lock:
            self._unwanted = list(dict.fromkeys([*(() if only_these else self._unwanted), *uris]))

    def keep(self, uri: str) -> None:
        """Cancel the deferred deletion of a path that the framework is about to save to again."""
        with self._lock:
            if uri in self._unwanted:
                self._unwanted.remove(uri)
                self._store()

    def settle(self, client: Client) -> bool:
        """Delete what is no longer needed.

        Returns whether more may be deleted once a verification has ended.
        """
        asked_about = list(self._unwanted)
        if not asked_about:
            return False
        spared = spared_by_registry(client, self._context.run, self._last_safe)
        reasons = {normalize_uri(each["uri"]): each["reason"] for each in spared}
        for uri in reasons.keys() & set(asked_about) - self._spared.keys():
            logger.info("Rotation keeps %s for now: %s.", uri, reasons[uri])
        self._spared = reasons
        self._remove_all([uri for uri in asked_about if uri not in reasons])
        return bool(self._unwanted) and any(each["status"] == "pending" for each in spared)

    def settle_offline(self) -> None:
        """Rotate by the registry's last answer.

        Of the other checkpoints the oldest are kept, since they may predate a fault.
        """
        unknown = [uri for uri in self._unwanted if uri not in self._spared]
        self._remove_all(unknown[_HELD_IN_AN_OUTAGE:])

    def _remove_all(self, uris: list[str]) -> None:
        with self._lock:
            for uri in [each for each in uris if each in self._unwanted]:
                self._context.reporter.rotated(uri)
                with suppress(FileNotFoundError):
                    self._remove(uri)
                self._unwanted.remove(uri)
            self._store()

    def _store(self) -> None:
        with suppress(OSError):
            write_record(self._path, {"unwanted": self._unwanted, "spared": self._spared})
