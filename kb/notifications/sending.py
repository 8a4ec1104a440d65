"""One try at sending one notification to one channel."""

from django.conf import settings

from kb.models.notification import Channel, Notification
from kb.notifications.transports import TRANSPORTS
from kb.notifications.transports.base import NotSent
from trainkeep_site.core import installation


def send(notification: Notification, channel: Channel) -> None:
    if not installation.is_active():
        raise NotSent(installation.INACTIVE, final=True)
    link = settings.PUBLIC_URL.rstrip("/") + notification.path
    TRANSPORTS[channel.kind].send(notification, channel, link)
