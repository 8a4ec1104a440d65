"""The interface between trainkeep and a trainer integration: the plain loop, or a framework.

An integration calls `open_job`, loads the job's `checkpoint`, and calls `begin`. It then shows the
job each batch and step, hands its saves to the job's `saver`, and ends with `finish` and `close`.
It need not know whether the job is a real attempt or a drill.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from trainkeep.api.aliases import Resolved
from trainkeep.api.errors import StateMismatch
from trainkeep.checkpointing.assembly import Assembly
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
    # The training data's loaders. A torch DataLoader's sample indices are compared at a resume.
    loaders: Sequence[Any] = ()
    # Parts that the user chose not to restore, each with the reason: `weights`, `optimizer`,
    # `scheduler`, `rng` or `data`. A difference in one is recorded, and stops no job.
    unrestored: Mapping[str, str] = field(default_factory=dict)


class Job(Protocol):
    """Every rank makes the same calls in the same order."""

    ranks: Ranks
    # What to load before `begin`, and what it builds on, oldest first. None for a new run.
    checkpoint: Path | None
    bases: list[Path]
    # Set where `checkpoint` holds only this node's part of a session's own format.
    assembly: Assembly | None
    # What the alias in `weights_from` named, if the run had no checkpoint of its own.
    weights_from: Resolved | None
    # Set in a drill, which has no `monitor` and no `saver`: it guards and saves nothing.
    drill: DrillRequest | None
    monitor: Monitor | None
    saver: Saver | None
    # The script's `data_version` is not the checkpoint's: its data is meant to differ.
    data_has_changed: bool = False

    def not_exact(self, mismatch: StateMismatch) -> None:
        """While loading, on any rank: a part cannot be restored. Raises unless `exact=False`."""

    def note_change(self, part: str, message: str) -> None:
        """While loading, on any rank: record a difference that is innocent. It stops no job."""

    def generators_restored(self, model: torch.nn.Module) -> None:
        """Call it before anything draws from them, and before the first step ends.

        Without this call the generators are not compared with the saved ones.
        """

    def begin(self, trainee: Trainee, step: int) -> None:
        """The state is restored, and the first step is next.

        After a resume this, `end_step` and `catch_up` raise StateMismatch on all ranks together
        once a difference from the checkpoint's witness is proven.
        """

    def batch(self, batch: Any, epoch: int | None = None) -> None:
        """The batch that is about to be trained on, and its epoch if that is known for certain."""

    def end_step(self, step: int, loss: Any) -> bool:
        """Says whether `save_every` calls for a save now. All ranks get the same answer."""

    def record_metrics(self, step: int, metrics: Mapping[Any, Any]) -> None:
        """Metrics of the weights at this step, for its checkpoints. Rank 0's are recorded."""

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
