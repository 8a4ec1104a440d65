"""What a trainer integration calls around a save."""

import shutil
import time
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from trainkeep.api.background import Background
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing import layout, uploads
from trainkeep.checkpointing.commit import Checkpoint, Committer, Draft
from trainkeep.checkpointing.post_save_sync import PostSaveSync
from trainkeep.checkpointing.rotation import GuardedRotation
from trainkeep.distributed.ranks import Ranks
from trainkeep.storage import is_s3, normalize_uri


class Saver:
    """Registers a real job's checkpoints. Every rank makes the same calls in the same order."""

    def __init__(
        self,
        context: RunContext,
        ranks: Ranks,
        post_save: PostSaveSync,
        scratch: Path,
        on_save: Callable[..., dict[str, Any]],
    ) -> None:
        """`on_save` is told of each save, and returns fields to register with it."""
        self._context, self._ranks = context, ranks
        self._post_save, self._scratch = post_save, scratch
        self.on_save = on_save
        self._ids = ranks.on_first(uuid.uuid4)
        self.committer = Committer(context, ranks, after_commit=post_save.request)
        self._drain: Background | None = None

    @property
    def drain(self) -> Background:
        """The thread that copies from the fast tier to the durable one, while later saves go on."""
        self._drain = self._drain or Background("trainkeep-drain")
        return self._drain

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every save so far has reached its last tier."""
        began = time.monotonic()
        self.committer.wait(timeout)
        if self._drain:
            self._drain.drain(timeout and max(timeout - (time.monotonic() - began), 0))

    def stop(self) -> None:
        self.committer.stop()
        if self._drain:
            self._drain.stop()

    def free_uri(self, directory: str, step: int, checkpoint: str) -> str:
        """A collective: where a checkpoint of our own format will lie."""
        context = self._context
        return self._ranks.on_first(lambda: layout.free_uri(context, directory, step, checkpoint))

    def new_id(self) -> str:
        """Return a new checkpoint id that is the same on every rank, without communication."""
        self._ids = uuid.uuid5(self._ids, "next")
        return str(self._ids)

    def staging(self, directory: str, name: str) -> Path:
        """Where to write a checkpoint of our own format before it is whole."""
        if is_s3(directory):
            return self._scratch / f"{name}-{self._ranks.rank}"
        return layout.staging(directory, self._context) / name

    def discard_unfinished(self, directory: str) -> None:
        """Remove what saves that were cut short have left in staging, or on S3."""
        if self._ranks.is_first and is_s3(directory):
            context, notes = self._context, uploads.unfinished(self._context)
            self._post_save.in_background(lambda: uploads.clean_up(context, directory, notes))
        elif self._ranks.is_first:
            for path in layout.staging(directory, self._context).glob("*"):
                self._post_save.in_background(partial(shutil.rmtree, path, ignore_errors=True))

    def commit(
        self, checkpoint: Checkpoint, draft: Draft, blocking_seconds: float | None, **fields: Any
    ) -> None:
        """The state in memory must still be the one that was saved."""
        fields |= self.on_save(checkpoint)
        self.committer.commit(checkpoint, draft, {"blocking_seconds": blocking_seconds, **fields})

    def before_writing(self, uri: str) -> None:
        """The framework is about to save at a place that it may have used before."""
        self.committer.wait_for(uri)
        if self._post_save.rotation:
            self._post_save.rotation.keep(uri)

    def rotated(self, uri: str) -> None:
        """The trainer has removed a checkpoint, or is about to."""
        if self._ranks.is_first:
            self.committer.in_order(lambda: self._context.reporter.rotated(normalize_uri(uri)))

    def guard_rotation(self, remove: Callable[[str], None], *, last_safe: int) -> bool:
        """Take over the framework's removals. False if there is no registry to ask."""
        if self._context.client and self._ranks.is_first:
            self._post_save.rotation = GuardedRotation(self._context, remove, last_safe=last_safe)
        return self._context.client is not None

    def discard(self, uris: Iterable[str], *, only_these: bool = False) -> None:
        """Delete these once the registry knows of the latest save, unless it needs them."""
        if rotation := self._post_save.rotation:
            rotation.discard(uris, only_these=only_these)
            self.committer.in_order(self._post_save.request)
