"""The ways to deliver a notification. To add one, write a `Transport` and list it here."""

from kb.notifications.transports.base import Transport
from kb.notifications.transports.chat import CHATS
from kb.notifications.transports.email import Email
from kb.notifications.transports.pagerduty import PagerDuty
from kb.notifications.transports.slack import Slack
from kb.notifications.transports.webhook import Webhook

# By a channel's `kind`, which has at most 10 characters.
TRANSPORTS: dict[str, Transport] = {
    "slack": Slack(),
    "webhook": Webhook(),
    "email": Email(),
    "pagerduty": PagerDuty(),
    **CHATS,
}
