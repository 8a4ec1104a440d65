"""A file sent as a form's upload, or as the whole body."""

from typing import IO, Any

from rest_framework.exceptions import ValidationError
from rest_framework.parsers import BaseParser
from rest_framework.request import Request

BINARY = {"type": "string", "format": "binary"}


class WholeBody(BaseParser):
    """Leaves the body unread, whatever its type: curl calls everything a form."""

    media_type = "*/*"

    def parse(self, stream: IO[Any], *_: Any, **__: Any) -> Any:
        return {"body": stream}


def uploads(request: Request, field: str) -> list[tuple[str | None, IO[bytes]]]:
    """The files of a request, each with its name if it has one."""
    data: Any = request.data
    found: list[tuple[str | None, IO[bytes]]]
    if request.content_type.startswith("multipart/"):
        if unknown := sorted(data.keys() - {field}):
            problem = f"The form takes only `{field}`. Options go in the query string."
            raise ValidationError({ascii(name)[1:-1][:80]: problem for name in unknown[:20]})
        found = [(file.name, file) for file in request.FILES.getlist(field)]
    else:
        found = [(None, data["body"])] if "body" in data else []
    if not found:
        raise ValidationError({field: "Upload a file, or send it as the body."})
    return found
