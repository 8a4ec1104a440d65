"""Setting up where notifications go. Only admins may: a channel makes the server send requests."""

import base64
import secrets
import uuid
from typing import Any
from urllib.parse import urlsplit

from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import IntegrityError, transaction

from kb.models.notification import Channel, Delivery, Notification
from kb.notifications import EVENTS, queue_deliveries
from kb.notifications.sending import SECRET_PREFIX
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.text import check_text


def create_channel(
    *, actor: str, id: uuid.UUID | None = None, **fields: Any
) -> tuple[Channel, bool]:
    """Add a channel, given `name`, `kind`, `target` and perhaps `events` and `enabled`.

    A webhook gets a `secret`, for the caller to show once.
    """
    channel = Channel(
        id=id or uuid.uuid4(), request_digest=request_digest(fields), created_by=actor
    )
    if fields.get("kind") == Channel.Kind.WEBHOOK:
        channel.secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
    return create_once(Channel, id, channel.request_digest, lambda: _save(channel, fields))


def update_channel(channel: Channel, **changes: Any) -> Channel:
    """Change `name`, `target`, `events` or `enabled`."""
    return _save(channel, changes)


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


def _save(channel: Channel, fields: dict[str, Any]) -> Channel:
    for field, value in fields.items():
        setattr(channel, field, value)
    channel.name = check_text(" ".join(channel.name.split()), "name", 200, required=True)
    if channel.kind not in Channel.Kind.values:
        raise ValidationError({"kind": f"Must be one of: {', '.join(Channel.Kind.values)}."})
    if unknown := set(channel.events) - EVENTS.keys():
        raise ValidationError({"events": f"No event is named {', '.join(sorted(unknown))}."})
    target = check_text(channel.target.strip(), "target", 4_000, required=True)
    channel.target = _addresses(target) if channel.kind == Channel.Kind.EMAIL else _url(target)
    try:
        with transaction.atomic():
            channel.save()
    except IntegrityError:
        if Channel.objects.filter(name=channel.name).exclude(id=channel.id).exists():
            raise ValidationError({"name": "Another channel has this name."}) from None
        raise
    return channel


def _addresses(text: str) -> str:
    addresses = text.replace(",", " ").replace(";", " ").split()
    for address in addresses or [text]:
        try:
            validate_email(address)
        except ValidationError:
            raise ValidationError({"target": f"{address!r} is not an e-mail address."}) from None
    return ", ".join(addresses)


def _url(text: str) -> str:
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
