"""Taking in a batch of telemetry, and rolling up those that wait."""

import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone

from registry.attempts import starts
from registry.models.attempt import Attempt
from registry.models.telemetry import StepTimes, TelemetryBatch
from registry.telemetry import heartbeats, slowdown_incidents
from registry.telemetry.episodes import Episodes
from registry.telemetry.loss_curves import add_losses
from registry.telemetry.rounds import Rounds
from registry.telemetry.summary import Summary
from trainkeep.reliability.stragglers import SLOW_RATIO
from trainkeep_site.core import authority, jobs
from trainkeep_site.core.config import config
from trainkeep_site.core.idempotency import create_once, request_digest
from trainkeep_site.core.names import SYSTEM_ACTOR

KEEP = timedelta(days=1)
_WORKING_VERSION = 1
_BATCHES_AT_ONCE = 20


def receive_batch(
    attempt: Attempt,
    *,
    id: uuid.UUID | None = None,
    sent_at: datetime | None = None,
    phase: str = "training",
    step: int | None = None,
    ranks: list[dict[str, Any]] | None = None,
    losses: list[list[Any]] | None = None,
    interval_seconds: float | None = None,
) -> tuple[TelemetryBatch, bool]:
    """Count a heartbeat, and leave the step times to a worker. Returns whether it is new."""
    digest = request_digest({"of": [attempt.id, sent_at, phase, step, ranks, *(losses or ())]})
    timed = [rank for rank in ranks or [] if rank["steps"]]
    latest = [rank["steps"][-1] for rank in timed]
    longest = max((compute + wait for _, compute, wait in latest), default=interval_seconds)

    def create() -> TelemetryBatch:
        now = timezone.now()
        # A trainer whose clock runs ahead must not postpone its own hang deadline.
        sent = min(sent_at or now, now)
        heartbeats.hear(attempt, sent_at=sent, phase=phase, step=step, step_seconds=longest)
        starts.note_sign_of_life(attempt, sent, actor=SYSTEM_ACTOR)
        if authority.current().runs is not None and not attempt.limited_token:
            Attempt.objects.filter(id=attempt.id).update(limited_token=True)
        if losses:
            add_losses(attempt, losses)
        if timed:
            jobs.enqueue("roll_up_telemetry", key=str(attempt.id))
        return TelemetryBatch.objects.create(
            id=id or uuid.uuid4(),
            request_digest=digest,
            attempt=attempt,
            sent_at=sent,
            ranks=timed or None,
        )

    return create_once(TelemetryBatch, id, digest, create)


def roll_up(attempt: Attempt, writing: Callable[[], AbstractContextManager[None]]) -> None:
    """Fold an attempt's waiting batches into its step times, and file what they show.

    The arithmetic is done outside `writing`, which opens each transaction.
    """
    waiting = attempt.telemetry_batches.filter(ranks__isnull=False)
    times = StepTimes.objects.filter(attempt=attempt).first() or StepTimes(attempt=attempt)
    working = times.working or {}
    rounds = Rounds(**working.get("rounds", {}))
    episodes = Episodes(**working.get("episodes", {}))
    summary = Summary(times.series, **working.get("summary", {}))
    own_run = frozenset([attempt.run.name]) if attempt.limited_token else None
    sender = authority.Authority(runs=own_run, reports_new_fact=True)
    slow_ratio = config().slow_rank_ratio or SLOW_RATIO
    while batches := list(waiting.order_by("sent_at", "received_at")[:_BATCHES_AT_ONCE]):
        for batch in batches:
            for closed in rounds.add(batch.ranks, batch.sent_at.timestamp(), attempt.world_size):
                summary.add(closed)
                episodes.add(closed, rounds.recent, rounds.nodes, slow_ratio, rounds.sample)
        times.ranks = summary.slowest_ranks(rounds.recent, rounds.nodes) or times.ranks
        times.rank_count = (rounds.sample and attempt.world_size) or len(rounds.nodes)
        times.updated_at = timezone.now()
        with writing(), authority.acting_as(sender):
            slowdown_incidents.file_episodes(attempt, episodes.take_news())
            times.working = {
                "version": _WORKING_VERSION,
                "rounds": vars(rounds),
                "episodes": vars(episodes),
                "summary": {"stride": summary.stride},
            }
            times.save()
            TelemetryBatch.objects.filter(id__in=[batch.id for batch in batches]).update(ranks=None)


def forget_old() -> None:
    long_ago = timezone.now() - KEEP
    TelemetryBatch.objects.filter(received_at__lt=long_ago).delete()
    StepTimes.objects.filter(updated_at__lt=long_ago, working__isnull=False).update(working=None)
