"""Sends one notification to one channel, trying again for some hours if it must."""

from datetime import timedelta

from django.utils import timezone

from kb.models.notification import Delivery
from kb.notifications import paging
from kb.notifications.sending import send
from kb.notifications.transports.base import NotSent
from trainkeep_site.core.jobs import Lease, Retry
from trainkeep_site.core.models.job import Job

MAX_TRIES = 15
_LONGEST_WAIT_SECONDS = 3_600


def run(lease: Lease) -> None:
    pending = Delivery.objects.filter(id=int(lease.job.key), state=Delivery.State.PENDING)
    delivery = pending.select_related("notification", "channel").first()
    if delivery is None:
        return
    if paging.is_overtaken(delivery):
        pending.update(state=Delivery.State.SKIPPED, error="It was over before it could be sent.")
        return
    if paging.must_wait(delivery):
        raise Retry("An earlier message about this alert is on its way.", timedelta(seconds=5))
    tries, state, error = delivery.tries + 1, Delivery.State.SENT, ""
    try:
        if not delivery.channel.enabled and delivery.notification.event != "test":
            raise NotSent("The channel was switched off.", final=True)
        send(delivery)
    except NotSent as failure:
        # A test is watched by someone who wants its answer now.
        over = failure.final or tries >= MAX_TRIES or delivery.notification.event == "test"
        state, error = Delivery.State.FAILED if over else Delivery.State.PENDING, str(failure)
    # Written even if the lease is lost meanwhile: the message is out, and must not go out again.
    pending.update(state=state, tries=tries, error=error, tried_at=timezone.now())
    if state == Delivery.State.PENDING:
        raise Retry(error, timedelta(seconds=min(5 * 2 ** (tries - 1), _LONGEST_WAIT_SECONDS)))


def give_up(job: Job) -> None:
    Delivery.objects.filter(id=int(job.key), state=Delivery.State.PENDING).update(
        state=Delivery.State.FAILED, error=job.note
    )
