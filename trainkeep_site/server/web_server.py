"""The production app server."""

import contextlib
import gc
import logging
import resource
from typing import Any

from django.conf import settings
from django.db import connections
from django.urls import get_resolver
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger

from trainkeep_site.core.config import config
from trainkeep_site.server.listening import CONNECTIONS


class _Log(Logger):
    def access(self, *details: Any) -> None:
        """gunicorn builds each line before it asks whether the level shows it."""
        if self.access_log.isEnabledFor(logging.INFO):
            super().access(*details)


class WebServer(BaseApplication):
    def __init__(self, bind: str) -> None:
        self._bind = bind
        super().__init__()

    def load_config(self) -> None:
        options = {
            "bind": self._bind,
            "worker_class": "trainkeep_site.server.web_worker.WebWorker",
            "workers": config().web_workers,
            "threads": config().web_threads,
            "backlog": CONNECTIONS,
            "worker_connections": min(CONNECTIONS, _raise_open_file_limit() - 128),
            "keepalive": 75,  # Longer than proxies keep theirs, so that they close first.
            "timeout": 120,
            "graceful_timeout": 5,
            "limit_request_line": 8190,
            "preload_app": True,
            "loglevel": "warning",
            "logger_class": _Log,
            "logconfig_dict": self._logging(),
            "control_socket_disable": True,
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        from trainkeep_site.wsgi import application

        # Import every view before forking: the first request is quick, and memory is shared.
        get_resolver().url_patterns  # noqa: B018
        connections.close_all()
        # Objects loaded by now are never freed, and scanning them would occasionally stall a
        # request.
        gc.freeze()
        return application

    @staticmethod
    def _logging() -> dict[str, Any]:
        """Send gunicorn's lines through our handler; its access log shows at level `info`."""
        ours: dict[str, Any] = settings.LOGGING
        inherit = {"handlers": [], "level": ours["root"]["level"], "propagate": True}
        loggers = {"gunicorn.error": inherit, "gunicorn.access": inherit}
        return {**ours, "loggers": {**ours["loggers"], **loggers}}


def _raise_open_file_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * CONNECTIONS if hard == resource.RLIM_INFINITY else min(hard, 2 * CONNECTIONS)
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
