"""Prometheus metrics, read from stored snapshots so that a scrape computes nothing."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Count, Exists, Min, OuterRef, Q
from django.http import HttpResponse
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from rest_framework.request import Request

from kb.models.fleet import Fleet, Node
from kb.models.run import Run
from kb.notifications.failures import with_last_try
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint
from registry.reliability import pool, snapshots
from trainkeep_site.core import installation, jobs
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.downloads import Download
from trainkeep_site.core.models.job import Job

# Runs that have been quiet for longer are left out, or the series would only ever grow.
_RECENT = timedelta(days=7)

# Name, less its prefix: its labels and its meaning.
GAUGES = {
    "active": ([], "0 while a restored or copied installation waits to be activated."),
    "fleet_ettr_ratio": (["fleet"], "Effective training time ratio over the whole history."),
    "fleet_recent_ettr_ratio": (
        ["fleet", "days"],
        "Effective training time ratio over the last days.",
    ),
    "fleet_node_mtbf_seconds": (["fleet"], "Mean time between failures of one node."),
    "fleet_job_mtbf_seconds": (["fleet"], "Observed mean time between interruptions of a job."),
    "fleet_nodes": (["fleet", "state"], "Nodes in each state."),
    "fleet_spares_recommended": (["fleet"], "The reserve advised for today, in use or idle."),
    "fleet_spares_ready": (["fleet"], "Idle spares that have passed a recent self-check."),
    "fleet_spares_short": (["fleet"], "How many more ready spares are needed."),
    "fleet_figures_timestamp_seconds": (["fleet"], "When the fleet's metrics were computed."),
    "run_running": (["fleet", "run"], "1 while the run has an open attempt."),
    "run_ettr_ratio": (["fleet", "run"], "Effective training time ratio."),
    "run_resumable": (["fleet", "run"], "1 if it has a safe checkpoint, 0 if only others."),
    "run_safe_checkpoint_age_seconds": (["fleet", "run"], "Time since its resume point was saved."),
    "channel_failing": (["channel"], "1 if the last try at sending it a message failed."),
    "queue_jobs": (["queue", "state"], "Jobs that are due, running, or lately given up."),
    "queue_wait_seconds": (["queue"], "How long the oldest due job has waited."),
    "queue_workers": (["queue"], "Live workers that serve the queue."),
}

# A gauge's name, the values of its labels, and its own value, which is None when unknown.
Sample = tuple[str, list[str], float | None]


class Metrics(Download, ApiView):
    @extend_schema(exclude=True)
    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(
            generate_latest(_Stored()), content_type="text/plain; version=0.0.4; charset=utf-8"
        )


class _Stored(Collector):
    def collect(self) -> list[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"trainkeep_{name}", meaning, labels=labels)
            for name, (labels, meaning) in GAUGES.items()
        }
        now = timezone.now()
        families["active"].add_metric([], installation.is_active())
        for name, labels, value in (*_fleets(), *_runs(now), *_channels(), *_queues(now)):
            if value is not None:
                families[name].add_metric(labels, value)
        return list(families.values())


def _fleets() -> Iterator[Sample]:
    for fleet in Fleet.objects.all():
        labels, parts = [fleet.name], snapshots.stored(fleet, "ettr", "reliability", "spares")
        nodes = Node.objects.filter(fleet=fleet).order_by()
        states = dict(nodes.values_list("state").annotate(Count("id")))
        for state in Node.State.values:
            yield "fleet_nodes", [*labels, state], states.get(state, 0)
        if not parts:
            continue
        ettr, spares = parts["ettr"].data, parts["spares"].data
        yield "fleet_figures_timestamp_seconds", labels, parts["ettr"].computed_at.timestamp()
        yield "fleet_ettr_ratio", labels, ettr["ettr"]
        for window in ettr["sliding"]:
            yield "fleet_recent_ettr_ratio", [*labels, str(window["days"])], window["ettr"]
        node_mtbf = parts["reliability"].data["node_mtbf_days"]
        yield "fleet_node_mtbf_seconds", labels, _scaled(node_mtbf, 86400)
        yield "fleet_job_mtbf_seconds", labels, _scaled(ettr["job_mtbf_hours"], 3600)
        idle = pool.spare_pool(fleet, spares["idle_needed"])
        yield "fleet_spares_recommended", labels, spares["recommended"]
        yield "fleet_spares_ready", labels, idle["ready"]
        yield "fleet_spares_short", labels, idle["short"]


def _runs(now: datetime) -> Iterator[Sample]:
    attempts = Attempt.objects.filter(run=OuterRef("pk"), implicit=False)
    saves = Checkpoint.objects.filter(run=OuterRef("pk"), saved_at__gte=now - _RECENT)
    active = Run.objects.annotate(running=Exists(attempts.filter(ended_at=None))).filter(
        Q(running=True) | Exists(attempts.filter(ended_at__gte=now - _RECENT)) | Exists(saves),
        archived_at=None,
    )
    for fleet, run, running, ettr, outcome, saved_at in active.values_list(
        "fleet__name",
        "name",
        "running",
        "snapshot__ettr",
        "resume_state__outcome",
        "resume_state__checkpoint__saved_at",
    ):
        labels = [fleet, run]
        yield "run_running", labels, running
        yield "run_ettr_ratio", labels, ettr
        yield "run_resumable", labels, {"resume": 1, "unsafe": 0}.get(outcome)
        yield "run_safe_checkpoint_age_seconds", labels, _age(saved_at, now)


def _channels() -> Iterator[Sample]:
    for channel in with_last_try():
        yield "channel_failing", [channel.name], bool(channel.error)


def _queues(now: datetime) -> Iterator[Sample]:
    served = list(jobs.live_workers().values_list("queues", flat=True))
    for queue in jobs.QUEUES:
        due = jobs.due_jobs().filter(queue=queue).aggregate(n=Count("id"), since=Min("run_after"))
        yield "queue_jobs", [queue, "due"], due["n"]
        for state in (Job.State.RUNNING.value, Job.State.FAILED.value):
            yield "queue_jobs", [queue, state], Job.objects.filter(queue=queue, state=state).count()
        yield "queue_wait_seconds", [queue], _age(due["since"], now) or 0
        yield "queue_workers", [queue], sum(queue in queues for queues in served)


def _scaled(value: Any, unit_seconds: int) -> float | None:
    return None if value is None else float(value) * unit_seconds


def _age(moment: datetime | None, now: datetime) -> float | None:
    return None if moment is None else max(0.0, (now - moment).total_seconds())
