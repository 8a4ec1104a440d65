"""The interface between trainkeep and a trainer integration: the plain loop, or a framework.

An integration calls `open_job`, loads the job's `checkpoint`, and calls `begin`. It then shows the
job each batch and step, hands its saves to the job's `saver`, and ends with `finish` and `close`.
It need not know whether the job is a real attempt or a drill.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from trainkeep.checkpointing.saver import Saver
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.mode import DrillRequest
from trainkeep.guards.monitor import Monitor


@dataclass(frozen=True)
class Trainee:
    """What is being trained."""

    model: torch.nn.Module
    optimizers: Sequence[Any]
    schedulers: Sequence[Any]
    has_scaler: bool


class Job(Protocol):
    """Every rank makes the same calls in the same order."""

    ranks: Ranks
    # What to load before `begin`, and what it builds on, oldest first. None for a new run.
    checkpoint: Path | None
    bases: list[Path]
    # Set in a drill, which has no `monitor` and no `saver`: it guards and saves nothing.
    drill: DrillRequest | None
    monitor: Monitor | None
    saver: Saver | None

    def begin(self, trainee: Trainee, step: int) -> None:
        """The state is restored, and the first step is next."""

    def batch(self, batch: Any) -> None:
        """The batch that is about to be trained on."""

    def end_step(self, step: int, loss: Any) -> bool:
        """Says whether `save_every` calls for a save now. All ranks get the same answer."""

    def catch_up(self) -> None:
        """Judge the steps so far. Call it before a save, so that an armed job saves no fault."""
        if self.monitor:
            self.monitor.catch_up()

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Time that is not training, and during which silence is no hang."""

    def progress(self) -> None:
        """A sign of life within a phase."""

    def finish(self) -> None:
        """End training normally. This is a collective."""

    def close(self, reason: str | None = None, error: BaseException | None = None) -> None:
        """Close the job. This is not a collective, so a rank that fails alone can call it."""
