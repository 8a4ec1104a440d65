"""Log lines as JSON, one object a line."""

import logging
from collections.abc import Mapping
from typing import Any

from pythonjsonlogger import json


class JsonFormatter(json.JsonFormatter):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(
            "%(levelname)s %(name)s %(process)s %(message)s",
            rename_fields={"name": "logger", "process": "pid", "exc_info": "exception"},
            timestamp="time",
        )

    def add_fields(
        self, line: dict[str, Any], record: logging.LogRecord, message: dict[str, Any]
    ) -> None:
        super().add_fields(line, record, message)
        line["level"] = line.pop("levelname").lower()
        # Django's request object prints its query string, which may hold a secret.
        line.pop("request", None)
        if record.name == "gunicorn.access" and isinstance(record.args, Mapping):
            line.update(_request(record.args))


def _request(atoms: Mapping[str, Any]) -> dict[str, object]:
    """The letters are those of gunicorn's access log format."""
    return {
        "message": f"{atoms['m']} {atoms['U']} {atoms['s']}",
        "method": atoms["m"],
        "path": atoms["U"],
        "status_code": int(atoms["s"]),
        "seconds": float(atoms["L"]),
    }
