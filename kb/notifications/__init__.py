"""Telling people, once, by pager, chat, signed webhook and e-mail."""

import uuid
from datetime import timedelta
from typing import Any

from django.db import transaction

from kb.models.notification import Channel, Delivery, Notification
from kb.models.run import Run
from kb.notifications import paging, routing
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core import jobs

__all__ = [
    "EVENTS",
    "hand_over",
    "is_wanted",
    "notify",
    "queue_deliveries",
    "rearm",
    "send_to_more",
]

EVENTS = {
    "incident": "A new incident",
    "budget_overrun": "A phase of an incident is over its budget",
    "checkpoint_corrupt": "A corrupt checkpoint",
    "drill_failed": "A failed drill",
    "no_safe_checkpoint": "A run has no safe checkpoint",
    "start_refused": "A job was refused its start",
    "save_refused": "A run's checkpoints cannot be registered",
    "needs_a_person": "A supervisor cannot go on by itself",
    "two_jobs": "Two jobs write to one run",
    "taint_waiting": "Taint waits for a person to confirm it",
    "spares_short": "The pool of spares is short",
    "game_day_due": "A game day is due",
    "node_command_failed": "A node command failed",
    "alias_unsafe": "The checkpoint behind an alias has gone bad",
    "alias_moved": "An alias moved (sent only if chosen)",
    "checkpoint_verified": "A checkpoint is verified (sent only if chosen)",
    "monthly_report": "A fleet's monthly report (sent only if chosen)",
}
# Not alerts. They would bury those of a channel that takes all events.
_ONLY_IF_CHOSEN = ("alias_moved", "checkpoint_verified", "monthly_report")


@transaction.atomic
def notify(
    event: str,
    key: str,
    *,
    title: str,
    text: str = "",
    path: str = "",
    data: dict[str, Any] | None = None,
    delay: timedelta = timedelta(),
) -> bool:
    """Notify the channels that want this event, unless it was already sent under this key.

    Nothing is sent before the caller's transaction commits. `path` is the page to link to.
    Returns whether the notification is new.
    """
    if event not in EVENTS:
        raise ValueError(f"There is no event {event!r}.")
    if event in _ONLY_IF_CHOSEN and not is_wanted(event):
        return False
    if _is_about_archived_run(data or {}):
        return False
    notification, new = Notification.objects.get_or_create(
        event=event,
        key=key,
        defaults={"title": title[:600], "text": text, "path": path, "data": data or {}},
    )
    if new:
        queue_deliveries(notification, routing.route(notification, _channels_for), delay)
    return new


def send_to_more(notification: Notification) -> None:
    """Send it to the channels whose filters it has come to pass, and to no other again."""
    served = set(notification.deliveries.values_list("channel", flat=True))
    if not _is_about_archived_run(notification.data):
        chosen = routing.route(notification, _channels_for)
        queue_deliveries(notification, [one for one in chosen if one.id not in served])


def _is_about_archived_run(data: dict[str, Any]) -> bool:
    """A fault that taints is still told, since it reaches nodes and other runs."""
    if not data.get("run") or data.get("cause") in TAINTING_CAUSES:
        return False
    return Run.objects.filter(name=data["run"], archived_at__isnull=False).exists()


def is_wanted(event: str) -> bool:
    return bool(_channels_for(event))


def _channels_for(event: str) -> list[Channel]:
    by_default = event not in _ONLY_IF_CHOSEN
    enabled = Channel.objects.filter(enabled=True)
    return [one for one in enabled if (event in one.events if one.events else by_default)]


def hand_over(event: str, key: str, heir: str) -> None:
    """Treat what was sent under one key as also sent under another."""
    told = Notification.objects.filter(event=event)
    if not told.filter(key=heir).exists():
        told.filter(key=key).update(key=heir)


def rearm(event: str, key: str) -> None:
    """Allow a new notification if a condition that has cleared comes back."""
    if Notification.objects.filter(event=event, key=key).update(key=f"{key}:{uuid.uuid4()}"):
        paging.resolve(f"{event}:{key}")


def queue_deliveries(
    notification: Notification, channels: list[Channel], delay: timedelta = timedelta()
) -> list[Delivery]:
    deliveries = [notification.deliveries.create(channel=channel) for channel in channels]
    for delivery in deliveries:
        jobs.enqueue("deliver", key=str(delivery.id), priority=10, delay=delay)
    return deliveries
