"""Where witnesses are kept, so that a resume finds one after any kill, and without the server.

The start of a witness, which is the state at the save, is on disk beside the spool before its
checkpoint is registered. Its steps are added when they have been taken.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeep.api.client import RequestRefused, route
from trainkeep.api.disk import read_record, write_record
from trainkeep.api.run_context import PRIVATE_DIRECTORY, RunContext
from trainkeep.checkpointing.commit import SLOWEST_RANK_SECONDS, Committer
from trainkeep.checkpointing.resume_point import ResumePoint
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.record import Record, count_tensors, join_ranks
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import read_manifest
from trainkeep.storage import is_s3
from trainkeep.training.resume_check.epoch_start import join_epoch_starts

logger = logging.getLogger("trainkeep")

_FOLDER = "witnesses"
# Beside those of the checkpoints in the offline index.
_KEPT_FILES = 50
_OPEN_AT_MOST = 16
_REQUEST_SECONDS = 5.0


class NoWitness(TrainkeepError):
    """It says why there is none."""


class WitnessKeeper:
    """Every rank makes one. The work is done on the commit thread, in the order of the saves."""

    def __init__(self, context: RunContext, ranks: Ranks, committer: Committer) -> None:
        self._context, self._ranks, self._committer = context, ranks, committer
        self._saves = 0
        # On rank 0: the starts that wait for their steps, and whether each goes to the server.
        self._open: dict[str, tuple[Record, bool]] = {}

    def started(
        self, checkpoint: str, own: Callable[[], Record | None], *, is_durable: bool
    ) -> None:
        """On every rank, before the checkpoint is committed. `own` gives this rank's record."""
        self._saves += 1
        topic = f"witness-{self._saves}"

        def join() -> None:
            self._ranks.post(topic, own())
            if not self._ranks.is_first:
                return
            records = self._ranks.collect(topic, SLOWEST_RANK_SECONDS)
            if all(records):
                witness = _joined(records)
                if checkpoint in self._open:
                    # A fast save is made durable later, and the script may have drawn since.
                    witness["start"] = self._open[checkpoint][0]
                self._open[checkpoint] = witness["start"], is_durable
                self._open = dict(list(self._open.items())[-_OPEN_AT_MOST:])
                self._keep(checkpoint, witness, is_durable)
                self._forget_old()

        self._in_order(join)

    def completed(self, checkpoint: str, witness: Record) -> None:
        """On rank 0: the steps after the save. The witness's start is the one from `started`."""

        def complete() -> None:
            if witness["steps"] and checkpoint in self._open:
                start, is_durable = self._open[checkpoint]
                self._keep(checkpoint, {**witness, "start": start}, is_durable)

        self._in_order(complete)

    def _in_order(self, chore: Callable[[], None]) -> None:
        def safely() -> None:
            try:
                chore()
            except Exception:
                logger.warning("could not keep the witness of a checkpoint", exc_info=True)

        self._committer.in_order(safely)

    def _keep(self, checkpoint: str, witness: Record, is_durable: bool) -> None:
        try:
            write_record(self._context.home / _FOLDER / f"{checkpoint}.json", {"witness": witness})
        except OSError as error:
            logger.warning("Cannot write in %s: %s", self._context.home, error)
        if is_durable:
            self._committer.send_witness(checkpoint, witness)

    def _forget_old(self) -> None:
        with suppress(OSError, TrainkeepError):
            paths = list((self._context.home / _FOLDER).glob("*.json"))
            if len(paths) > _KEPT_FILES:
                known = {each["id"] for each in self._context.offline_index.read()["lineage"]}
                for path in sorted(paths, key=lambda each: each.stat().st_mtime)[:-_KEPT_FILES]:
                    if path.stem not in known:
                        path.unlink()


def find_witness(context: RunContext, point: ResumePoint) -> Record:
    """From disk, and only failing that from the server. Raises NoWitness."""
    for path in _places(context, point):
        with suppress(OSError, TrainkeepError):
            if found := (read_record(path) or {}).get("witness"):
                return found
    if context.client and point.id:
        client = context.client.with_timeout(_REQUEST_SECONDS)
        try:
            return client.get(route("checkpoints", point.id, "witness"))
        except TrainkeepError as error:
            if not (isinstance(error, RequestRefused) and error.status == 404):
                message = f"The witness is not in {context.home}, and the server did not give it."
                raise NoWitness(f"{message} {error}") from error
    raise NoWitness("The checkpoint has no witness.")


def _places(context: RunContext, point: ResumePoint) -> list[Path]:
    name: Any = point.id
    with suppress(OSError, TrainkeepError):
        if name is None and (manifest := read_manifest(point.uri)):
            name = manifest.metadata.get("id")
    if not (isinstance(name, str) and name.replace("-", "").isalnum()):
        return []
    own = context.home / _FOLDER / f"{name}.json"
    if own.exists() or is_s3(point.uri):
        return [own]
    # The user may have chosen a checkpoint of another run, or in another directory.
    return list(Path(point.uri).parent.glob(f"{PRIVATE_DIRECTORY}/*/{_FOLDER}/{own.name}"))


def _joined(ranks: list[Record]) -> Record:
    witness = {**join_ranks(ranks), "ranks": len(ranks)}
    epoch = join_epoch_starts([each["start"]["resume"]["epoch"] for each in ranks])
    if epoch and (inherited := epoch.pop("inherited")):
        epoch["first"] = inherited
    joined = {"epoch": epoch, "moments": count_tensors(ranks, "optimizer")}
    witness["start"]["resume"] = witness["start"]["resume"] | joined
    return witness
