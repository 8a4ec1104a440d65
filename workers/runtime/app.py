"""The Celery app, and the names of its tasks and queues."""

from urllib.parse import quote

from celery import Celery
from django.conf import settings
from kombu.transport import TRANSPORT_ALIASES

app = Celery("trainkeep", fixups=[], set_as_current=False)
app.conf.update(
    task_ignore_result=True,
    result_expires=None,
    # A message that could not be sent is published again from its job's row.
    task_publish_retry=False,
    broker_connection_timeout=2,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_channel_error_retry=True,
    # No limit: a worker is only sent as many jobs as it has free slots.
    worker_prefetch_multiplier=0,
    worker_hijack_root_logger=False,
    worker_cancel_long_running_tasks_on_connection_loss=False,
    # `celery inspect` and Flower rely on broadcasts, which the on-disk broker does not have.
    worker_enable_remote_control=bool(settings.REDIS_URL),
    worker_send_task_events=bool(settings.REDIS_URL),
    task_send_sent_event=bool(settings.REDIS_URL),
)
if settings.REDIS_URL:
    app.conf.broker_url = settings.REDIS_URL
    app.conf.broker_transport_options = {"socket_timeout": 5, "socket_connect_timeout": 2}
else:
    TRANSPORT_ALIASES["disk"] = "workers.runtime.disk_broker:Transport"
    app.conf.broker_url = "disk://localhost"
    app.conf.broker_transport_options = {"directory": str(settings.DATA_DIR / "broker")}


def task_name(kind: str) -> str:
    return f"trainkeep.{kind}"


def queue_name(category: str, worker: str) -> str:
    return f"trainkeep.{category}.{quote(worker, safe='')}"


def check_broker() -> None:
    """Raise if a message could not be sent now."""
    with app.connection_for_write() as connection:
        connection.ensure_connection(max_retries=0)
        connection.default_channel.queue_declare(queue="trainkeep.check", durable=True)
