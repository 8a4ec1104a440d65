"""Channels that do not take their messages. Nobody can be told of that through them."""

from typing import Any

from django.db.models import OuterRef, QuerySet, Subquery

from kb.models.notification import Channel, Delivery


def with_last_try() -> QuerySet[Channel, Any]:
    """The channels that are on, each with `error` (blank if its last try went well) and `at`."""
    tried = Delivery.objects.filter(channel=OuterRef("pk"), tried_at__isnull=False)
    last = tried.exclude(state=Delivery.State.SKIPPED).order_by("-tried_at")[:1]
    channels = Channel.objects.filter(enabled=True).order_by("name")
    return channels.annotate(
        error=Subquery(last.values("error")), at=Subquery(last.values("tried_at"))
    )
