"""The job of a script that a drill has started."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.mode import DrillRequest
from trainkeep.drill.recorder import Recorder
from trainkeep.training.job import Job, Trainee


class DrillJob(Job):
    """Replays a few steps from a staged copy. It has no server, no spool and no guards."""

    monitor = saver = None

    def __init__(self, drill: DrillRequest) -> None:
        self.drill = drill
        self.ranks = Ranks()
        self.checkpoint = Path(drill.checkpoint)
        self.bases = [Path(each) for each in drill.bases]
        self._recorder: Recorder | None = None

    def begin(self, trainee: Trainee, step: int) -> None:
        self._recorder = Recorder(trainee.model, trainee.optimizers, trainee.schedulers)
        self._recorder.loaded(step)

    def batch(self, batch: Any) -> None:
        if self._recorder:
            self._recorder.batch(batch)

    def end_step(self, step: int, loss: Any) -> bool:
        if self._recorder:
            self._recorder.step(step, loss)
        return False

    def phase(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def progress(self) -> None:
        """Do nothing: a drill reports no progress."""

    def finish(self) -> None:
        if self._recorder:
            self._recorder.finish()

    def close(self, reason: str | None = None, error: BaseException | None = None) -> None:
        """Nothing to report."""
