"""Where a request came from, and where a link leads."""

from django.conf import settings
from django.http import HttpRequest


def client_address(request: HttpRequest) -> str:
    """The peer's address or, behind a proxy, the last one that the proxy itself appended."""
    forwarded = request.META.get("HTTP_X_FORWARDED_FOR", "") if settings.BEHIND_PROXY else ""
    return (forwarded.rpartition(",")[2].strip() or request.META.get("REMOTE_ADDR", ""))[:64]


def public_link(path: str) -> str:
    """The address of one of our paths. Never built from `Host`, which the caller chooses."""
    return f"{settings.PUBLIC_URL}{path}"
