"""Watches each step: takes readings, shares them among the ranks, and has them judged."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from trainkeep.api.clock import now
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import shard_count
from trainkeep.guards.judging import Guards, Judge, Violation
from trainkeep.guards.meter import (
    COLUMNS,
    COMPUTE,
    DATA_WAIT,
    GRAD_SQUARED,
    HAS_GRAD,
    HAS_LOSS,
    LOSS,
    Clock,
    Reading,
    Window,
    norm_of,
    scalar,
)
from trainkeep.guards.replicas import ReplicaCheck
from trainkeep.guards.telemetry import Telemetry
from trainkeep.guards.violations import Responder

logger = logging.getLogger("trainkeep")

# The flags that ride in an extra row of each window.
_BAD_WEIGHTS, _BAD_DATA, _SAVE_DUE = range(3)
_REMEMBERED_STEPS = 10_000


class Monitor:
    """A window is sealed every few steps and read one step later, when the device is past it."""

    def __init__(
        self,
        ranks: Ranks,
        model: torch.nn.Module,
        limits: Guards,
        judge: Judge,
        responder: Responder,
        telemetry: Telemetry,
        replicas: ReplicaCheck | None,
        is_save_due: Callable[[], bool],
        step: int,
    ) -> None:
        self._ranks = ranks
        self._limits = limits
        self._judge = judge
        self._responder = responder
        self._telemetry = telemetry
        self._replicas = replicas
        self._is_save_due = is_save_due
        self._model = model
        self._weights = [each for each in model.parameters() if each.requires_grad]
        self._shards = shard_count(model, ranks.size)
        self.clock = Clock(self._weights[0].device if self._weights else torch.device("cpu"))
        self._step = step
        self._began_at = now()
        self._ended_at: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_STEPS)
        self._reading = Reading(self.clock.mark())
        self._readings: list[Reading] = []
        self._window: Window | None = None
        self._bad_data: Violation | None = None
        self._backward_ended: Any = None
        self._hook: Any = None
        if ranks.size > 1 and self._weights:
            # The first layer's gradient comes last. From then on this rank waits for the others,
            # and counting that as work would make all ranks look as slow as the slowest.
            self._hook = self._weights[0].register_post_accumulate_grad_hook(self._note_backward)
        self._can_take_norms = True
        self.save_is_due = False

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def restart_clock(self) -> None:
        self._reading.began, self._reading.pauses = self.clock.mark(), []

    def waited_for_data(self, since: Any) -> None:
        self._reading.data_waits.append((since, self.clock.mark()))

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = self.clock.mark()
        try:
            yield
        finally:
            self._reading.pauses.append((start, self.clock.mark()))

    def note_bad_data(self, problem: str) -> None:
        step = self._step + 1
        message = f"A bad batch at step {step} on rank {self._ranks.rank}: {problem}"
        violation = Violation("bad_batch", step, message, step, "dataloader", (self._ranks.rank,))
        self._bad_data = self._bad_data or violation

    def note_grad_norm(self, norm: Any) -> None:
        """The norm of the whole gradient, as clipping returns it."""
        self._reading.grad_norm, self._reading.grad_copies = scalar(norm), self._ranks.size

    def before_update(self, optimizer: Any, *, measure: bool = True, scale: Any = None) -> None:
        """The gradients are complete, times `scale`, and the optimizer is about to use them."""
        if self._backward_ended is not None:
            self._reading.pauses.append((self._backward_ended, self.clock.mark()))
            self._backward_ended = None
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        if self._step + 1 in self._responder.skipped_steps:
            for weight in weights:
                weight.grad = None
            # Count the skipped step anyway, or the verifier would take the optimizer for an older
            # save's.
            for state in getattr(optimizer, "state", {}).values():
                if isinstance(state, dict) and "step" in state:
                    state["step"] += 1
        elif measure and self._reading.grad_norm is None:
            norm = self._norm(each.grad for each in weights if each.grad is not None)
            self._reading.grad_norm = (
                norm if norm is None or scale is None else norm / scale.reshape(())
            )
            self._reading.grad_copies = self._ranks.size / self._shards

    def end_step(self, step: int, loss: Any) -> None:
        reading, self._step = self._reading, step
        reading.step, reading.loss, reading.ended = step, scalar(loss), self.clock.mark()
        if step in self._responder.skipped_steps:
            reading.loss = reading.grad_norm = None
            self._responder.note_skip(step)
        self._reading, self._backward_ended = Reading(reading.ended), None
        self._readings.append(reading)
        self._ended_at.append((step, now()))
        self._telemetry.progress("training", step)
        self._read_window()
        every = self._limits.check_every
        if step % every == 0 or len(self._readings) >= every:
            self._seal_window()
        if self._limits.replicas_every and step % self._limits.replicas_every == 0:
            self._compare_replicas()
        self.restart_clock()

    def catch_up(self) -> None:
        """Judge every step so far, as before a save: an armed job never saves a tripped state."""
        self._read_window()
        if self._readings:
            self._seal_window()
            self._read_window()
        self._compare_replicas()

    def _norm(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor | float | None:
        """Quantized and other tensor subclasses may have no norm. That must not stop the job."""
        if self._can_take_norms:
            try:
                return norm_of(tensors)
            except (RuntimeError, TypeError, AttributeError) as error:
                logger.warning("Gradients and weights are not guarded from now on: %s", error)
                self._can_take_norms = False
        return None

    def _note_backward(self, _: torch.Tensor) -> None:
        self._backward_ended = self.clock.mark()

    def _seal_window(self) -> None:
        # A NaN or Inf in the weights persists, so one check in each window is enough.
        weights = self._norm(each for each in self._model.parameters() if each.requires_grad)
        self._window, self._readings = Window(self._readings, weights, self.clock), []

    def _read_window(self) -> None:
        window, self._window = self._window, None
        if window is None:
            return
        rows, weights_are_finite = window.read()
        flags = np.zeros((1, COLUMNS))
        flags[0, :3] = (not weights_are_finite, bool(self._bad_data), self._is_save_due())
        table = self._ranks.gather_numbers(np.concatenate([rows, flags]))
        rows, flags = table[:, :-1], table[:, -1]
        self.save_is_due = bool(flags[0, _SAVE_DUE])
        if self._ranks.is_first:
            self._telemetry.add(window.steps, rows[:, :, [COMPUTE, DATA_WAIT]])
        violations = list(self._judge_steps(window.steps, rows))
        if flags[:, _BAD_DATA].any():
            violations.append(next(filter(None, self._ranks.gather(self._bad_data))))
            self._bad_data = None
        if not violations and (ranks := np.flatnonzero(flags[:, _BAD_WEIGHTS]).tolist()):
            first, last = window.steps[0], window.steps[-1]
            message = f"The weights hold NaN or Inf after step {last}"
            violations.append(
                Violation("weights_not_finite", last, message, first, ranks=tuple(ranks))
            )
        if violations:
            self._respond(_first_of(violations))

    def _judge_steps(self, steps: list[int], rows: np.ndarray) -> Iterator[Violation]:
        for step, numbers in zip(steps, rows.transpose(1, 2, 0).tolist(), strict=True):
            losses = {
                rank: loss for rank, loss in enumerate(numbers[LOSS]) if numbers[HAS_LOSS][rank]
            }
            norm = math.sqrt(sum(numbers[GRAD_SQUARED])) if any(numbers[HAS_GRAD]) else None
            if violation := self._judge.judge(step, losses, norm):
                yield violation

    def _compare_replicas(self) -> None:
        if self._replicas and (violation := self._replicas.compare(self._step)):
            self._replicas = None  # They will never agree again.
            self._respond(violation)

    def _respond(self, violation: Violation) -> None:
        self._responder.respond(
            violation, self._end_of(violation.step), self._end_of(violation.suspect_from_step)
        )

    def _end_of(self, step: int) -> float:
        """When a step ended, or an earlier time. Its checkpoint was saved after that."""
        known = (moment for each, moment in reversed(self._ended_at) if each <= step)
        return next(known, self._began_at)


def _first_of(violations: Sequence[Violation]) -> Violation:
    """Return the earliest violation; later ones are its effects.

    A spike may span several batches.
    """
    first = min(violations, key=lambda violation: (violation.step, violation.cause != "dataloader"))
    spikes = {violation.step for violation in violations if violation.guard == "loss_spike"}
    length = 1
    while first.guard == "loss_spike" and first.step + length in spikes:
        length += 1
    return replace(first, length=length)
