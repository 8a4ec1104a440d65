"""PagerDuty's Events API v2. Apprise can only trigger an alert, not acknowledge or resolve it."""

import hashlib
import json
import re
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

from django.core.exceptions import ValidationError

from kb.notifications.transports.base import HttpTransport

if TYPE_CHECKING:
    from kb.models.notification import Channel, Notification

EVENTS_API = "https://events.pagerduty.com/v2/enqueue"
_KEY = re.compile(r"[A-Za-z0-9]{32}")
_LONGEST_DEDUP_KEY = 255


class PagerDuty(HttpTransport):
    label = "PagerDuty"
    keeps_alerts = True
    default_severity = "critical"

    def clean_target(self, text: str) -> str:
        """An integration key or, for another region, the API's URL with `?routing_key=KEY`."""
        if "://" not in text:
            text = f"{EVENTS_API}?routing_key={text}"
        if not _KEY.fullmatch(_routing_key(super().clean_target(text))):
            raise ValidationError(
                {
                    "target": "Expected the 32-character integration key of an Events API v2 "
                    "integration, or the API's address followed by ?routing_key=KEY."
                }
            )
        return text

    def send(self, notification: "Notification", channel: "Channel", link: str) -> None:
        data = notification.data
        payload = {
            "summary": notification.title[:1024],
            "source": data.get("run") or data.get("fleet") or "trainkeep",
            "severity": notification.severity,
            "timestamp": notification.created_at.isoformat(),
            "class": data.get("cause") or notification.event,
            "custom_details": {"text": notification.text[:10_000], **_shortened(data)},
        }
        links = [{"href": link, "text": "Open in trainkeep"}]
        self._event("trigger", notification, channel, payload=payload, links=links)

    def update(self, action: str, notification: "Notification", channel: "Channel") -> None:
        self._event(action, notification, channel)

    def _event(
        self, action: str, notification: "Notification", channel: "Channel", **more: Any
    ) -> None:
        key = notification.subject or str(notification.id)
        if len(key.encode()) > _LONGEST_DEDUP_KEY:
            key = hashlib.sha256(key.encode()).hexdigest()
        event = {"routing_key": _routing_key(channel.target), "event_action": action}
        self.post(channel.target.partition("?")[0], json.dumps({**event, "dedup_key": key, **more}))


def _routing_key(target: str) -> str:
    return parse_qs(urlsplit(target).query).get("routing_key", [""])[0]


def _shortened(data: dict[str, Any]) -> dict[str, Any]:
    """An event may have 512 KB, which a list of nodes can pass."""
    return {name: one[:2_000] if isinstance(one, str) else one for name, one in data.items()}
