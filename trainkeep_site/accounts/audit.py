"""The audit log."""

import logging
from collections.abc import Callable

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponseBase

from trainkeep_site.accounts.models import AuditEntry, Role, Token
from trainkeep_site.core.address import client_address
from trainkeep_site.core.masking.values import masked

logger = logging.getLogger(__name__)

_READING = frozenset({"GET", "HEAD", "OPTIONS"})


def record(actor: str, action: str, target: str = "", **details: object) -> None:
    # By their values alone: `token` names a token's public prefix.
    details = {name: masked(value, name) for name, value in details.items()}
    AuditEntry.objects.create(
        actor=_storable(actor, 200), action=action, target=_storable(target, 500), details=details
    )


def _storable(text: str, length: int) -> str:
    return text.replace("\0", "\ufffd").encode(errors="replace").decode()[:length]


def middleware(
    get_response: Callable[[HttpRequest], HttpResponseBase],
) -> Callable[[HttpRequest], HttpResponseBase]:
    """Record every change and every refusal, so that no view can forget to."""

    def audit_request(request: HttpRequest) -> HttpResponseBase:
        response = get_response(request)
        refused = response.status_code == 403
        if (refused or _is_change(request, response)) and request.user.is_authenticated:
            caller: object = request.user
            try:
                record(
                    request.user.get_username(),
                    "request.refused" if refused else "request",
                    f"{request.method} {request.path}",
                    status=response.status_code,
                    address=client_address(request),
                    token=caller.prefix if isinstance(caller, Token) else None,
                )
            except DatabaseError:
                # The change is committed: failing now would make the caller repeat it.
                logger.exception("could not audit %s %s", request.method, request.path)
        return response

    return audit_request


def _is_change(request: HttpRequest, response: HttpResponseBase) -> bool:
    if request.method in _READING or response.status_code >= 400:
        return False
    view = getattr(request.resolver_match and request.resolver_match.func, "cls", None)
    if view is None:
        # A page redirects once it has saved, or reports on an upload. The rest are previews.
        return response.status_code in (302, 303) or request.content_type == "multipart/form-data"
    role = getattr(view, "write_role", None)
    # Reports from a trainer's token arrive many times a second and are stored anyway, so they are
    # not audited.
    reported = request.method in ("POST", "PUT") and "HTTP_AUTHORIZATION" in request.META
    return not (role == Role.VIEWER or (role == Role.TRAINER and reported))
