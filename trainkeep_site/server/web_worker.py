"""gunicorn's threaded worker, made safe from clients that freeze or die in mid-request."""

import socket
import struct
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from django.conf import settings
from gunicorn import util
from gunicorn.workers.gthread import ThreadWorker

from trainkeep_site.core.config import config

_LINGER_SECONDS = 5
_CLOSERS = 16


class WebWorker(ThreadWorker):
    def run(self) -> None:
        # A node that loses power closes nothing, and would keep its thread for ever.
        patience = struct.pack("ll", config().web_silence_seconds, 0)
        for listener in self.sockets:  # Accepted sockets inherit these.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, patience)
        self._closers = ThreadPoolExecutor(_CLOSERS)
        try:
            super().run()
        finally:
            self._closers.shutdown(wait=False, cancel_futures=True)

    def finish_request(self, conn: Any, fs: Future[Any]) -> None:
        """Close the connection off the main loop.

        gunicorn would wait there for the client to close, blocking new connections.
        """
        if fs.cancelled() or fs.exception() or fs.result():
            super().finish_request(conn, fs)
            return
        self.nr_conns -= 1
        # Reading a refused body to its end lets the client read the refusal, and not a reset.
        most = 2 * settings.MAX_UPLOAD_SIZE
        self._closers.submit(util.close_graceful, conn.sock, _LINGER_SECONDS, most)
