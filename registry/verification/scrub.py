"""The rolling scrub: re-read the copy checked longest ago, within a daily budget of bytes."""

from datetime import timedelta

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from kb.models.run import Run
from registry.models.checkpoint import Status
from registry.models.verification import ScrubBudget
from registry.verification.queue import SCRUB_PRIORITY, queue_verification, readable_copies
from trainkeep_site.core import jobs
from trainkeep_site.core.config import config
from trainkeep_site.core.models.job import Job

_AT_ONCE = 100
# Putting the right files back is enough to make these sound again.
_MAY_BE_RESTORED = Q(
    status__in=(Status.CORRUPT, Status.MISSING), checkpoint__bad_contents=False
) & ~Q(checkpoint__contents="")


@transaction.atomic
def scrub(period: timedelta) -> int:
    """Queue what the budget allows for one period. Returns how many copies were queued.

    Each copy uses up budget time in proportion to its size, so one that is larger than a day's
    budget is still read.
    """
    bytes_per_day = config().scrub_bytes_per_day
    if bytes_per_day <= 0:
        return 0
    now = timezone.now()
    budget, _ = ScrubBudget.objects.select_for_update().get_or_create(
        id=1, defaults={"spent_until": now}
    )
    budget.spent_until = max(budget.spent_until, now - period)
    waiting = Job.objects.filter(kind="verify", state__in=jobs.UNFINISHED, priority=SCRUB_PRIORITY)
    waiting_keys = list(waiting.values_list("key", flat=True))
    rested = now - timedelta(hours=config().scrub_rest_hours)
    stalest = (
        readable_copies()
        .filter(Q(status=Status.VERIFIED) | _MAY_BE_RESTORED, checked_at__lte=rested)
        .exclude(id__in=waiting_keys)
        .exclude(checkpoint__run__in=Run.objects.filter(archived_at__isnull=False))
        .select_related("checkpoint")
        .order_by("checked_at")
    )
    queued = 0
    for copy in stalest[: max(_AT_ONCE - len(waiting_keys), 0)]:
        if budget.spent_until > now:
            break
        queue_verification(copy, priority=SCRUB_PRIORITY)
        size = 0 if copy.status == Status.MISSING else copy.checkpoint.size_bytes or 0
        budget.spent_until += timedelta(days=size / bytes_per_day)
        queued += 1
    budget.save()
    return queued
