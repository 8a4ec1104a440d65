"""Tells the server what happens in a run, without ever making the trainer wait for it."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from trainkeep.api.client import Client, route, timestamp
from trainkeep.api.clock_correction import ClockNote
from trainkeep.api.spool import Spool
from trainkeep.errors import TrainkeepError
from trainkeep.times import parse_duration

logger = logging.getLogger("trainkeep")

# While the server is unreachable, heartbeats are gathered into fewer, larger requests.
_BEAT_SECONDS_IN_AN_OUTAGE = 60.0


class Reporter:
    """A spool and the thread that empties it. Without a client it reports nothing."""

    def __init__(self, client: Client | None, spool: Spool, run: str) -> None:
        self.client = client
        self.spool = spool
        self.run = run
        self.attempt: str | None = None
        self.closing_wait = parse_duration(os.environ.get("TRAINKEEP_CLOSING_WAIT") or "10s")
        self._wake = threading.Event()
        self._round = threading.Condition()
        self._rounds_begun = self._rounds_ended = 0
        self._failing = False
        self._closed = False

    def start(self, period: float = 5.0, beat: Callable[[], None] = lambda: None) -> None:
        """Deliver in the background from now on, and call `beat` every `period` seconds."""
        if self.client:
            threading.Thread(
                target=self._deliver_forever,
                args=(self.client, period, beat),
                name="trainkeep-reporter",
                daemon=True,
            ).start()

    def clock_note(self) -> ClockNote | None:
        """Return the clock note to store with a request that another process may have to resend."""
        return self.spool.clock.note(self.client) if self.client else None

    def send(
        self,
        method: str,
        path: str,
        *,
        is_vital: bool = False,
        clock: ClockNote | None = None,
        **fields: Any,
    ) -> None:
        """Fields that are None are left out. Times are this process's, unless `clock` is given."""
        if self.client:
            body = {name: value for name, value in fields.items() if value is not None}
            clock = self.clock_note() if clock is None else clock
            self.spool.put(method, path, body, is_vital=is_vital, clock=clock)
            if not self._failing:
                self._wake.set()

    def open_attempt(self, **fields: Any) -> None:
        self.attempt = fields["id"]
        # Every later request names the attempt, and would be refused if this one had not arrived.
        self.send("POST", route("runs", self.run, "attempts"), is_vital=True, **fields)

    def update_attempt(self, **fields: Any) -> None:
        self.send("PATCH", route("runs", self.run, "attempts", self.attempt), **fields)

    def forget_parent(self) -> None:
        if self.client:  # `send` would leave the null out.
            path = route("runs", self.run, "attempts", self.attempt)
            self.spool.put("PATCH", path, {"resumed_from": None})

    def end_attempt(self, reason: str) -> None:
        self.update_attempt(ended_at=timestamp(), reason=reason)

    def rotated(self, uri: str) -> None:
        self.send("POST", route("runs", self.run, "rotated"), uri=uri, at=timestamp())

    def file_incident(self, title: str, **fields: Any) -> str:
        """Returns the incident's id."""
        incident, now = str(uuid.uuid4()), timestamp()
        fields = {"occurred_at": now, "detected_at": now, **fields}
        context: dict[str, Any] = {"id": incident, "run": self.run, "attempt": self.attempt}
        self.send("POST", "incidents/", title=title[:500], **context, **fields)
        return incident

    def comment(self, incident: str, text: str) -> None:
        self.send("POST", route("incidents", incident, "comments"), id=str(uuid.uuid4()), text=text)

    def flush(self, timeout: float) -> bool:
        """Wait for one more try at delivery, and say whether it emptied the spool."""
        if not self.client:
            return True
        with self._round:
            wanted = self._rounds_begun + 1
            self._wake.set()
            ended = self._round.wait_for(lambda: self._rounds_ended >= wanted, timeout)
        return ended and not self._failing

    def close(self, timeout: float | None = None) -> None:
        timeout = self.closing_wait if timeout is None else timeout
        if not self._closed and not self.flush(timeout):
            logger.warning(
                "%d events wait in %s. The next start, or `trainkeep resume --checkpoint-dir`, "
                "delivers them.",
                len(self.spool.waiting()),
                self.spool.directory,
            )
        self._closed = True
        self._wake.set()

    def _deliver_forever(self, client: Client, period: float, beat: Callable[[], None]) -> None:
        last_beat = float("-inf")
        while not self._closed:
            pause = max(period, _BEAT_SECONDS_IN_AN_OUTAGE) if self._failing else period
            if time.monotonic() - last_beat >= pause:
                last_beat = time.monotonic()
                beat()
            with self._round:
                self._wake.clear()
                self._rounds_begun += 1
            self._deliver(client)
            with self._round:
                self._rounds_ended += 1
                self._round.notify_all()
            self._wake.wait(period if self._failing else last_beat + period - time.monotonic())

    def _deliver(self, client: Client) -> None:
        try:
            self.spool.deliver(client)
        except (TrainkeepError, OSError) as error:
            if not self._failing:
                logger.warning("%s. Training goes on; events wait in the spool.", error)
            self._failing = True
        else:
            if self._failing:
                logger.warning(
                    "The server is reachable again, and all spooled events are delivered."
                )
            self._failing = False
