"""One worker process: Celery listens to the broker, and wakes the runner's slots."""

from collections.abc import Sequence

from celery import signals

from trainkeep_site.core.config import config
from workers.runtime.app import app, on_wake
from workers.runtime.presence import Presence, take_name
from workers.runtime.runner import Runner


def run_worker(*, name: str | None, queues: Sequence[str] | None) -> int:
    """Work until SIGTERM. Without `queues`, serve those that this machine's devices suit."""
    name, reservation = take_name(name)
    presence = Presence(name, queues)
    drill_slots = config().drill_slots or max(1, presence.gpus)
    runner = Runner(presence, threads=config().worker_threads, drill_slots=drill_slots)
    on_wake.append(runner.wake)
    signals.setup_logging.connect(_keep_our_logging)
    celery = app.Worker(
        hostname=f"trainkeep@{name}",
        queues=presence.queues,
        pool_cls="solo",
        concurrency=1,
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    with reservation:
        runner.start()
        try:
            celery.start()
        finally:
            runner.stop()
    return int(celery.exitcode or 0)


def _keep_our_logging(**kwargs: object) -> None:
    """Celery leaves logging alone when this signal has a receiver."""
