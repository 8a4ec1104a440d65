"""The limits that training must stay within, and the judgement of each step against them."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from trainkeep.errors import TrainkeepError

_BASELINE_STEPS = 100


@dataclass(frozen=True, kw_only=True)
class Guards:
    """The guards' limits. None switches one off.

    `on_repeat` is what an armed job does when a trip comes again at the same step after a
    rollback: halt until a person has looked, or skip the updates of those steps.
    """

    spike_factor: float | None = 10.0
    max_grad_norm: float | None = 1e4
    min_grad_norm: float | None = 1e-12
    warmup_steps: int = 10
    check_every: int = 10
    replicas_every: int | None = 100
    on_repeat: Literal["halt", "skip"] = "halt"

    def __post_init__(self) -> None:
        if self.on_repeat not in ("halt", "skip"):
            raise TrainkeepError(f"on_repeat must be 'halt' or 'skip', not {self.on_repeat!r}.")
        if self.spike_factor is not None and not self.spike_factor > 1:
            raise TrainkeepError("spike_factor must be above 1, or None.")
        if not 2 <= self.warmup_steps <= _BASELINE_STEPS:
            raise TrainkeepError(f"warmup_steps must be from 2 to {_BASELINE_STEPS}.")
        if self.check_every < 1 or (self.replicas_every is not None and self.replicas_every < 1):
            raise TrainkeepError("check_every and replicas_every must be 1 or more.")


@dataclass(frozen=True)
class Violation:
    """A guard's finding. What was saved at `suspect_from_step` or later is suspect."""

    guard: str
    step: int
    message: str
    suspect_from_step: int
    cause: str = "numerics"
    ranks: tuple[int, ...] = ()
    length: int = 1


class Judge:
    """Sees the same numbers on every rank, and so reaches the same verdict on each."""

    def __init__(self, limits: Guards, *, has_scaler: bool = False) -> None:
        self._limits = limits
        self._has_scaler = has_scaler
        self._losses: deque[float] = deque(maxlen=_BASELINE_STEPS)

    def recent_losses(self) -> list[float]:
        """Kept with each checkpoint, so that the first steps after a resume are guarded too."""
        return list(self._losses)[-max(20, self._limits.warmup_steps) :]

    def recall(self, losses: Sequence[float]) -> None:
        self._losses.extend(losses)

    def judge(
        self, step: int, losses: dict[int, float], grad_norm: float | None
    ) -> Violation | None:
        """Judge one step; `losses` are by rank.

        A step's loss is the first evidence about the weights that the previous step produced.
        """
        broken = tuple(rank for rank, loss in losses.items() if not math.isfinite(loss))
        if broken:
            where = "" if len(broken) == len(losses) else f" on rank {broken[0]}"
            message = f"The loss is {losses[broken[0]]} at step {step}{where}"
            return Violation("loss_not_finite", step, message, step - 1, ranks=broken)
        if losses:
            loss = math.fsum(losses.values()) / len(losses)
            baseline = self._spiked_over(loss)
            self._losses.append(loss)
            if baseline is not None:
                message = f"The loss leapt to {loss:.4g} at step {step}, from about {baseline:.4g}"
                return Violation("loss_spike", step, message, step - 1)
        return None if grad_norm is None else self._judge_gradient(step, grad_norm)

    def _spiked_over(self, loss: float) -> float | None:
        factor = self._limits.spike_factor
        if factor is None or len(self._losses) < self._limits.warmup_steps:
            return None
        median = statistics.median(self._losses)
        if loss - median <= (factor - 1) * abs(median):
            return None
        # A loss that hovers near zero leaps tenfold all the time: it must also beat its own noise.
        jumps = sorted(abs(after - before) for before, after in pairwise(self._losses))
        noise = jumps[(len(jumps) - 1) * 9 // 10]
        return median if noise + abs(median) and loss - median > (factor - 1) * noise else None

    def _judge_gradient(self, step: int, norm: float) -> Violation | None:
        highest, lowest = self._limits.max_grad_norm, self._limits.min_grad_norm
        if not math.isfinite(norm):
            if self._has_scaler:  # It skips that update and lowers its scale.
                return None
            guard, verdict = "gradient_not_finite", ""
        elif highest is not None and norm > highest:
            guard, verdict = "gradient_exploded", f", above {highest:g}"
        elif lowest is not None and norm < lowest:
            guard, verdict = "gradient_vanished", f", below {lowest:g}"
        else:
            return None
        return Violation(
            guard, step, f"The gradient norm is {norm:.4g} at step {step}{verdict}", step - 1
        )
