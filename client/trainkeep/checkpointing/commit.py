"""Turns written files into a registered checkpoint, off the training thread."""

import logging
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainkeep.api import clock
from trainkeep.api.background import Background
from trainkeep.api.client import route, timestamp
from trainkeep.api.disk import sync
from trainkeep.api.errors import SaveFailed
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing import uploads
from trainkeep.checkpointing.loading import owner_of
from trainkeep.checkpointing.pending_saves import (
    drop_pending_save,
    note_pending_save,
    register,
    report_shards,
)
from trainkeep.distributed.ranks import Ranks
from trainkeep.manifest import (
    MANIFEST_NAME,
    FileRecord,
    checkpoint_files,
    hash_files,
    write_manifest,
)
from trainkeep.storage import Changed, NotFound, Unreachable, is_s3, open_location

logger = logging.getLogger("trainkeep")

SLOWEST_RANK_SECONDS = 4 * 3600
# The older ones are of saves that failed.
_MOST_EARLY_WITNESSES = 4


@dataclass
class Checkpoint:
    """A checkpoint that is being completed in the background."""

    id: str
    step: int
    uri: str
    _saved_at: float = field(default_factory=clock.now, repr=False)
    _done: "Future[Any]" = field(default_factory=Future, repr=False)

    def wait(self) -> None:
        """Wait until this rank's part is complete, or on rank 0 the whole checkpoint.

        Raises the error if completing it failed.
        """
        self._done.result()


@dataclass(frozen=True)
class Draft:
    """How the files of a checkpoint, or of a copy, come to be complete."""

    # Where the files are now. If that is not their URI, they are moved there once complete.
    source: str
    finish_writing: Callable[[], None] = lambda: None
    on_nodes: bool = False


class Committer:
    """Each rank hashes its own files; rank 0 waits for all of them, then registers the whole."""

    def __init__(self, context: RunContext, ranks: Ranks, after_commit: Callable[[], None]) -> None:
        self._context = context
        self._ranks = ranks
        self._after_commit = after_commit
        self._thread = Background("trainkeep-commit")
        self._registered: set[str] = set()
        self._early_witnesses: dict[str, dict[str, Any]] = {}
        self._witnessing = threading.Lock()
        self._under_way: set[str] = set()
        self._kept = uploads.KeptFiles()

    def commit(self, checkpoint: Checkpoint, draft: Draft, fields: dict[str, Any]) -> None:
        """Complete and register a checkpoint. `fields` are added to the registration."""
        body = self.registration(checkpoint, fields)
        self._under_way.add(checkpoint.uri)
        checkpoint._done = self._thread.submit(lambda: self._commit(checkpoint, draft, body))

    def registration(self, checkpoint: Checkpoint, fields: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": checkpoint.id,
            "run": self._context.run,
            "attempt": self._context.reporter.attempt,
            "step": checkpoint.step,
            "uri": checkpoint.uri,
            "saved_at": timestamp(checkpoint._saved_at),
            **fields,
        }

    def note_registered(self, checkpoint: str) -> None:
        with self._witnessing:
            self._registered.add(checkpoint)
            if witness := self._early_witnesses.pop(checkpoint, None):
                self._put_witness(checkpoint, witness)
        self._after_commit()

    def add_copy(self, checkpoint: Checkpoint, draft: Draft, copy: str, tier: str) -> None:
        self._thread.submit(lambda: self._add_copy(checkpoint, draft, copy, tier))

    def send_witness(self, checkpoint: str, witness: dict[str, Any]) -> None:
        """Now, or as soon as its checkpoint is registered."""
        with self._witnessing:
            if checkpoint in self._registered:
                self._put_witness(checkpoint, witness)
            else:
                waiting = [*self._early_witnesses.items(), (checkpoint, witness)]
                self._early_witnesses = dict(waiting[-_MOST_EARLY_WITNESSES:])

    def _put_witness(self, checkpoint: str, witness: dict[str, Any]) -> None:
        self._context.reporter.send("PUT", route("checkpoints", checkpoint, "witness"), **witness)

    def send_metrics(self, checkpoint: str, metrics: dict[str, float | None]) -> None:
        def send() -> None:
            if checkpoint in self._registered:
                path = route("checkpoints", checkpoint)
                self._context.reporter.send("PATCH", path, metrics=metrics)

        self._thread.submit(send)

    def in_order(self, action: Callable[[], Any]) -> "Future[Any]":
        """Do this after the commits that are under way."""
        return self._thread.submit(action)

    def wait(self, timeout: float | None = None) -> bool:
        return self._thread.drain(timeout)

    def wait_for(self, uri: str) -> None:
        """Wait for hashing to end, before the trainer overwrites or removes the files."""
        if uri in self._under_way:
            self.wait()

    def stop(self) -> None:
        self._thread.stop()

    def _commit(self, checkpoint: Checkpoint, draft: Draft, body: dict[str, Any]) -> None:
        ours, failure = draft.source != checkpoint.uri, None
        try:
            if ours and self._ranks.is_first and is_s3(checkpoint.uri):
                uploads.note_upload(self._context, checkpoint.id, checkpoint.uri, checkpoint.step)
            self.receipts(f"{checkpoint.id}/written", draft.finish_writing)
            if self._ranks.is_first and not (ours or draft.on_nodes):
                # Hashing takes a while, and a kill meanwhile should not cost this checkpoint.
                note_pending_save(self._context, body, checkpoint._saved_at)
            receipts = self.receipts(checkpoint.id, lambda: self._own_part(checkpoint, draft))
            if self._ranks.is_first:
                self._complete(checkpoint, draft, body, receipts)
        except Exception as error:
            failure = error
            if not ours and isinstance(error, NotFound | Changed):
                # The trainer rotated or replaced it first. That is no fault.
                logger.warning(
                    "%s was removed or replaced before it could be registered: %s",
                    checkpoint.uri,
                    error,
                )
            elif self._ranks.is_first:
                self.report_failure(checkpoint, error)
            if self._ranks.is_first:
                drop_pending_save(self._context, checkpoint.id)
            raise SaveFailed(f"Step {checkpoint.step} was not registered: {error}") from error
        finally:
            self._under_way.discard(checkpoint.uri)
            if ours:
                self.clear_staging(Path(draft.source), checkpoint.uri, failure)

    def clear_staging(self, staging: Path, uri: str, failure: Exception | None) -> None:
        """Remove a save's staged files, unless the store could not take them."""
        if is_s3(uri) and isinstance(failure, Unreachable):
            self._kept.keep(staging)
        elif self._ranks.is_first or is_s3(uri):
            shutil.rmtree(staging, ignore_errors=True)
            if failure is None:
                self._kept.release()

    def report_failure(self, checkpoint: Checkpoint, error: Exception) -> None:
        title = f"The checkpoint of step {checkpoint.step} could not be completed: {error}"
        logger.error("%s", title)
        self._context.reporter.file_incident(
            title,
            cause="checkpoint",
            source="guard",
            step=checkpoint.step,
            details={"guard": "save", "armed": False},
        )

    def receipts(
        self, topic: str, own_part: Callable[[], list[FileRecord] | None]
    ) -> list[dict[str, Any]]:
        """On rank 0, collect every rank's file list. A failure on one rank fails the checkpoint."""
        failure = None
        try:
            self._ranks.post(topic, {"files": [record.to_dict() for record in own_part() or ()]})
        except Exception as error:
            failure = error
            self._ranks.post(topic, {"error": str(error)})
        receipts = self._ranks.collect(topic, SLOWEST_RANK_SECONDS) if self._ranks.is_first else []
        if failure:
            raise failure
        files: dict[str, dict[str, Any]] = {}
        for rank, receipt in enumerate(receipts):
            if "error" in receipt:
                raise SaveFailed(f"rank {rank} on {self._ranks.nodes[rank]}: {receipt['error']}")
            for record in receipt["files"]:
                files.setdefault(record["path"], {**record, "host": self._ranks.nodes[rank]})
        return list(files.values())

    def _own_part(self, checkpoint: Checkpoint, draft: Draft) -> list[FileRecord]:
        if is_s3(draft.source):  # Hashing would mean a download: the verifier records the digests.
            return []
        if draft.on_nodes:
            return self._hash_on_node(checkpoint.id, draft)
        try:
            paths = _list(draft.source)
        except NotFound:  # This rank wrote nothing, and the writer is not done. Rank 0 looks last.
            return []
        # Each rank of an upload has a staging folder to itself.
        alone = is_s3(checkpoint.uri)
        mine = [
            each for each in paths if alone or owner_of(each, self._ranks.size) == self._ranks.rank
        ]
        return self._secure(checkpoint, draft, mine)

    def _hash_on_node(self, topic: str, draft: Draft) -> list[FileRecord]:
        """A node's first rank hashes all that lies on it, once its neighbours have finished."""
        self._ranks.meet_neighbours(topic, SLOWEST_RANK_SECONDS)
        if not (self._ranks.leads_node and Path(draft.source).exists()):
            return []
        return hash_files(draft.source)

    def _secure(self, checkpoint: Checkpoint, draft: Draft, paths: list[str]) -> list[FileRecord]:
        """Hash these files and, if trainkeep wrote them, flush them to disk."""
        records = hash_files(draft.source, paths, threads=2)
        for path in paths if draft.source != checkpoint.uri else []:
            if is_s3(checkpoint.uri):
                uploads.upload(Path(draft.source, path), checkpoint.uri, path)
            else:
                sync(Path(draft.source, path))
        return records

    def _complete(
        self,
        checkpoint: Checkpoint,
        draft: Draft,
        body: dict[str, Any],
        files: list[dict[str, Any]],
    ) -> None:
        if not draft.on_nodes and not is_s3(draft.source):
            records = [FileRecord.from_dict(each) for each in files]
            hashed = {record.path for record in records}
            rest = [path for path in _list(draft.source) if path not in hashed]
            records += self._secure(checkpoint, draft, rest)
            files = [record.to_dict() for record in sorted(records, key=lambda each: each.path)]
        if files:
            body = {**body, "files": files}
        elif not is_s3(draft.source):
            raise SaveFailed(f"{draft.source} holds no files")
        pending = note_pending_save(self._context, body, checkpoint._saved_at)
        if draft.source != checkpoint.uri:
            publish(checkpoint, Path(draft.source), [FileRecord.from_dict(each) for each in files])
        register(self._context, pending)
        if is_s3(checkpoint.uri):
            uploads.drop_note(self._context, checkpoint.id)
        self.note_registered(checkpoint.id)

    def _add_copy(self, checkpoint: Checkpoint, draft: Draft, copy: str, tier: str) -> None:
        def own_part() -> list[FileRecord]:
            draft.finish_writing()
            return self._hash_on_node(copy, draft) if draft.on_nodes else []

        try:
            files = self.receipts(copy, own_part)
        except Exception as error:
            logger.error("The copy at %s was not registered: %s", draft.source, error)
            return
        if checkpoint.id not in self._registered:
            return
        hosts = {each["path"]: each["host"] for each in files}
        path = route("checkpoints", checkpoint.id, "copies")
        self._context.reporter.send(
            "POST", path, id=copy, uri=draft.source, tier=tier, hosts=hosts or None
        )
        report_shards(self._context, checkpoint.id, copy, files)


def _list(source: str) -> list[str]:
    return [info.path for info in checkpoint_files(open_location(source))]


def publish(checkpoint: Checkpoint, staging: Path, records: list[FileRecord]) -> None:
    """Publish the checkpoint in one step, so that it is either absent or complete."""
    manifest = write_manifest(staging, records, {"id": checkpoint.id, "step": checkpoint.step})
    if is_s3(checkpoint.uri):
        uploads.upload(manifest, checkpoint.uri, MANIFEST_NAME)
        return
    for record in records:
        if not (staging / record.path).exists():
            raise SaveFailed(f"rank 0 cannot see {record.path}: all nodes must share the directory")
    sync(staging)
    staging.rename(checkpoint.uri)
    sync(Path(checkpoint.uri).parent)
