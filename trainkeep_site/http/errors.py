"""The API's one error shape: {"error": {"code", "message", "fields": {name: [message]}}}."""

import itertools
import logging
import sys
from collections.abc import Iterator
from typing import Any

from django.core import exceptions as django_errors
from django.db import DataError, InterfaceError, OperationalError
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse, UnreadablePostError
from django.template.loader import render_to_string
from django.views import defaults
from rest_framework import exceptions
from rest_framework.response import Response

from trainkeep_site.core.commits import may_have_stored
from trainkeep_site.core.errors import Conflict

logger = logging.getLogger(__name__)

CODES = {
    400: "invalid",
    401: "not_authenticated",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    406: "not_acceptable",
    409: "conflict",
    413: "too_large",
    415: "unsupported_media_type",
    429: "throttled",
    500: "server_error",
    503: "unavailable",
}
_STORED_UNANSWERED = (
    "The database went away, and some or all of this request may be stored. "
    "Sending it again with the same id stores nothing twice."
)
# PostgreSQL's class of error codes.
_PROGRAM_LIMIT_EXCEEDED = "54"
_MOST_MESSAGES = 50
_LONGEST_MESSAGE = 500
_WHOLE_BODY = ("non_field_errors", django_errors.NON_FIELD_ERRORS)


def error_body(
    status: int, message: str, fields: dict[str, list[str]] | None = None
) -> dict[str, Any]:
    return {
        "error": {"code": CODES.get(status, "error"), "message": message, "fields": fields or {}}
    }


def handle(error: Exception, context: dict[str, Any]) -> Response | None:
    """DRF's exception handler. None lets the error become a logged 500."""
    match error:
        case Conflict():
            return _answer(409, str(error))
        case django_errors.ValidationError():
            return _invalid(error.message_dict if hasattr(error, "error_dict") else error.messages)
        case exceptions.ValidationError():
            return _invalid(error.detail)
        case Http404():
            return _answer(404, str(error) or "Not found.")
        case django_errors.PermissionDenied():
            return _answer(403, str(error) or "You may not do this.")
        case django_errors.RequestDataTooBig():
            return _answer(413, "The body is larger than this server accepts.")
        case UnreadablePostError():
            return _answer(400, "The body stopped before its end.")
        case exceptions.APIException():
            return _from_api_exception(error)
        case DataError() | UnicodeEncodeError():
            return _answer(400, "The request holds a value that cannot be stored, such as a NUL.")
        case _ if _is_outage(error):
            logger.error("the database is unavailable: %s", error)
            if may_have_stored(context["request"]):
                return _answer(500, _STORED_UNANSWERED)
            return _answer(503, "The database is unavailable. Try again.", {"Retry-After": "2"})
    return None


def _is_outage(error: BaseException | None) -> bool:
    """A statement that the database refuses as too large will fail again, so it is no outage."""
    if not isinstance(error, OperationalError | InterfaceError):
        return False
    cause = error.__cause__
    if getattr(cause, "sqlite_errorname", "") in ("SQLITE_ERROR", "SQLITE_TOOBIG"):
        return False
    return not (getattr(cause, "sqlstate", None) or "").startswith(_PROGRAM_LIMIT_EXCEEDED)


def _from_api_exception(error: exceptions.APIException) -> Response:
    headers = {}
    if challenge := getattr(error, "auth_header", None):
        headers["WWW-Authenticate"] = challenge
    if wait := getattr(error, "wait", None):
        headers["Retry-After"] = str(int(wait))
    if type(error) is exceptions.NotAuthenticated:
        return _answer(401, "Send a token as `Authorization: Bearer TOKEN`, or sign in.", headers)
    return _answer(error.status_code, str(error.detail), headers)


def _answer(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return Response(error_body(status, _printable(message)), status=status, headers=headers)


def _invalid(detail: Any) -> Response:
    fields: dict[str, list[str]] = {}
    sentences = []
    for name, message in itertools.islice(_flatten(detail, ()), _MOST_MESSAGES):
        sentences.append(f"{name}: {message}" if name else message)
        if name:
            fields.setdefault(name, []).append(message)
    return Response(error_body(400, " ".join(sentences[:3]), fields), status=400)


def _flatten(detail: Any, path: tuple[object, ...]) -> Iterator[tuple[str, str]]:
    """Pairs of a dotted name, such as `files.3.digest`, and a message."""
    if isinstance(detail, dict):
        for key, inner in detail.items():
            yield from _flatten(inner, path if key in _WHOLE_BODY else (*path, key))
    elif isinstance(detail, list):
        for index, inner in enumerate(detail):
            yield from _flatten(inner, (*path, index) if isinstance(inner, dict | list) else path)
    else:
        yield _printable(".".join(map(str, path))), _printable(str(detail))


def _printable(text: str) -> str:
    """Messages quote the request, which may be huge or hold half a surrogate pair."""
    return text[:_LONGEST_MESSAGE].encode(errors="replace").decode()


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if isinstance(exception, django_errors.DisallowedHost):
        message = "This host name is not served here: see TRAINKEEP_ALLOWED_HOSTS."
        return JsonResponse(error_body(400, message), status=400)
    if _is_api(request):
        return JsonResponse(error_body(400, "The request is malformed."), status=400)
    return defaults.bad_request(request, exception)


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    if _is_api(request):
        hint = "" if request.path.endswith("/") else " Routes end with a slash."
        return JsonResponse(error_body(404, f"There is no such route.{hint}"), status=404)
    return defaults.page_not_found(request, exception)


def server_error(request: HttpRequest) -> HttpResponse:
    if _is_api(request):
        return JsonResponse(error_body(500, "The server failed; its log says why."), status=500)
    if _is_outage(sys.exception()) and not may_have_stored(request):
        return HttpResponse(render_to_string("503.html"), status=503)
    return defaults.server_error(request)


def _is_api(request: HttpRequest) -> bool:
    return request.path.startswith("/api/")
