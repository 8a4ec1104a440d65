"""Registering checkpoints."""

import uuid
from datetime import datetime
from typing import Any, NotRequired, TypedDict, Unpack

from django.core.exceptions import ValidationError
from django.db import IntegrityError, transaction
from django.utils import timezone

from kb.fleet import inventory
from kb.models.run import Run
from registry.attempts import starts
from registry.checkpoints import copies, locations, metrics
from registry.checkpoints.contents import algorithm_of, contents_of
from registry.checkpoints.file_lists import parse_files
from registry.checkpoints.ownership import require_own_place
from registry.history import updates
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, Copy, Manifest, Tier
from trainkeep_site.core import authority
from trainkeep_site.core.idempotency import replayed, request_digest, reused
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.names import SYSTEM_ACTOR


class NewCheckpoint(TypedDict):
    run: str
    step: int
    uri: str
    attempt: NotRequired[uuid.UUID | None]
    saved_at: NotRequired[datetime | None]
    blocking_seconds: NotRequired[float | None]
    files: NotRequired[list[Any] | None]
    tier: NotRequired[str]
    base: NotRequired[uuid.UUID | None]
    metadata: NotRequired[dict[str, Any]]
    metrics: NotRequired[dict[str, Any] | None]


class _NeedsExclusiveLock(Exception):
    """This registration may change lineage or taint, so it cannot run beside others."""


def register_checkpoint(
    *, id: uuid.UUID | None = None, **report: Unpack[NewCheckpoint]
) -> tuple[Checkpoint, bool]:
    """Record a checkpoint and queue its verification.

    Returns the checkpoint and whether it is new. Without an `id`, the body itself is the identity.
    """
    registration = _Registration(id, report)
    try:
        try:
            checkpoint, created = registration.store(exclusive=False)
        except _NeedsExclusiveLock:
            checkpoint, created = registration.store(exclusive=True)
    except (IntegrityError, ValidationError):
        # Sent before. Finding that out by failing keeps a query off the common path.
        if existing := replayed(Checkpoint, registration.id, registration.digest):
            return existing, False
        if Copy.objects.filter(id=registration.id).exists():
            raise reused(registration.id) from None
        raise
    if not created and registration.metrics:
        metrics.record_metrics(checkpoint, registration.metrics)
    return checkpoint, created


class _Registration:
    def __init__(self, chosen_id: uuid.UUID | None, report: NewCheckpoint) -> None:
        self._files, self._hosts = parse_files(report.get("files") or [])
        self.metrics = metrics.checked(report.get("metrics") or {})
        if self._hosts:
            locations.check_hosts(self._hosts, self._files, "files")
        try:
            locations.check_uri(report["uri"], node_local=bool(self._hosts))
        except ValidationError as error:
            starts.note_refused_save(report["run"], " ".join(error.messages), actor=SYSTEM_ACTOR)
            raise
        if not self._hosts:
            require_own_place(report["uri"])
        self._report = report
        self.digest = request_digest({**report, "files": [self._files, self._hosts]})
        self.id = chosen_id or uuid.UUID(self.digest, version=4)

    @transaction.atomic
    def store(self, *, exclusive: bool) -> tuple[Checkpoint, bool]:
        lock_history(shared=not exclusive)
        checkpoint, manifest, copy = self._rows()
        attempt = self._attempt_of(checkpoint, exclusive)
        checkpoint.run, checkpoint.attempt, checkpoint.base = attempt.run, attempt, self._base()
        consequences = updates.consequences_of(checkpoint)
        if consequences and not exclusive:
            raise _NeedsExclusiveLock

        neighbours = copies.at_same_place(copy)
        for other in neighbours:
            if other.checkpoint.id != checkpoint.id and self._repeats(other.checkpoint, checkpoint):
                transaction.set_rollback(True)
                return other.checkpoint, False
        checkpoint.save(force_insert=True)
        manifest.save(force_insert=True)
        metrics.store(checkpoint, self.metrics)
        copies.store_new(copy)
        with authority.reporting_new_fact():
            updates.checkpoint_recorded(checkpoint, consequences)
        if not checkpoint.attempt_inferred:
            starts.note_sign_of_life(attempt, checkpoint.saved_at, actor=SYSTEM_ACTOR)
        copies.retire_overwritten(copy, self._files, neighbours)
        return checkpoint, True

    def _rows(self) -> tuple[Checkpoint, Manifest, Copy]:
        report, files, hosts = self._report, self._files, self._hosts
        now = timezone.now()
        stated = report.get("saved_at") or now
        checkpoint = Checkpoint(
            id=self.id,
            request_digest=self.digest,
            attempt_inferred=not report.get("attempt"),
            step=report["step"],
            uri=report["uri"],
            tier=report.get("tier") or (Tier.LOCAL if hosts else Tier.REMOTE),
            saved_at=min(stated, now),
            reported_saved_at=stated if stated > now else None,
            registered_at=now,
            blocking_seconds=report.get("blocking_seconds"),
            metadata=report.get("metadata") or {},
            size_bytes=sum(file["size"] for file in files) if files else None,
            contents=contents_of(files),
            contents_algorithm=algorithm_of(files),
            file_count=len(files) or None,
        )
        copy = Copy(
            # The same id, so that a client can report on this copy without waiting for our answer.
            id=checkpoint.id,
            checkpoint=checkpoint,
            uri=checkpoint.uri,
            place=locations.place_of(checkpoint.uri, hosts.values()),
            tier=checkpoint.tier,
            hosts=hosts,
        )
        return checkpoint, Manifest(checkpoint=checkpoint, files=files), copy

    def _attempt_of(self, checkpoint: Checkpoint, exclusive: bool) -> Attempt:
        run_name, attempt_id = self._report["run"], self._report.get("attempt")
        if attempt_id:
            named = Attempt.objects.select_related("run").filter(id=attempt_id, run__name=run_name)
            if (attempt := named.first()) is None:
                message = f"The run {run_name!r} has no attempt with the id {attempt_id}."
                raise ValidationError({"attempt": message})
            if not attempt.implicit:
                return attempt
            checkpoint.attempt_inferred = True
        run = Run.objects.filter(name=run_name).first()
        if run and (attempt := updates.attempt_for(run, checkpoint.saved_at)):
            return attempt
        if not exclusive:
            raise _NeedsExclusiveLock
        # It gets an implicit chain of its own, until arranging the run assigns it to an attempt.
        run = run or inventory.ensure_run(run_name)
        return Attempt.objects.create(run=run, implicit=True, started_at=checkpoint.saved_at)

    def _base(self) -> Checkpoint | None:
        if not (base_id := self._report.get("base")):
            return None
        if base := Checkpoint.objects.filter(id=base_id).first():
            return base
        raise ValidationError({"base": f"No checkpoint has the id {base_id}."})

    def _repeats(self, known: Checkpoint, new: Checkpoint) -> bool:
        """Detect an old save that a watcher reports again under a new attempt.

        Registering it anew must not remove its taint.
        """
        is_same = (known.run, known.step, known.stamp) == (new.run, new.step, new.stamp)
        return is_same and (
            not self._files or not known.manifest.files or self._files == known.manifest.files
        )
