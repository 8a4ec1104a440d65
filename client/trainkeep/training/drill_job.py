"""The job of a script that a drill has started."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.errors import StateMismatch
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.mode import DrillRequest
from trainkeep.drill.recorder import Recorder
from trainkeep.training.job import Job, Trainee

logger = logging.getLogger("trainkeep")


class DrillJob(Job):
    """Replays a few steps from a staged copy. It has no server, no spool and no guards."""

    assembly = monitor = saver = weights_from = None

    def __init__(self, drill: DrillRequest, *, exact: bool = True) -> None:
        self.drill, self._exact = drill, exact
        self.ranks = Ranks()
        self.checkpoint = Path(drill.checkpoint)
        self.bases = [Path(each) for each in drill.bases]
        self._recorder: Recorder | None = None

    def not_exact(self, mismatch: StateMismatch) -> None:
        # A drill loads what there is, and its comparison names the rest.
        if self._exact and not mismatch.part:
            raise mismatch
        logger.warning("This resume is not exact. %s", mismatch)

    def note_change(self, part: str, message: str) -> None:
        """Do nothing: a drill's comparison finds the changes."""

    def generators_restored(self, model: torch.nn.Module) -> None:
        """Do nothing: a drill judges the generators by its steps."""

    def begin(self, trainee: Trainee, step: int) -> None:
        self._recorder = Recorder(trainee.model, trainee.optimizers, trainee.schedulers)
        self._recorder.loaded(step)

    def batch(self, batch: Any, epoch: int | None = None) -> None:
        if self._recorder:
            self._recorder.batch(batch)

    def end_step(self, step: int, loss: Any) -> bool:
        if self._recorder:
            self._recorder.step(step, loss)
        return False

    def record_metrics(self, step: int, metrics: Mapping[Any, Any]) -> None:
        """Do nothing: a drill saves no checkpoint."""

    def phase(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def progress(self) -> None:
        """Do nothing: a drill reports no progress."""

    def finish(self) -> None:
        if self._recorder:
            self._recorder.finish()

    def close(self, reason: str | None = None, error: BaseException | None = None) -> None:
        """Nothing to report."""
