"""Gives the metrics of a step to the checkpoints of that step, whichever of them comes first."""

from collections.abc import Callable, Mapping
from typing import Any

from trainkeep.api.metrics import MAX_METRICS, sendable

Metrics = dict[str, float | None]


class StepMetrics:
    """Metrics of any other step describe other weights, so they are dropped."""

    def __init__(self, send: Callable[[str, Metrics], None]) -> None:
        """`send` adds metrics to a checkpoint that has been saved already."""
        self._send = send
        self._step: int | None = None
        self._metrics: Metrics = {}
        self._checkpoints: set[str] = set()

    def record(self, step: int, metrics: Mapping[Any, Any]) -> None:
        self._move_to(step)
        given = sendable(metrics)
        self._metrics |= given
        for checkpoint in self._checkpoints if given else ():
            self._send(checkpoint, given)

    def for_save(self, step: int, checkpoint: str, loss: float | None) -> Metrics:
        self._move_to(step)
        self._checkpoints.add(checkpoint)
        known = list((sendable({"loss": loss}) | self._metrics).items())
        return {name: value for name, value in known[:MAX_METRICS] if value is not None}

    def _move_to(self, step: int) -> None:
        if step != self._step:
            self._step, self._metrics, self._checkpoints = step, {}, set()
