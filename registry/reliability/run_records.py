"""Reads runs into plain values, many runs to a query."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from django.db.models import BooleanField, ExpressionWrapper, Q
from django.db.models.fields.json import KT

from kb.fleet.budgets import TIMES
from kb.models.incident import Incident, IncidentNode
from kb.models.run import Run
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, DrillState, Status
from registry.reliability.outages import is_standing
from registry.reliability.rows import Seconds, plain_rows, text
from trainkeep import reliability
from trainkeep_site.core.batches import batched

_BATCH = 100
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
        _read_saves(batch)
        _read_incidents(batch)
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
    )
    for run_id, gpus, nodes, imported, *fields in rows:
        records, attempt = batch[run_id], reliability.Attempt(*fields)
        per_node = records.run.fleet.gpus_per_node
        records.attempts.append(attempt)
        records.gpus[attempt.id] = gpus or max(nodes, 1) * per_node
        records.latest_nodes = nodes or math.ceil(records.gpus[attempt.id] / per_node)
        records.from_scheduler = bool(imported)


def _read_saves(batch: dict[int, RunRecords]) -> None:
    rows = plain_rows(
        Checkpoint.objects.filter(run_id__in=list(batch)).order_by("-run_id", "saved_at", "step"),
        *("run_id", "tier", text("id"), Seconds("saved_at"), "step", "blocking_seconds"),
        *(text("attempt"), ExpressionWrapper(_USABLE, BooleanField())),
    )
    for run_id, tier, name, at, step, blocking, attempt, usable in rows:
        save = reliability.Save(name, at, step, blocking or 0.0, attempt, bool(usable))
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
        incident = reliability.Incident._make([name, *times, cause, planned, attempt, not went_on])
        records.incidents.append(incident)
        if drags and not planned:
            records.drags.append(_drag(records, incident, share))
    links = IncidentNode.objects.filter(incident__run_id__in=list(batch))
    for run_id, name, node in plain_rows(links, "incident__run_id", text("incident"), "node__name"):
        batch[run_id].nodes_at_fault.setdefault(name, []).append(node)


def _drag(records: RunRecords, incident: reliability.Incident, share: float) -> reliability.Drag:
    """Read a slowdown. One that was never closed is taken to have ended with its attempt."""
    restarts = (each.started_at for each in records.attempts if each.started_at > incident.began)
    ended = incident.recovered_at or next(restarts, math.inf)
    bucket = _DRAG_BUCKETS[incident.cause]
    return reliability.Drag(incident.began, ended, share, bucket, incident.id)
