"""Requests that wait on disk until the server has taken them."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainkeep.api.client import Client, RequestFailed, RequestRefused, ServerUnavailable
from trainkeep.api.clock_correction import ClockCorrection, ClockNote
from trainkeep.api.disk import UnreadableRecord, read_record, write_record
from trainkeep.causes import TAINTING_CAUSES

logger = logging.getLogger("trainkeep")

# How long to retry a request that fails while others succeed. Shorter than a resume's wait.
_PATIENCE_SECONDS = 30.0
# A report that can wait is tried this often, and for this long, while those behind it go ahead.
_RETRY_SECONDS, _WAITING_SECONDS = 30.0, 24 * 3600.0
_ONLY_FOR_THE_RECORD = ("/telemetry/", "/decisions/", "/witness/")


class Spool:
    """One file for each request, named so that they sort in the order of writing.

    A file goes only once its request is answered, so a crash can repeat a request. Every request
    carries its own id or time, which makes the server take it once.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory / "spool"
        self.refused_directory = directory / "refused"
        self.clock = ClockCorrection(directory)
        self._unwritten: deque[dict[str, Any]] = deque()
        self._writing = threading.Lock()
        self._delivering = threading.Lock()
        self._token_has_written = False
        # The clock of the node that wrote the last request may be ahead of this one's.
        self._sequence = max((int(path.name[:20]) for path in self.waiting()), default=0)

    def put(
        self,
        method: str,
        path: str,
        body: dict[str, Any],
        *,
        is_vital: bool = False,
        clock: ClockNote | None = None,
    ) -> None:
        """Queue a request. Never raises: while the disk is full or unavailable, it waits in memory.

        No later request is sent before a vital one, however long the server keeps failing on it.
        `clock` describes the clock that the times in the body were read from.
        """
        with self._writing:
            self._unwritten.append(
                {"method": method, "path": path, "body": body, "is_vital": is_vital, "clock": clock}
            )
            try:
                while self._unwritten:
                    self._sequence = max(self._sequence + 1, time.time_ns())
                    write_record(self.directory / _name(self._sequence), self._unwritten[0])
                    self._unwritten.popleft()
            except OSError as error:
                if len(self._unwritten) == 1:
                    logger.warning("Cannot write to the spool; events wait in memory: %s", error)

    def waiting(self) -> list[Path]:
        return sorted(self.directory.glob("[0-9]" * 20 + "-*.json"))

    def refused(self) -> list[Path]:
        return sorted(self.refused_directory.glob("*.json"))

    def deliver(self, client: Client) -> None:
        """Send all that waits, in order. Raises at the first request that must be tried again.

        A report on which no resume point depends holds up nothing: it stays for a later call.
        """
        with self._delivering:
            passed_over: dict[Path, str] = {}
            while True:
                with self._writing:
                    files = [file for file in self.waiting() if file not in passed_over]
                    in_memory = None if files or not self._unwritten else self._unwritten[0]
                if not files and in_memory is None:
                    return
                for file in files:
                    self._deliver_file(client, file, passed_over)
                if in_memory is not None:
                    self._send(client, in_memory, _name(time.time_ns()))
                    with self._writing:
                        if self._unwritten and self._unwritten[0] is in_memory:
                            self._unwritten.popleft()

    def _deliver_file(self, client: Client, file: Path, passed_over: dict[Path, str]) -> None:
        """`passed_over` holds the reports that stay, each with the id or the path that it makes."""
        try:
            request = read_record(file)
        except UnreadableRecord as error:
            logger.error("%s It is set aside in %s.", error, self.refused_directory)
            self.refused_directory.mkdir(exist_ok=True)
            file.replace(self.refused_directory / file.name)
            return
        if request is None:  # Another process has just delivered it.
            return
        if not _can_wait(request):
            self._send(client, request, file.name)
        elif _refers_to(request, passed_over.values()) or not self._try(client, request, file):
            passed_over[file] = request["body"].get("id") or request["path"]
            return
        file.unlink(missing_ok=True)

    def _try(self, client: Client, request: dict[str, Any], file: Path) -> bool:
        """Send a report that can wait. Returns whether it is done with."""
        if abs(time.time() - request.get("tried_at", 0)) < _RETRY_SECONDS:
            return False
        try:
            self._send(client, request, file.name)
        except (ServerUnavailable, RequestRefused) as failure:
            # A refusal without a code is a proxy's, which may limit a body's size or its words.
            if isinstance(failure, RequestRefused) and failure.code:
                raise
            client.get("checkpoints/", limit=1)  # Raises if the server fails on everything.
            if "tried_at" not in request:
                logger.warning("%s This report waits, and later ones go ahead.", failure)
            request["tried_at"] = time.time()
            if time.time() - request.setdefault("waiting_since", time.time()) < _WAITING_SECONDS:
                write_record(file, request)
                return False
            self._set_aside(request, file.name, str(failure))
        return True

    def _send(self, client: Client, request: dict[str, Any], name: str) -> None:
        body = self.clock.corrected_body(request, client)
        try:
            client.request(request["method"], request["path"], body)
        except RequestRefused as refusal:
            # A bad token, or an answer from something else than trainkeep, can be put right.
            # Once the token has been seen to work, a 403 is about this request alone.
            forbidden = refusal.status == 403 and not self._token_has_written
            if refusal.status == 401 or forbidden or not refusal.code:
                raise
            self._set_aside(request, name, str(refusal))
        except RequestFailed as failure:
            if _is_vital(request):
                file = self.directory / name
                raise RequestFailed(
                    f"{failure} Later requests wait until this one is delivered: {file}"
                ) from failure
            if not self._is_hopeless(client, request, name):
                raise
            self._set_aside(request, name, str(failure))
        except (ValueError, TypeError) as error:
            self._set_aside(request, name, f"{request['path']} cannot be sent: {error}.")
        else:
            self._token_has_written = True

    def _is_hopeless(self, client: Client, request: dict[str, Any], name: str) -> bool:
        if "failing_since" not in request:
            request["failing_since"] = time.time()
            if (self.directory / name).exists():  # So that short-lived commands count on.
                write_record(self.directory / name, request)
            return False
        if time.time() - request["failing_since"] < _PATIENCE_SECONDS:
            return False
        client.get("checkpoints/", limit=1)  # Raises if the server fails on everything.
        return True

    def _set_aside(self, request: dict[str, Any], name: str, why: str) -> None:
        kept = self.refused_directory / name
        logger.error("%s The request is kept in %s.", why, kept)
        write_record(kept, {**request, "refusal": why})


def _is_vital(request: dict[str, Any]) -> bool:
    """Whether the server would offer a wrong resume point without it."""
    body = request["body"]
    only_reported = body.get("taints_nothing") or (body.get("details") or {}).get("armed") is False
    return bool(request.get("is_vital")) or (
        body.get("cause") in TAINTING_CAUSES and not only_reported
    )


def _can_wait(request: dict[str, Any]) -> bool:
    path = request["path"]
    is_report = path.startswith("incidents/") or path.endswith(_ONLY_FOR_THE_RECORD)
    return is_report and not _is_vital(request)


def _refers_to(request: dict[str, Any], earlier: Iterable[str]) -> bool:
    """Such as a comment, which needs its incident, or a witness that replaces a shorter one."""
    path = request["path"]
    return not {path, *path.split("/"), request["body"].get("incident")}.isdisjoint(earlier)


def _name(sequence: int) -> str:
    return f"{sequence:020d}-{os.urandom(4).hex()}.json"
