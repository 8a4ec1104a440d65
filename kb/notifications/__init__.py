"""Telling people, once, by Slack, signed webhook and e-mail."""

import uuid
from typing import Any

from django.db import transaction

from kb.models.notification import Channel, Delivery, Notification
from trainkeep_site.core import jobs

__all__ = ["EVENTS", "hand_over", "notify", "queue_deliveries", "rearm"]

EVENTS = {
    "incident": "A new incident",
    "budget_overrun": "A phase of an incident is over its budget",
    "checkpoint_corrupt": "A corrupt checkpoint",
    "drill_failed": "A failed drill",
    "no_safe_checkpoint": "A run has no safe checkpoint",
    "start_refused": "A job was refused its start",
    "save_refused": "A run's checkpoints cannot be registered",
    "two_jobs": "Two jobs write to one run",
    "taint_waiting": "Taint waits for a person to confirm it",
    "spares_short": "The pool of spares is short",
    "game_day_due": "A game day is due",
    "node_command_failed": "A node command failed",
}


@transaction.atomic
def notify(
    event: str,
    key: str,
    *,
    title: str,
    text: str = "",
    path: str = "",
    data: dict[str, Any] | None = None,
) -> bool:
    """Notify the channels that want this event, unless it was already sent under this key.

    Nothing is sent before the caller's transaction commits. `path` is the page to link to.
    Returns whether the notification is new.
    """
    if event not in EVENTS:
        raise ValueError(f"There is no event {event!r}.")
    notification, new = Notification.objects.get_or_create(
        event=event,
        key=key,
        defaults={"title": title[:600], "text": text, "path": path, "data": data or {}},
    )
    if new:
        enabled = Channel.objects.filter(enabled=True)
        queue_deliveries(
            notification, [one for one in enabled if not one.events or event in one.events]
        )
    return new


def hand_over(event: str, key: str, heir: str) -> None:
    """Treat what was sent under one key as also sent under another."""
    told = Notification.objects.filter(event=event)
    if not told.filter(key=heir).exists():
        told.filter(key=key).update(key=heir)


def rearm(event: str, key: str) -> None:
    """Allow a new notification if a condition that has cleared comes back."""
    Notification.objects.filter(event=event, key=key).update(key=f"{key}:{uuid.uuid4()}")


def queue_deliveries(notification: Notification, channels: list[Channel]) -> list[Delivery]:
    deliveries = [notification.deliveries.create(channel=channel) for channel in channels]
    for delivery in deliveries:
        jobs.enqueue("deliver", key=str(delivery.id), priority=10)
    return deliveries
