"""What a transport has to do, and what those that post to a URL share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from django.core.exceptions import ValidationError

from trainkeep.http import NoAnswer, exchange

if TYPE_CHECKING:
    from kb.models.notification import Channel, Notification

TIMEOUT_SECONDS = 10
_TRY_AGAIN = (408, 425, 429)


class NotSent(Exception):
    def __init__(self, reason: str, *, final: bool = False) -> None:
        super().__init__(reason)
        # The receiver refused it, so trying again cannot help.
        self.final = final


class Transport(ABC):
    # As the pages show it.
    label: str
    # Whether the receiver keeps an alert open until `update` resolves it.
    keeps_alerts = False
    default_severity = "info"

    @abstractmethod
    def send(self, notification: "Notification", channel: "Channel", link: str) -> None:
        """Try once. `link` is the page that the notification is about. Raises NotSent."""

    def update(self, action: str, notification: "Notification", channel: "Channel") -> None:
        """Acknowledge or resolve the alert that `send` made. Raises NotSent."""
        raise NotImplementedError

    @abstractmethod
    def clean_target(self, text: str) -> str:
        """What an admin typed, as it is stored. Raises ValidationError."""

    def shown_target(self, target: str) -> str:
        """Return the target for display, without any secret that would let a reader send to it."""
        return target

    def new_secret(self) -> str:
        """For a new channel, if its messages are signed."""
        return ""


class HttpTransport(Transport):
    """Posts JSON to the channel's URL."""

    def clean_target(self, text: str) -> str:
        try:
            url = urlsplit(text)
            sound = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
        except ValueError:
            sound = False
        if not (sound and text.isascii() and text.isprintable() and " " not in text):
            raise ValidationError({"target": "Expected an http:// or https:// address."})
        if url.username is not None:
            raise ValidationError(
                {"target": "Put a credential in the path or the query, not before @."}
            )
        return text

    def shown_target(self, target: str) -> str:
        url = urlsplit(target)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}/…"

    def post(self, url: str, body: str, headers: Mapping[str, str] | None = None) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "trainkeep", **(headers or {})}
        try:
            answer = exchange(
                "POST", url, body=body.encode(), headers=headers, timeout=TIMEOUT_SECONDS
            )
        except NoAnswer as error:
            raise NotSent(f"No answer: {error}") from error
        require_success(answer.status)


def require_success(status: int) -> None:
    if not 200 <= status < 300:
        final = status < 500 and status not in _TRY_AGAIN
        raise NotSent(f"The receiver answered {status}.", final=final)
