"""Record when the server is able to receive heartbeats.

Hang detection counts a trainer's silence only during that time, so that an outage of the server
is not reported as a hang of every run.
"""

import logging
import os
import threading
from datetime import timedelta

from django.core.signals import request_started
from django.db import Error, connection
from django.utils import timezone

from registry.models.telemetry import Uptime

logger = logging.getLogger(__name__)

_TICK_SECONDS = 3
_OUTAGE = timedelta(seconds=12)


def keep_uptime() -> None:
    """Record uptime from a background thread, in whichever processes end up serving requests.

    Some WSGI servers load the application once and then fork. The thread moves to the children:
    a parent that only supervises cannot receive a heartbeat, and a database connection must not
    be open across a fork. Each request also starts the thread if its process has none, because
    servers written in C may fork without running Python's hooks.
    """
    _ticker.start()
    os.register_at_fork(before=_ticker.stop, after_in_child=_ticker.start)
    request_started.connect(_ticker.start)


def note_listening() -> None:
    now = timezone.now()
    if not Uptime.objects.filter(id=1, until__gte=now - _OUTAGE).update(until=now):
        Uptime.objects.update_or_create(id=1, defaults={"since": now, "until": now})


class _Ticker:
    def __init__(self) -> None:
        self._by_process: dict[int, tuple[threading.Thread, threading.Event]] = {}

    def start(self, **signal_arguments: object) -> None:
        if os.getpid() in self._by_process:
            return
        stopped = threading.Event()
        thread = threading.Thread(target=_tick_until, args=[stopped], name="uptime", daemon=True)
        # Of two requests that arrive together, only one starts its thread.
        if self._by_process.setdefault(os.getpid(), (thread, stopped))[0] is thread:
            thread.start()

    def stop(self) -> None:
        if running := self._by_process.pop(os.getpid(), None):
            thread, stopped = running
            stopped.set()
            thread.join()


def _tick_until(stopped: threading.Event) -> None:
    while not stopped.wait(_TICK_SECONDS):
        try:
            connection.close_if_unusable_or_obsolete()
            note_listening()
        except Error as error:
            logger.info("cannot record the server's uptime: %s", error)
    connection.close()


_ticker = _Ticker()
