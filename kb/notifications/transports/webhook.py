"""JSON to any URL, signed as the Standard Webhooks specification says."""

import base64
import json
import secrets
from typing import TYPE_CHECKING

import standardwebhooks
from django.utils import timezone

from kb.notifications.transports.base import HttpTransport

if TYPE_CHECKING:
    from kb.models.notification import Channel, Notification

PAYLOAD_VERSION = 1


class Webhook(HttpTransport):
    label = "Signed webhook"

    def new_secret(self) -> str:
        return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()

    def send(self, notification: "Notification", channel: "Channel", link: str) -> None:
        key, now = notification.sending_id, timezone.now()
        payload = {
            "version": PAYLOAD_VERSION,
            "id": str(notification.id),
            "event": notification.event,
            "severity": notification.severity,
            "at": notification.created_at.isoformat(),
            "title": notification.title,
            "text": notification.text,
            "url": link,
            "data": notification.data,
        }
        body = json.dumps(payload)
        headers = {
            "webhook-id": key,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standardwebhooks.Webhook(channel.secret).sign(key, now, body),
        }
        self.post(channel.target, body, headers)
