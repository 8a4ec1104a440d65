"""Routes that answer with a file."""

from typing import Any

from rest_framework.renderers import JSONRenderer


class Download:
    """Takes any Accept header. The file has its own type, and errors stay JSON."""

    def perform_content_negotiation(self, request: Any, force: bool = False) -> tuple[Any, str]:
        return JSONRenderer(), JSONRenderer.media_type
