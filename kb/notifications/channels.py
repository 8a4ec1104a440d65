"""Setting up where notifications go. Only admins may: a channel makes the server send requests."""

import uuid
from collections.abc import Mapping
from typing import TypedDict, Unpack

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction

from kb.models.notification import Channel, Delivery, Notification, Severity
from kb.notifications import EVENTS, queue_deliveries
from kb.notifications.transports import TRANSPORTS
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.text import check_text

MAX_PATTERNS = 100


class ChannelChanges(TypedDict, total=False):
    name: str
    target: str
    # Empty for every event.
    events: list[str]
    # Names or patterns. Empty for all.
    fleets: list[str]
    runs: list[str]
    # The least that it is sent. Blank for its kind's default.
    severity: str
    enabled: bool


def create_channel(
    *, kind: str, actor: str, id: uuid.UUID | None = None, **fields: Unpack[ChannelChanges]
) -> tuple[Channel, bool]:
    """Add a channel. A signed webhook gets a `secret`, for the caller to show once."""
    if kind not in TRANSPORTS:
        raise ValidationError({"kind": f"Must be one of: {', '.join(TRANSPORTS)}."})
    channel = Channel(
        id=id or uuid.uuid4(),
        request_digest=request_digest({**fields, "kind": kind}),
        kind=kind,
        secret=TRANSPORTS[kind].new_secret(),
        severity=TRANSPORTS[kind].default_severity,
        created_by=actor,
    )
    return create_once(Channel, id, channel.request_digest, lambda: _save(channel, fields))


def update_channel(channel: Channel, **changes: Unpack[ChannelChanges]) -> Channel:
    return _save(channel, changes)


def shown_target(channel: Channel) -> str:
    return TRANSPORTS[channel.kind].shown_target(channel.target)


def describe(channel: Channel) -> str:
    return f"{TRANSPORTS[channel.kind].label}: {shown_target(channel)}"


@transaction.atomic
def send_test(channel: Channel, *, actor: str) -> Delivery:
    """Queue a message to this channel alone. The delivery shows how it went."""
    notification = Notification.objects.create(
        event="test",
        key=str(uuid.uuid4()),
        title="A test from trainkeep",
        text=f"{actor} is checking the channel {channel.name}.",
        path="/",
    )
    return queue_deliveries(notification, [channel])[0]


def _save(channel: Channel, fields: Mapping[str, object]) -> Channel:
    for field, value in fields.items():
        setattr(channel, field, value)
    channel.name = check_text(" ".join(channel.name.split()), "name", 200, required=True)
    if unknown := set(channel.events) - EVENTS.keys():
        raise ValidationError({"events": f"No event is named {', '.join(sorted(unknown))}."})
    channel.severity = channel.severity or TRANSPORTS[channel.kind].default_severity
    if channel.severity not in Severity.values:
        raise ValidationError({"severity": f"Must be one of: {', '.join(Severity.values)}."})
    for field in ("fleets", "runs"):
        patterns = getattr(channel, field)
        if len(patterns) > MAX_PATTERNS:
            raise ValidationError({field: f"At most {MAX_PATTERNS}. A * stands for any text."})
        setattr(channel, field, [check_text(one, field, 200, required=True) for one in patterns])
    target = check_text(channel.target.strip(), "target", 4_000, required=True)
    channel.target = TRANSPORTS[channel.kind].clean_target(target)
    try:
        with transaction.atomic():
            channel.save()
    except IntegrityError:
        if Channel.objects.filter(name=channel.name).exclude(id=channel.id).exists():
            raise ValidationError({"name": "Another channel has this name."}) from None
        raise
    return channel
