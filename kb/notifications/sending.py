"""One try at sending one notification to one channel."""

from kb.models.notification import Delivery
from kb.notifications.transports import TRANSPORTS
from kb.notifications.transports.base import NotSent
from trainkeep_site.core import installation
from trainkeep_site.core.address import public_link


def send(delivery: Delivery) -> None:
    if not installation.is_active():
        raise NotSent(installation.INACTIVE, final=True)
    notification, channel = delivery.notification, delivery.channel
    transport = TRANSPORTS[channel.kind]
    if delivery.action == Delivery.Action.TRIGGER:
        transport.send(notification, channel, public_link(notification.path))
    else:
        transport.update(delivery.action, notification, channel)
