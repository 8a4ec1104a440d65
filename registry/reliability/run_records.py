"""Reads runs into plain values, many runs to a query."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django.db.models import BooleanField, Exists, ExpressionWrapper, F, OuterRef, Q, Subquery
from django.db.models.fields.json import KT
from django.db.models.functions import Greatest

from kb.fleet.budgets import TIMES
from kb.models.incident import Incident, IncidentNode
from kb.models.run import Run
from registry.models.attempt import Attempt, AttemptNode
from registry.models.checkpoint import Checkpoint, DrillState, Status
from registry.models.taint import Exposure, Taint
from registry.reliability.outages import is_failure, is_standing
from registry.reliability.rows import Seconds, plain_rows, text
from trainkeep import reliability
from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core.batches import batched

_BATCH = 100
# A job hangs on a dead node until a timeout or a person ends it.
_STOPPED_WITHIN = timedelta(hours=1)
_UNPLANNED = Incident.Kind.UNPLANNED.value
_DRAG_BUCKETS = {"fail_slow": "slowdown", "dataloader": "data_stall"}
# A checkpoint that has since been rotated away was still there to resume from at the time.
_USABLE = Q(tainted=False) & ~Q(drill=DrillState.FAILED) & ~Q(status=Status.CORRUPT)


@dataclass
class RunRecords:
    run: Run
    attempts: list[reliability.Attempt] = field(default_factory=list)
    # By tier, oldest first.
    saves: dict[str, list[reliability.Save]] = field(default_factory=dict)
    incidents: list[reliability.Incident] = field(default_factory=list)
    drags: list[reliability.Drag] = field(default_factory=list)
    gpus: dict[str, int] = field(default_factory=dict)
    nodes_at_fault: dict[str, list[str]] = field(default_factory=dict)
    latest_nodes: int = 1
    from_scheduler: bool = False

    @property
    def saves_recorded(self) -> bool:
        """A scheduler's accounts never mention checkpoints, which does not mean there were none."""
        return bool(self.saves) or not self.from_scheduler

    @property
    def own_incidents(self) -> list[reliability.Incident]:
        return [incident for incident in self.incidents if not incident.outside]

    def timeline(self, now: float) -> reliability.Timeline:
        return reliability.run_timeline(
            self.attempts,
            [save for tier in self.saves.values() for save in tier],
            self.incidents,
            self.drags,
            now=now,
            saves_recorded=self.saves_recorded,
        )


def read_runs(runs: Sequence[Run]) -> Iterator[RunRecords]:
    for some in batched(runs, _BATCH):
        batch = {run.pk: RunRecords(run) for run in some}
        _read_attempts(batch)
        spoilers = _read_spoilers(batch)
        _read_saves(batch, {save: incident for _, save, incident in spoilers})
        _read_incidents(batch)
        _read_outside_incidents(batch, {(run_id, incident) for run_id, _, incident in spoilers})
        yield from batch.values()


def read_run(run: Run) -> RunRecords:
    return next(read_runs([run]))


def _read_attempts(batch: dict[int, RunRecords]) -> None:
    attempts = Attempt.objects.filter(run_id__in=list(batch), implicit=False)
    rows = plain_rows(
        attempts.order_by("started_at"),
        *("run_id", "gpus", "node_count", KT("environment__imported_from")),
        *(text("id"), Seconds("started_at"), Seconds("ended_at"), "reason", text("parent")),
        *(Seconds("queued_at"), Seconds("training_at")),
        *(Seconds("allocated_at"), Seconds("last_seen_at")),
    )
    for run_id, gpus, nodes, imported, *fields in rows:
        records, attempt = batch[run_id], reliability.Attempt(*fields)
        per_node = records.run.fleet.gpus_per_node
        records.attempts.append(attempt)
        records.gpus[attempt.id] = gpus or max(nodes, 1) * per_node
        records.latest_nodes = nodes or math.ceil(records.gpus[attempt.id] / per_node)
        records.from_scheduler = bool(imported)


def _read_spoilers(batch: dict[int, RunRecords]) -> list[tuple[int, str, str]]:
    """(run, checkpoint, incident) of each taint. A checkpoint's first real fault comes last."""
    taints = Taint.objects.filter(checkpoint__run_id__in=list(batch))
    ordered = taints.order_by("-incident__game_day", "-incident__occurred_at")
    return plain_rows(ordered, "checkpoint__run_id", text("checkpoint"), text("incident"))


def _read_saves(batch: dict[int, RunRecords], spoiled_by: dict[str, str]) -> None:
    rows = plain_rows(
        Checkpoint.objects.filter(run_id__in=list(batch)).order_by("-run_id", "saved_at", "step"),
        *("run_id", "tier", text("id"), Seconds("saved_at"), "step", "blocking_seconds"),
        *(text("attempt"), ExpressionWrapper(_USABLE, BooleanField())),
    )
    for run_id, tier, name, at, step, blocking, attempt, usable in rows:
        save = reliability.Save(
            name, at, step, blocking or 0.0, attempt, bool(usable), spoiled_by.get(name)
        )
        batch[run_id].saves.setdefault(tier, []).append(save)


def _read_incidents(batch: dict[int, RunRecords]) -> None:
    rows = plain_rows(
        Incident.objects.filter(is_standing(), run_id__in=list(batch)),
        *("run_id", text("id"), text("attempt_id"), "cause", "kind", "game_day", "source"),
        *(text("details"), *map(Seconds, TIMES)),
    )
    for run_id, name, attempt, cause, kind, game_day, source, document, *times in rows:
        records, details = batch[run_id], json.loads(document)
        unplanned, share = kind == _UNPLANNED, details.get("lost_share")
        drags = cause in _DRAG_BUCKETS and isinstance(share, int | float)
        beside = source in Incident.FOUND_BESIDE_THE_JOB or details.get("armed") is False
        went_on = unplanned and (drags or beside or cause == "fail_slow")
        planned = bool(game_day) or not unplanned
        fields: list[Any] = [name, *times, cause, planned, attempt, not went_on]
        incident = reliability.Incident(*fields)
        records.incidents.append(incident)
        if drags and not planned:
            records.drags.append(_drag(records, incident, share))
    links = IncidentNode.objects.filter(incident__run_id__in=list(batch))
    for run_id, name, node in plain_rows(links, "incident__run_id", text("incident"), "node__name"):
        batch[run_id].nodes_at_fault.setdefault(name, []).append(node)


def _read_outside_incidents(batch: dict[int, RunRecords], spoilers: set[tuple[int, str]]) -> None:
    """Faults that were not filed on a run, yet tainted its work or struck it as it stopped."""
    exposures = Exposure.objects.filter(attempt__run_id__in=list(batch))
    found = [
        *((run_id, None, incident) for run_id, incident in spoilers),
        *plain_rows(exposures, "attempt__run_id", text("attempt"), text("scope")),
        *_struck_at_their_stop(list(batch)),
    ]
    incidents: dict[str, list[Any]] = {}
    nodes = defaultdict(list)
    for some in batched({incident for _, _, incident in found}):
        rows = plain_rows(
            Incident.objects.filter(id__in=some),
            *(text("id"), "run_id", "cause", "game_day"),
            *(Seconds("occurred_at"), Seconds("detected_at")),
        )
        incidents.update((name, rest) for name, *rest in rows)
        links = IncidentNode.objects.filter(incident_id__in=some)
        for name, node in plain_rows(links, text("incident"), "node__name"):
            nodes[name].append(node)
    for run_id, attempt, name in found:
        if name not in incidents:
            continue
        filed_on, cause, game_day, occurred, detected = incidents[name]
        batch[run_id].nodes_at_fault[name] = nodes[name]
        batch[run_id].incidents.append(
            reliability.Incident(
                name,
                occurred,
                detected,
                cause=cause,
                planned=bool(game_day),
                # One of the run's own has been placed already, and only has to name the cause.
                attempt=None if filed_on == run_id else attempt,
                halts=cause not in (*TAINTING_CAUSES, *_DRAG_BUCKETS),
                outside=True,
            )
        )


def _struck_at_their_stop(run_ids: list[int]) -> list[tuple[int, str, str]]:
    """(run, attempt, incident) where one of its nodes failed just before an attempt ended."""
    held = AttemptNode.objects.filter(
        attempt=OuterRef(OuterRef(OuterRef("pk"))), node=OuterRef("node")
    )
    # Hidden incidents are left out below, so their links need no join to do that again.
    on_its_nodes = IncidentNode._base_manager.filter(Exists(held), incident=OuterRef("pk"))
    faults = Incident.objects.filter(
        is_failure(),
        Exists(on_its_nodes),
        fleet=OuterRef("run__fleet"),
        occurred_at__gte=OuterRef("struck_from"),
        occurred_at__lte=OuterRef("struck_until"),
    ).exclude(Q(run=OuterRef("run")) & Q(run__isnull=False))
    stopped = Attempt.objects.filter(run_id__in=run_ids, implicit=False, ended_at__isnull=False)
    struck = (
        stopped.exclude(reason=Attempt.Reason.COMPLETED)
        .alias(
            struck_from=Greatest("started_at", F("ended_at") - _STOPPED_WITHIN),
            struck_until=F("ended_at") + timedelta(seconds=reliability.BURST_GAP),
        )
        .annotate(fault=Subquery(faults.order_by("occurred_at").values("id")[:1]))
    )
    return [row for row in plain_rows(struck, "run_id", text("id"), text("fault")) if row[2]]


def _drag(records: RunRecords, incident: reliability.Incident, share: float) -> reliability.Drag:
    """Read a slowdown. One that was never closed is taken to have ended with its attempt."""
    restarts = (each.started_at for each in records.attempts if each.started_at > incident.began)
    ended = incident.recovered_at or next(restarts, math.inf)
    bucket = _DRAG_BUCKETS[incident.cause]
    return reliability.Drag(incident.began, ended, share, bucket, incident.id)
