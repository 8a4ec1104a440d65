"""A thin client for the REST API."""

import json
import os
import urllib.parse
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from typing import Any

from trainkeep._version import __version__
from trainkeep.api import clock
from trainkeep.errors import TrainkeepError
from trainkeep.http import NoAnswer, exchange

_API_PREFIX = "/api/v1"
_TRY_AGAIN_STATUSES = frozenset({408, 425, 429})


class NotConfigured(TrainkeepError):
    """The server's address or the token is absent or malformed."""


class ServerUnavailable(TrainkeepError):
    """No usable answer came. The request may or may not have taken effect."""


class RequestFailed(ServerUnavailable):
    """trainkeep itself answered 500: a server-side bug, which may recur on every retry."""


class RequestRefused(TrainkeepError):
    """The server answered with a 4xx status."""

    def __init__(self, request: str, status: int, error: Mapping[str, Any]) -> None:
        self.status = status
        self.code: str = error.get("code") or ""
        self.fields: dict[str, Any] = error.get("fields") or {}
        reasons = [error["message"]] if error.get("message") else []
        for name, problems in self.fields.items():
            text = " ".join(map(str, problems)) if isinstance(problems, list) else str(problems)
            if not reasons or text not in reasons[0]:
                reasons.append(f"{name}: {text}")
        if status == 401:
            reasons.append("Check TRAINKEEP_TOKEN.")
        super().__init__(f"{request} was refused ({status}): {' '.join(reasons)}")


def route(*parts: object) -> str:
    """Join names into a path, quoting each: `route("runs", name, "resume")`."""
    return "".join(f"{urllib.parse.quote(str(part), safe='')}/" for part in parts)


def timestamp(seconds: float | None = None) -> str:
    """A Unix time (by default, now) as the API spells times."""
    moment = clock.now() if seconds is None else seconds
    return datetime.fromtimestamp(moment, timezone.utc).isoformat()


def parse_timestamp(text: str) -> float:
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


class Client:
    """Requests to one server. Paths are relative to `/api/v1/`; answers are parsed JSON.

    `url` and `token` default to TRAINKEEP_URL and TRAINKEEP_TOKEN. Nothing is retried here.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: float = 30.0
    ) -> None:
        self.url = _server_url(url or os.environ.get("TRAINKEEP_URL", ""))
        self.timeout = timeout
        self.offset = clock.ServerOffset()
        self._token = (token or os.environ.get("TRAINKEEP_TOKEN", "")).strip()
        if not self._token:
            raise NotConfigured("No token: set TRAINKEEP_TOKEN (see `trainkeep token create`).")
        if not (self._token.isascii() and self._token.isprintable()):
            raise NotConfigured(
                "TRAINKEEP_TOKEN contains characters that are not valid in a token."
            )

    def with_timeout(self, seconds: float) -> "Client":
        other = Client(self.url, self._token, timeout=seconds)
        other.offset = self.offset
        return other

    def measured_offset(self) -> float | None:
        """Return the offset to the server's clock, making a request if it is not yet known.

        None if the server's responses carry no time.
        """
        if self.offset.seconds is None:
            self.get("runs/", limit=1)
        return self.offset.seconds

    def get(self, path: str, **query: object) -> Any:
        """Query parameters that are None are left out."""
        given = {name: value for name, value in query.items() if value is not None}
        if given:
            path += ("&" if "?" in path else "?") + urllib.parse.urlencode(given, doseq=True)
        return self.request("GET", path)

    def post(self, path: str, body: object = None) -> Any:
        return self.request("POST", path, {} if body is None else body)

    def put(self, path: str, body: object) -> Any:
        return self.request("PUT", path, body)

    def patch(self, path: str, body: object) -> Any:
        return self.request("PATCH", path, body)

    def delete(self, path: str) -> Any:
        return self.request("DELETE", path)

    def results(self, path: str, **query: object) -> Iterator[Any]:
        """Every item of a list, page after page."""
        page = self.get(path, **query)
        yield from page["results"]
        while page["next"]:
            # Only the query is taken: behind a proxy the link may name an inner host.
            page = self.get(f"{path.partition('?')[0]}?{urllib.parse.urlsplit(page['next']).query}")
            yield from page["results"]

    def request(self, method: str, path: str, body: object = None) -> Any:
        """Send one request. An empty answer gives None."""
        status, content = self._exchange(method, path, body)
        if 400 <= status < 500 and status not in _TRY_AGAIN_STATUSES:
            raise RequestRefused(f"{method} {path}", status, _error_in(content))
        if not 200 <= status < 300:
            problem = _error_in(content)
            detail = problem["message"]
            if 300 <= status < 400:
                detail = "It is a redirect: set TRAINKEEP_URL to the final address."
            kind = RequestFailed if status == 500 and problem.get("code") else ServerUnavailable
            raise kind(f"{self.url} answered {status} to {method} {path}. {detail}")
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise ServerUnavailable(
                f"{self.url} did not answer in JSON: is it a trainkeep server?"
            ) from None

    def _exchange(self, method: str, path: str, body: object) -> tuple[int, bytes]:
        data = None if body is None else json.dumps(body, allow_nan=False).encode()
        headers = {
            "Accept": "application/json",
            "Authorization": f"Bearer {self._token}",
            "Content-Type": "application/json",
            "User-Agent": f"trainkeep/{__version__}",
        }
        url, asked_at = f"{self.url}{_API_PREFIX}/{path.lstrip('/')}", clock.now()
        try:
            answer = exchange(method, url, body=data, headers=headers, timeout=self.timeout)
        except NoAnswer as error:
            raise ServerUnavailable(f"No answer from {self.url}: {error}") from error
        if answer.status < 300:
            self.offset.observe(answer.headers, asked_at, clock.now())
        return answer.status, answer.data


def _server_url(text: str) -> str:
    url = text.strip().rstrip("/").removesuffix(_API_PREFIX)
    if not url:
        raise NotConfigured("No server: set TRAINKEEP_URL, such as http://127.0.0.1:8000.")
    try:
        parts = urllib.parse.urlsplit(url)
        well_formed = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        well_formed = False
    if not well_formed:
        raise NotConfigured(f"TRAINKEEP_URL must look like http://host:port, not {text!r}.")
    return url


def _error_in(content: bytes) -> dict[str, Any]:
    """The API's error object; for a proxy's error page, one without a code."""
    try:
        return {"message": "", **json.loads(content)["error"]}
    except (ValueError, KeyError, TypeError):
        return {"message": "The response did not come from trainkeep: check TRAINKEEP_URL."}
