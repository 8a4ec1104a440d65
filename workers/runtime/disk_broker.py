"""A Celery transport on a local directory: a folder a queue, a file a message.

Kombu's own `filesystem` transport lets a reader see a half-written message, which stops the worker.
"""

import os
import threading
import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import dumps, loads

_POLL_SECONDS = 0.1
# A worker publishes its next job itself, and should not sleep out the poll before it reads it.
_sent_by_this_process = threading.Event()


class Channel(virtual.Channel):
    def _put(self, queue: str, message: dict[str, Any], **kwargs: Any) -> None:
        folder = self._folder(queue)
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{time.time_ns()}-{uuid.uuid4().hex}.draft"
        try:
            draft.write_text(dumps(message))
            draft.rename(draft.with_suffix(".v1"))
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        _sent_by_this_process.set()

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for path in self._messages(queue):
            try:
                content = path.read_bytes()
                path.unlink()  # Of several readers, only one succeeds here.
                return loads(content)
            except (FileNotFoundError, ValueError):  # Taken by another, or cut by a power loss.
                continue
        raise Empty

    def _size(self, queue: str) -> int:
        return len(self._messages(queue))

    def _purge(self, queue: str) -> int:
        messages = self._messages(queue)
        for path in messages:
            path.unlink(missing_ok=True)
        return len(messages)

    def _folder(self, queue: str) -> Path:
        return Path(self.connection.client.transport_options["directory"], queue)

    def _messages(self, queue: str) -> list[Path]:
        folder = self._folder(queue)
        try:
            names = os.listdir(folder)  # noqa: PTH208 (polled all day, and much cheaper)
        except FileNotFoundError:
            return []
        return [folder / name for name in sorted(names) if name.endswith(".v1")]


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "disk"

    def drain_events(self, connection: Any, timeout: Any = None, **kwargs: Any) -> None:
        """Look once. A worker notices SIGTERM only between two calls, so each is kept short."""
        _sent_by_this_process.clear()
        try:
            super().drain_events(connection, timeout=0)
        except TimeoutError:
            _sent_by_this_process.wait(_POLL_SECONDS)
            raise
