"""Slack's incoming webhooks."""

import html
import json
from typing import TYPE_CHECKING

from kb.notifications.transports.base import HttpTransport

if TYPE_CHECKING:
    from kb.models.notification import Channel, Notification


class Slack(HttpTransport):
    label = "Slack"

    def send(self, notification: "Notification", channel: "Channel", link: str) -> None:
        # Escaping & < > is what keeps a title from mentioning a channel or hiding a link.
        title, text, url = (
            html.escape(part, quote=False)
            for part in (notification.title, notification.text[:3_000], link)
        )
        lines = "\n".join(filter(None, [title, text, f"<{url}>"]))
        message = {"text": lines, "mrkdwn": False, "unfurl_links": False}
        self.post(channel.target, json.dumps(message))
