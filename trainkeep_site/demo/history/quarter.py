"""The quarter's routine: runs that save, fail and resume, on nodes that fail and are repaired."""

import hashlib
import itertools
import random
import uuid
from datetime import datetime, timedelta

from frontend.metrics import SYNTHETIC_FLEET
from kb.fleet.budgets import TIMES
from kb.fleet.inventory import ensure_nodes
from kb.incidents import PastIncident, store_history
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from registry.checkpoints.locations import SYNTHETIC
from registry.models.attempt import Attempt, AttemptNode
from registry.models.checkpoint import Checkpoint, Copy, Manifest, Status
from trainkeep_site.demo.history import definitions

# No routine fault falls in the last hours, which are left to the scripted evening.
_CALM = timedelta(hours=9)
_KEPT_LATEST, _KEPT_EVERY, _SHARDS = 12, 60, 8


class Quarter:
    def __init__(self, chance: random.Random, now: datetime) -> None:
        self.chance, self.now = chance, now
        self.start = now - timedelta(days=definitions.DAYS)
        self.fleet = Fleet(
            name=SYNTHETIC_FLEET, demo=True, price_per_gpu_hour=2.5, created_at=self.start
        )
        self.runs: dict[str, Run] = {}
        self.attempts: dict[str, list[Attempt]] = {}
        self.checkpoints: dict[str, list[Checkpoint]] = {}
        self._incidents: list[PastIncident] = []

    def store(self) -> None:
        self.fleet.save()
        self.fleet.sizes.create(since=self.start, nodes=len(definitions.NODES))
        nodes = {node.name: node for node in ensure_nodes(definitions.NODES, self.fleet)}
        self.fleet.nodes.update(state_since=self.start, created_at=self.start)
        for job in definitions.JOBS:
            self._train(job)
            Attempt.objects.bulk_create(self.attempts[job.name])
            self._store_checkpoints(job)
            latest = self.attempts[job.name][-1]
            AttemptNode.objects.bulk_create(
                AttemptNode(attempt=latest, node=nodes[name]) for name in job.nodes
            )
        self._fail_idle_nodes()
        store_history(self.fleet, self._incidents, actor=definitions.ACTOR)

    def ago(self, **span: float) -> datetime:
        return self.now - timedelta(**span)

    def _train(self, job: definitions.Job) -> None:
        began, end = self.ago(days=job.began_days_ago), self.ago(days=job.ended_days_ago)
        run = self.runs[job.name] = self.fleet.runs.create(
            name=job.name, demo=True, description="Synthetic history", created_at=began
        )
        attempts = self.attempts[job.name] = []
        saved = self.checkpoints[job.name] = []
        training_at = began + timedelta(minutes=3)
        while True:
            attempt = Attempt(
                id=self._id(),
                run=run,
                parent=saved[-1] if saved else None,
                node_count=len(job.nodes),
                started_at=began,
                training_at=training_at,
            )
            attempts.append(attempt)
            failed_at = training_at + self._time_to_failure(len(job.nodes))
            if failed_at > end - _CALM:
                self._save_until(job, attempt, training_at, min(end, self.ago(minutes=30)))
                if job.ended_days_ago:
                    attempt.ended_at, attempt.reason = end, Attempt.Reason.COMPLETED
                return
            self._save_until(job, attempt, training_at, failed_at)
            times = self._fail(job.nodes, failed_at, attempt)
            attempt.ended_at, attempt.reason = times[1], Attempt.Reason.FAILED
            began, training_at = times[3:]

    def _save_until(
        self, job: definitions.Job, attempt: Attempt, at: datetime, end: datetime
    ) -> None:
        step = attempt.parent.step if attempt.parent else 0
        while (at := at + timedelta(minutes=job.save_every_minutes)) < end:
            step += round(job.save_every_minutes * 60 / job.step_seconds)
            self.checkpoints[job.name].append(
                Checkpoint(
                    id=self._id(),
                    run=attempt.run,
                    attempt=attempt,
                    step=step,
                    uri=f"{SYNTHETIC}{job.name}/step-{step}",
                    saved_at=at,
                    registered_at=at,
                    checked_at=at + timedelta(minutes=2),
                    blocking_seconds=round(job.blocking_seconds * self.chance.uniform(0.9, 1.2), 1),
                    format="dcp",
                    size_bytes=job.gibibytes * 2**30,
                    file_count=_SHARDS,
                )
            )

    def _store_checkpoints(self, job: definitions.Job) -> None:
        saved = self.checkpoints[job.name]
        for age, checkpoint in enumerate(reversed(saved)):
            kept = age < _KEPT_LATEST or age % _KEPT_EVERY == 0
            checkpoint.status = Status.VERIFIED if kept else Status.DELETED
        Checkpoint.objects.bulk_create(saved)
        Manifest.objects.bulk_create(Manifest(checkpoint=one, files=_files(one)) for one in saved)
        Copy.objects.bulk_create(
            Copy(
                checkpoint=one,
                uri=one.uri,
                place=one.id.hex,
                status=one.status,
                created_at=one.saved_at,
                checked_at=one.checked_at,
            )
            for one in saved
        )

    def _fail_idle_nodes(self) -> None:
        at = self.start
        while (at := at + self._time_to_failure(len(definitions.NODES))) < self.now - _CALM:
            busy = {
                name
                for job in definitions.JOBS
                if self.ago(days=job.began_days_ago) < at < self.ago(days=job.ended_days_ago)
                for name in job.nodes
            }
            if (node := self.chance.choice(definitions.NODES)) not in busy:
                self._fail([node], at, None)

    def _fail(self, nodes: list[str], at: datetime, attempt: Attempt | None) -> list[datetime]:
        """Record a fault, and return its five times."""
        faults = [fault for fault in definitions.FAULTS if attempt or fault.repair_hours]
        (fault,) = self.chance.choices(faults, [fault.weight for fault in faults])
        (node,) = self.chance.choices(
            nodes, [12 if name in definitions.LEMONS else 1 for name in nodes]
        )
        phases = [self._about(seconds=usual) for usual in (fault.detect_seconds, 130, 150, 260)]
        times = list(itertools.accumulate(phases, lambda time, span: time + span, initial=at))
        incident = Incident(
            id=self._id(),
            title=f"{fault.title} on {node}" if fault.repair_hours else fault.title,
            cause=fault.cause,
            source=Incident.Source.ALERT if fault.repair_hours else Incident.Source.CRASH,
            run=attempt.run if attempt else None,
            attempt_id=attempt.id if attempt else None,
            root_cause=fault.root_cause,
            recovery_action=fault.action if attempt else "Repaired the node.",
            timeout_only=fault.cause == "hang",
            created_at=at,
            **dict(zip(TIMES, times, strict=True)),
        )
        repaired_at = min(times[-1] + self._about(hours=fault.repair_hours, spread=1), self.now)
        self._incidents.append(
            PastIncident(incident, {node: repaired_at} if fault.repair_hours else {})
        )
        return times

    def _time_to_failure(self, nodes: int) -> timedelta:
        return timedelta(
            seconds=round(self.chance.expovariate(nodes / definitions.NODE_MTBF_DAYS) * 86_400)
        )

    def _about(self, seconds: float = 0, hours: float = 0, spread: float = 0.45) -> timedelta:
        return timedelta(
            seconds=round((seconds + hours * 3600) * self.chance.lognormvariate(0, spread))
        )

    def _id(self) -> uuid.UUID:
        return uuid.UUID(int=self.chance.getrandbits(128), version=4)


def _files(checkpoint: Checkpoint) -> list[dict[str, object]]:
    paths = [f"__{rank}_0.distcp" for rank in range(_SHARDS)]
    return [
        {
            "path": path,
            "size": (checkpoint.size_bytes or 0) // _SHARDS,
            "digest": f"sha256:{hashlib.sha256(f'{checkpoint.id}/{path}'.encode()).hexdigest()}",
        }
        for path in paths
    ]
