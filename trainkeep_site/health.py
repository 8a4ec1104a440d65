"""The checks behind `trainkeep doctor`. Each says what it found and, if it is bad, what to do."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

import psutil
from django.conf import settings
from django.db import connection, transaction
from django.db.models import F, Min
from django.utils import timezone

from kb.models.notification import Channel
from trainkeep import storage
from trainkeep._version import __version__
from trainkeep_site.bootstrap import pending_migrations
from trainkeep_site.core import installation, jobs
from trainkeep_site.core.config import config, config_path, unknown_keys
from trainkeep_site.core.models.job import Job
from trainkeep_site.torch_probe import probe_torch
from workers.drills.recipes import load_recipes
from workers.runtime.app import check_broker
from workers.runtime.presence import node_name
from workers.tasks import TASKS

State = Literal["ok", "warning", "failed"]
Found = Iterator[tuple[State, str]]

_LOW_DISK = 2**30
_LONG_WAIT = timedelta(minutes=30)
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "weka", "fuse")


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    message: str


def examine(names: list[str]) -> Iterator[Finding]:
    for name in names:
        try:
            for state, message in CHECKS[name]():
                yield Finding(name, state, message)
        except Exception as error:  # Whatever stops a check is what it is there to find.
            yield Finding(name, "failed", " ".join(str(error).split()) or repr(error))


def _config() -> Found:
    recipes = load_recipes()
    if config_path().exists():
        yield "ok", f"{config_path()} can be read; recipes: {', '.join(recipes) or 'none'}"
    else:
        yield "ok", f"there is no {config_path()}, so the environment and the defaults apply"
    for complaint in unknown_keys():
        yield "failed", complaint


def _database() -> Found:
    if pending := pending_migrations():
        yield "failed", f"{len(pending)} migrations are not applied: run `trainkeep migrate`"
        return
    with transaction.atomic():
        Job.objects.filter(id=0).update(tries=F("tries"))
    version = ".".join(map(str, connection.get_database_version()))
    yield "ok", f"{connection.display_name} {version}, up to date and writable"
    if connection.vendor == "sqlite":
        kind = _file_system(Path(connection.settings_dict["NAME"]))
        if kind.startswith(_NETWORK_FILE_SYSTEMS):
            yield "warning", f"SQLite is not safe on {kind}: use a local disk or PostgreSQL"


def _active() -> Found:
    if pending_migrations():
        yield "warning", "unknown until the database is up to date"
    elif reason := installation.why_inactive():
        yield "warning", f"{reason} {installation.WHAT_IS_OFF} To do so, run `trainkeep activate`."
    else:
        yield "ok", "retention, notifications, commands and recipes are allowed"


def _mail() -> Found:
    if host := config().smtp_host:
        yield "ok", f"goes through {host}"
    elif Channel.objects.filter(kind="email", enabled=True).exists():
        yield "warning", "a channel sends e-mail, so workers need TRAINKEEP_SMTP_HOST"
    else:
        yield "ok", "no channel sends any"


def _file_system(path: Path) -> str:
    above = [each for each in psutil.disk_partitions(True) if path.is_relative_to(each.mountpoint)]
    return max(above, key=lambda each: len(each.mountpoint)).fstype if above else ""


def _broker() -> Found:
    check_broker()
    yield "ok", "Redis answers" if settings.REDIS_URL else "on disk, in the data directory"


def _workers() -> Found:
    workers = list(jobs.live_workers())
    for worker in workers:
        yield "ok", f"{worker.name} serves {', '.join(worker.queues)}"
        if worker.version != __version__:
            yield "warning", f"{worker.name} runs {worker.version}, and this is {__version__}"
    served = {queue for worker in workers for queue in worker.queues}
    if "default" not in served:
        yield (
            "failed",
            "nothing verifies checkpoints: start `trainkeep serve` or `trainkeep worker`",
        )
    for queue, since in jobs.due_jobs().values_list("queue").annotate(Min("run_after")):
        waited = timezone.now() - since
        if waited > _LONG_WAIT or (workers and queue not in served):
            why = "" if queue in served else ", and no worker serves it"
            yield "warning", f"a job has waited {_minutes(waited)} in the queue {queue}{why}"
    if given_up := Job.objects.filter(state=Job.State.FAILED).order_by("id").last():
        yield "warning", f"the job `{given_up}` was given up: {given_up.note}"


def _local_worker() -> Found:
    if jobs.live_workers().filter(node=node_name()).exists():
        yield "ok", f"a worker runs on {node_name()}"
    else:
        yield "failed", f"no worker runs on {node_name()}"


def _beat() -> Found:
    period, kind = min((task.every, kind) for kind, task in TASKS.items() if task.every)
    latest = Job.objects.filter(key="", kind=kind).order_by("id").last()
    # No new job is added while an earlier one is queued, so its age says nothing about beat.
    if latest and latest.state == Job.State.QUEUED:
        yield "ok", "periodic jobs wait for a worker"
    elif (
        latest
        and timezone.now() - (latest.started_at or latest.created_at) < 2 * period + jobs.LEASE
    ):
        yield "ok", "periodic jobs start on time"
    else:
        yield "failed", "periodic jobs do not start: run `trainkeep serve` or `trainkeep beat`"


def _storage() -> Found:
    for root in settings.STORAGE_ROOTS:
        try:
            is_file = storage.open_location(root).is_file
        except storage.NotFound:
            if root.startswith("s3://"):
                yield "ok", f"{root} can be read, and is empty"
            else:
                yield "failed", f"{root} does not exist on this machine"
        except storage.StorageError as error:
            yield "failed", str(error)
        else:
            yield ("failed", f"{root} is a file") if is_file else ("ok", f"{root} can be read")


def _disk() -> Found:
    free = shutil.disk_usage(settings.DATA_DIR).free
    state: State = "warning" if free < _LOW_DISK else "ok"
    yield state, f"{free / 2**30:,.1f} GiB free in {settings.DATA_DIR}"


def _devices() -> Found:
    yield "ok", f"here: {probe_torch()}"
    for worker in jobs.live_workers():
        devices = ", ".join(f"{each['device']} ({each['model']})" for each in worker.devices)
        recipes = ", ".join(worker.recipes) or "none, so load drills only"
        yield "ok", f"{worker.name}: {devices}; recipes: {recipes}"


def _minutes(span: timedelta) -> str:
    return f"{span.total_seconds() / 60:,.0f} min"


CHECKS: dict[str, Callable[[], Found]] = {
    "config": _config,
    "database": _database,
    "active": _active,
    "mail": _mail,
    "broker": _broker,
    "workers": _workers,
    "beat": _beat,
    "storage": _storage,
    "disk": _disk,
    "devices": _devices,
    "local-worker": _local_worker,
}
