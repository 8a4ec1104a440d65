"""What rank 0 asks the registry after each save: known taint, retention and the interval."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from trainkeep.api.background import Background
from trainkeep.api.client import Client, route
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing.rotation import GuardedRotation
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import MANIFEST_NAME, read_manifest
from trainkeep.storage import is_s3, normalize_uri, open_location

logger = logging.getLogger("trainkeep")


class PostSaveSync:
    """Syncs with the registry after a save. Whatever fails is retried after the next save."""

    def __init__(
        self, context: RunContext, directory: str, *, rotate: bool, ask_interval: bool
    ) -> None:
        self._context = context
        self._directory = directory
        self._rotate = rotate
        self._ask_interval = ask_interval
        self._thread = Background("trainkeep-sync")
        self._is_requested = False
        self._stop_by = float("inf")
        self.advised_seconds: float | None = None
        self.rotation: GuardedRotation | None = None

    def request(self) -> None:
        if self._context.client and not self._is_requested:
            client, self._is_requested = self._context.client, True
            self._thread.submit(lambda: self._do_round(client))

    def in_background(self, chore: Callable[[], None]) -> None:
        self._thread.submit(chore)

    def stop(self, timeout: float) -> None:
        self._stop_by = time.monotonic() + timeout
        self._thread.drain(timeout)
        self._thread.stop()

    def _do_round(self, client: Client) -> None:
        run, self._is_requested = self._context.run, False
        if not self._context.reporter.flush(client.timeout):
            # The registry's view is out of date.
            if self.rotation:
                self.rotation.settle_offline()
            return
        try:
            if self._ask_interval:
                self.advised_seconds = client.get(route("runs", run, "interval"))["advised_seconds"]
            self._context.offline_index.learn(client.get("checkpoints/", run=run)["results"])
            if self._rotate:
                for surplus in client.get(route("runs", run, "retention"))["delete"]:
                    self._remove(surplus["id"], normalize_uri(surplus["uri"]))
            self._follow_rotation(client)
        except (TrainkeepError, OSError) as error:
            logger.warning(
                "Could not sync with the registry; trying again after the next save: %s", error
            )
            if self.rotation:
                self.rotation.settle_offline()

    def _follow_rotation(self, client: Client) -> None:
        """An old checkpoint can go as soon as the new one is verified, so wait for that."""
        pause = 0.2
        while self.rotation and self.rotation.settle(client):
            until = time.monotonic() + pause
            while time.monotonic() < until:
                if self._is_requested or time.monotonic() > self._stop_by:
                    return
                time.sleep(0.1)
            pause = min(pause * 1.5, 60)

    def _remove(self, checkpoint: str, uri: str) -> None:
        """Delete a checkpoint's listed files, if this client wrote it in this job's directory."""
        if uri.rpartition("/")[0] != self._directory or not (is_s3(uri) or Path(uri).exists()):
            return
        manifest = read_manifest(uri)
        if manifest is None or manifest.metadata.get("id") != checkpoint:
            return
        self._context.reporter.rotated(uri)
        # The registry may offer this checkpoint until it learns of the deletion, so flush the
        # spool.
        self._context.reporter.flush(30.0)
        try:
            open_location(uri).delete([*(record.path for record in manifest.files), MANIFEST_NAME])
        except (TrainkeepError, OSError):
            # If the files are still intact, the registry must not keep them marked as deleted.
            self._context.reporter.send("POST", route("checkpoints", checkpoint, "verify"))
            raise
