"""Registering checkpoints."""

import functools
import uuid
from contextlib import nullcontext
from typing import Any

from django.core.exceptions import ValidationError
from django.db import IntegrityError, connection, transaction
from django.utils import timezone

from kb import fast_sql, inventory
from kb.idempotency import replayed, request_digest, reused
from kb.locks import SHARES_HISTORY, lock_history
from registry import attempts, copies, places, taint
from registry.contents import contents_of
from registry.file_lists import parse_files
from registry.models.attempt import Attempt
from registry.models.checkpoint import Checkpoint, Copy, Manifest, Tier

_NOTHING_TO_RECONSIDER = (
    "SELECT 1 FROM registry_attempt a JOIN kb_run r ON r.id = a.run_id "
    "WHERE a.id = %s AND r.id = %s AND r.name = %s AND NOT a.exposed "
    "AND NOT EXISTS (SELECT 1 FROM registry_copy WHERE place = %s)"
)
_UNDER_LOCK = f" AND {SHARES_HISTORY} FOR SHARE OF a SKIP LOCKED"


class _NeedsExclusiveLock(Exception):
    """This registration may change taint, so it cannot run beside others."""


def register_checkpoint(**given: Any) -> tuple[Checkpoint, bool]:
    """Record a checkpoint, given the fields of the API, and queue its verification.

    Returns the checkpoint and whether it is new. Without an `id`, the body itself is the identity.
    """
    registration = _Registration(given)
    try:
        if checkpoint := registration.store_if_plain():
            return checkpoint, True
        try:
            return registration.store(exclusive=False)
        except _NeedsExclusiveLock:
            return registration.store(exclusive=True)
    except (IntegrityError, ValidationError):
        # Sent before. Finding that out by failing keeps a query off the common path.
        if existing := replayed(Checkpoint, registration.id, registration.digest):
            return existing, False
        if Copy.objects.filter(id=registration.id).exists():
            raise reused(registration.id) from None
        raise


class _Registration:
    def __init__(self, given: dict[str, Any]) -> None:
        self._files, self._hosts = parse_files(given.get("files") or [])
        if self._hosts:
            places.check_hosts(self._hosts, self._files, "files")
        places.check_uri(given["uri"], node_local=bool(self._hosts))
        chosen_id = given.pop("id", None)
        self._given = given
        self.digest = request_digest({**given, "files": [self._files, self._hosts]})
        self.id = chosen_id or uuid.UUID(self.digest, version=4)

    def store_if_plain(self) -> Checkpoint | None:
        """The usual case in one statement: a named attempt that no taint reaches, a new place."""
        given = self._given
        if not given.get("attempt") or given.get("base"):
            return None
        try:
            run_id = _likely_run_id(given["attempt"], given["run"])
        except LookupError:
            return None
        checkpoint, manifest, copy = self._rows(run_id=run_id, attempt_id=given["attempt"])
        plain = fast_sql.Query(
            _NOTHING_TO_RECONSIDER + _UNDER_LOCK * (connection.vendor == "postgresql"),
            (given["attempt"], run_id, given["run"], copy.place),
        )
        # A caller's own transaction must outlive the clash with an id that was sent before.
        with transaction.atomic() if connection.in_atomic_block else nullcontext():
            is_stored = copies.store_new(copy, checkpoint, manifest, only_if=plain)
        return checkpoint if is_stored else None

    @transaction.atomic
    def store(self, *, exclusive: bool) -> tuple[Checkpoint, bool]:
        lock_history(shared=not exclusive)
        checkpoint, manifest, copy = self._rows()
        attempt = self._attempt_of(checkpoint, exclusive)
        checkpoint.run, checkpoint.attempt, checkpoint.base = attempt.run, attempt, self._base()
        exposed = attempt.exposed or bool(checkpoint.base and checkpoint.base.attempt.exposed)
        if exposed and not exclusive:
            raise _NeedsExclusiveLock

        neighbours = copies.at_same_place(copy)
        for other in neighbours:
            if other.checkpoint.id != checkpoint.id and self._repeats(other.checkpoint, checkpoint):
                return other.checkpoint, False
        copies.store_new(copy, checkpoint, manifest)
        copies.retire_overwritten(copy, self._files, neighbours)
        if exposed:
            taint.reconsider_checkpoint(checkpoint)
        return checkpoint, True

    def _rows(self, **owners: Any) -> tuple[Checkpoint, Manifest, Copy]:
        given, files, hosts = self._given, self._files, self._hosts
        checkpoint = fast_sql.new(
            Checkpoint,
            id=self.id,
            request_digest=self.digest,
            step=given["step"],
            uri=given["uri"],
            tier=given.get("tier") or (Tier.LOCAL if hosts else Tier.REMOTE),
            saved_at=given.get("saved_at") or timezone.now(),
            blocking_seconds=given.get("blocking_seconds"),
            metadata=given.get("metadata") or {},
            size_bytes=sum(file["size"] for file in files) if files else None,
            contents=contents_of(files),
            file_count=len(files) or None,
            **owners,
        )
        copy = fast_sql.new(
            Copy,
            # The same id, so that a client can report on this copy without waiting for our answer.
            id=checkpoint.id,
            checkpoint=checkpoint,
            uri=checkpoint.uri,
            place=places.place_of(checkpoint.uri, hosts.values()),
            tier=checkpoint.tier,
            hosts=hosts,
        )
        return checkpoint, fast_sql.new(Manifest, checkpoint=checkpoint, files=files), copy

    def _attempt_of(self, checkpoint: Checkpoint, exclusive: bool) -> Attempt:
        run_name, attempt_id = self._given["run"], self._given.get("attempt")
        if attempt_id:
            if attempt := attempts.attempt_with(attempt_id, run_name):
                return attempt
            message = f"The run {run_name!r} has no attempt with the id {attempt_id}."
            raise ValidationError({"attempt": message})
        if attempt := attempts.attempt_running(run_name, checkpoint.saved_at):
            return attempt
        if not exclusive:
            raise _NeedsExclusiveLock
        run = inventory.ensure_run(run_name)
        return attempts.implicit_attempt(run, checkpoint.step, checkpoint.saved_at)

    def _base(self) -> Checkpoint | None:
        if not (base_id := self._given.get("base")):
            return None
        if base := Checkpoint.objects.filter(id=base_id).first():
            return base
        raise ValidationError({"base": f"No checkpoint has the id {base_id}."})

    def _repeats(self, known: Checkpoint, new: Checkpoint) -> bool:
        """A watcher may report an old save again, under a new attempt. That must not clean it."""
        return (known.run, known.step, known.saved_at) == (new.run, new.step, new.saved_at) and (
            not self._files or not known.manifest.files or self._files == known.manifest.files
        )


@functools.lru_cache(maxsize=4096)
def _likely_run_id(attempt_id: uuid.UUID, run_name: str) -> int:
    """Remembered, so whoever uses it must check it. A miss is raised, and so not remembered."""
    attempt = attempts.attempt_with(attempt_id, run_name)
    if attempt is None:
        raise LookupError
    return attempt.run_id
