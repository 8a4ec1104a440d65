"""What `trainkeep slurm sync` asks for and reports."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from django.core.exceptions import ValidationError
from django.db import transaction
from django.utils import timezone
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response

from kb.fleet.inventory import ensure_fleet, known_fleet, node_names
from kb.fleet.outages import Outage, nodes_still_out, record_outages
from registry.models.slurm import Cluster
from registry.slurm import matching
from registry.slurm.jobs import Job
from registry.slurm.other_jobs import Recorder
from registry.slurm.outages import blame_for_stop
from trainkeep_site.core.api.base import ApiView
from trainkeep_site.core.api.fields import Body, LogText, Name, Text, Time
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import check_name, check_node_name

MAX_ROWS = 5_000
# How long an attempt is asked about, if Slurm's accounting never shows its job to have ended.
_UNSETTLED_FOR = timedelta(days=30)
_OPTIONAL: dict[str, Any] = {"required": False, "allow_null": True}
_Row = TypeVar("_Row")


class SlurmJob(Body):
    id = serializers.RegexField(r"^[0-9]{1,15}([_+][0-9]{1,15})?\Z", help_text="sacct's JobID.")
    raw_id = serializers.RegexField(r"^[0-9]{1,15}\Z", required=False)
    restart = serializers.IntegerField(min_value=0, **_OPTIONAL)
    name = Text(max_length=1_024)
    state = serializers.RegexField(r"^[A-Z_]{1,32}\Z")
    queued_at = Time(**_OPTIONAL)
    started_at = Time()
    ended_at = Time(**_OPTIONAL)
    nodes = Text(help_text="A host list.")
    gpus = serializers.IntegerField(min_value=0, max_value=10_000_000, **_OPTIONAL)
    lost_nodes = serializers.DictField(child=Time(), required=False)
    had_failed_step = serializers.BooleanField(required=False)
    log = LogText(required=False)
    facts = serializers.DictField(child=Text(max_length=200), required=False)


class SlurmOutage(Body):
    node = Name()
    started_at = Time()
    ended_at = Time(**_OPTIONAL)
    reason = Text(max_length=2_000)
    planned = serializers.BooleanField(required=False)
    unresponsive = serializers.BooleanField(required=False)


class Rows(serializers.ListField):
    """Each row is checked later, by itself, so that a bad one holds up no other."""

    def __init__(self) -> None:
        super().__init__(max_length=MAX_ROWS)


@extend_schema_field(SlurmJob(many=True))
class JobRows(Rows):
    pass


@extend_schema_field(SlurmOutage(many=True))
class OutageRows(Rows):
    pass


class JobBatch(Body):
    rows = JobRows()


class OtherJobBatch(JobBatch):
    fleet = Name(**_OPTIONAL)


class OutageBatch(Body):
    rows = OutageRows()
    fleet = Name(**_OPTIONAL)


class SkippedRow(serializers.Serializer):
    index = serializers.IntegerField()
    reason = serializers.CharField()


class SyncReceipt(serializers.Serializer):
    counts = serializers.DictField(child=serializers.IntegerField())
    skipped = SkippedRow(many=True)


class SyncPlace(Body):
    synced_until = Time(**_OPTIONAL)
    all_jobs_until = Time(**_OPTIONAL)


class SyncState(SyncPlace):
    unsettled_jobs = serializers.ListField(
        child=serializers.CharField(), help_text="The reported jobs whose end is not on record."
    )
    nodes_out = serializers.DictField(child=Time(), help_text="Each with its outage's start.")


class SyncFilter(Body):
    since = Time(required=False, help_text="Also list jobs that are over 30 days old.")


class OneCluster(ApiView):
    @extend_schema(parameters=[SyncFilter], responses=SyncState)
    def get(self, request: Request, cluster: str) -> Response:
        """How far the cluster's accounting has been read, and which jobs to ask it about."""
        name, recent = check_name(cluster, "cluster"), timezone.now() - _UNSETTLED_FOR
        place = Cluster.objects.filter(name=name).first() or Cluster()
        waiting = matching.unsettled(name, min(recent, self.query(SyncFilter).get("since", recent)))
        jobs = waiting.order_by("job_id").values_list("job_id", flat=True).distinct()
        waiting_for = {"unsettled_jobs": list(jobs), "nodes_out": nodes_still_out()}
        return Response({**SyncPlace(place).data, **waiting_for})

    @extend_schema(request=SyncPlace, responses=SyncPlace)
    def patch(self, request: Request, cluster: str) -> Response:
        """Record how far the accounting has been read."""
        now = timezone.now()
        times = {name: at and min(at, now) for name, at in self.body(SyncPlace).items()}
        place, _ = Cluster.objects.update_or_create(times, name=check_name(cluster, "cluster"))
        return Response(SyncPlace(place).data)


class Jobs(ApiView):
    @extend_schema(request=JobBatch, responses=SyncReceipt)
    def post(self, request: Request, cluster: str) -> Response:
        """Correct the attempts that ran in these jobs. Send all of a job's rows together."""
        jobs, skipped = _read_jobs(self.body(JobBatch)["rows"], cluster)
        return Response({"counts": vars(matching.correct_attempts(jobs)), "skipped": skipped})


class OtherJobs(ApiView):
    @extend_schema(request=OtherJobBatch, responses=SyncReceipt)
    def post(self, request: Request, cluster: str) -> Response:
        """Record those of these ended jobs that no trainer has reported."""
        body = self.body(OtherJobBatch)
        jobs, skipped = _read_jobs(body["rows"], cluster)
        ended = [job for job in jobs if job.ended_at]
        if not ended:
            return Response({"counts": {"recorded": 0}, "skipped": skipped})
        with transaction.atomic():
            lock_history()
            named = body.get("fleet")
            usual = None if named else known_fleet([name for job in ended for name in job.nodes])
            recorder = Recorder(usual or ensure_fleet(named), self.actor)
            recorder.record(ended)
        counts = {"recorded": recorder.outcome.attempts.created}
        return Response({"counts": counts, "skipped": skipped})


class Outages(ApiView):
    @extend_schema(request=OutageBatch, responses=SyncReceipt)
    def post(self, request: Request, cluster: str) -> Response:
        """Open and end nodes' outages."""
        body = self.body(OutageBatch)
        outages, skipped = _read(body["rows"], SlurmOutage(), _outage)
        done = record_outages(outages, fleet=body.get("fleet"), blame_for_stop=blame_for_stop)
        return Response({"counts": vars(done), "skipped": skipped})


def _read(
    rows: list[Any], serializer: Body, make: Callable[[dict[str, Any]], _Row]
) -> tuple[list[_Row], list[dict[str, Any]]]:
    read, skipped = [], []
    for index, row in enumerate(rows):
        try:
            values = dict(serializer.run_validation(row))
            if (values.get("ended_at") or values["started_at"]) < values["started_at"]:
                raise ValidationError({"ended_at": "It lies before started_at."})
            read.append(make(values))
        except (ValidationError, serializers.ValidationError) as error:
            problems = serializers.as_serializer_error(error).items()
            reason = " ".join(f"{name}: {' '.join(map(str, each))}" for name, each in problems)
            skipped.append({"index": index, "reason": reason})
    return read, skipped


def _read_jobs(rows: list[Any], cluster: str) -> tuple[list[Job], list[dict[str, Any]]]:
    check_name(cluster, "cluster")

    def make(values: dict[str, Any]) -> Job:
        nodes = node_names(values.pop("nodes", ""))
        for name in values.get("lost_nodes", ()):
            check_node_name(name, "lost_nodes")
        if values.get("queued_at") and values["queued_at"] > values["started_at"]:
            del values["queued_at"]
        facts = values.pop("facts", {})
        kept = {name: facts[name] for name in Job.KEPT_COLUMNS if name in facts}
        return Job(cluster=cluster, nodes=nodes, node_count=len(nodes), facts=kept, **values)

    return _read(rows, SlurmJob(), make)


def _outage(values: dict[str, Any]) -> Outage:
    check_node_name(values["node"], "node")
    return Outage(**values)
