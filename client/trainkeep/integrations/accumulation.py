"""A session under a framework that decides by itself which batches end an optimizer step."""

import logging
from collections.abc import Iterator
from typing import Any

from trainkeep.checkpointing.commit import Checkpoint
from trainkeep.errors import TrainkeepError
from trainkeep.guards.meter import scalar
from trainkeep.training.session import Session

logger = logging.getLogger("trainkeep")


class AccumulatingSession(Session):
    """`end_step` may be called after every micro-batch, or only after the last one of a step."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._losses: list[Any] = []
        self._is_drawing = False
        super().__init__(*args, **options)

    def batches(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Any]:
        self._is_drawing = True
        try:
            yield from super().batches(steps=steps, epochs=epochs)
        finally:
            self._is_drawing = False

    def end_step(self, loss: Any = None, *, grad_norm: Any = None) -> None:
        """A step's loss is the mean of those that were passed since the last step."""
        if loss is not None:
            self._losses.append(scalar(loss))
        if self._has_stepped():
            losses, self._losses = self._losses, []
            mean = sum(losses[1:], losses[0]) / len(losses) if losses else None
            super().end_step(mean, grad_norm=self._grad_norm(grad_norm))

    def save(self, *, durable: bool = True) -> Checkpoint:
        is_saved = self._saved is not None and self._saved.step == self.step
        if self._is_accumulating() and not is_saved and self._job.saver:
            if self._is_drawing:
                raise TrainkeepError(
                    f"Step {self.step + 1} has taken only some of its micro-batches, and no "
                    "checkpoint holds gradients. Use save_every=, or save when a step has ended."
                )
            # The data has run out. Refusing would lose all the steps since the last save.
            logger.warning(
                "The last micro-batches have made no update, so the checkpoint of step %d lacks "
                "their gradients.",
                self.step,
            )
        return super().save(durable=durable)

    def _has_stepped(self) -> bool:
        """Whether the last micro-batch ended a step, even one that a loss scaler skipped."""
        raise NotImplementedError

    def _is_accumulating(self) -> bool:
        """Whether there are gradients that no step has used yet."""
        raise NotImplementedError

    def _grad_norm(self, given: Any) -> Any:
        return given
