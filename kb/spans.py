"""The spans of time that each source covers. Time outside them is not time without faults."""

import uuid
from datetime import datetime

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone

from kb.models.fleet import Fleet
from kb.models.span import ObservedSpan
from kb.signals import history_changed
from trainkeep_site.core.idempotency import reused
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.text import clean_text


@transaction.atomic
def record_span(
    fleet: Fleet, source: str, since: datetime, until: datetime | None, *, label: str = ""
) -> ObservedSpan:
    """Say that a source holds all of the fleet's faults between two times, both included.

    It replaces the span that the source had for this fleet. With no `until` the source goes on.
    """
    if until and until < since:
        raise ValidationError({"until": "It must not be before the start."})
    if since > timezone.now():
        raise ValidationError({"since": "It must not be in the future."})
    values = {"since": since, "until": until, "label": label[:200]}
    span, _ = ObservedSpan.objects.update_or_create(fleet=fleet, source=source, defaults=values)
    history_changed.send(ObservedSpan, fleet=fleet)
    return span


@transaction.atomic
def state_span(
    fleet: Fleet,
    *,
    since: datetime,
    until: datetime | None = None,
    label: str = "",
    id: uuid.UUID | None = None,
) -> tuple[ObservedSpan, bool]:
    """Record a span on a person's word. Returns it, and whether it is new."""
    lock_history()
    source, label = str(id or uuid.uuid4()), clean_text(label, "label", 200)
    if known := ObservedSpan.objects.filter(source=source).first():
        if (known.fleet, known.since, known.until, known.label) != (fleet, since, until, label):
            raise reused(source)
        return known, False
    return record_span(fleet, source, since, until, label=label), True


@transaction.atomic
def withdraw_span(span: ObservedSpan) -> None:
    lock_history()
    span.delete()
    history_changed.send(ObservedSpan, fleet=span.fleet)


@transaction.atomic
def forget_spans(source: str) -> None:
    """Withdraw a source's spans, from every fleet."""
    fleets = list(Fleet.objects.filter(spans__source=source))
    ObservedSpan.objects.filter(source=source).delete()
    for fleet in fleets:
        history_changed.send(ObservedSpan, fleet=fleet)
