"""The limits that training must stay within, and the judgement of each step against them."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from trainkeep.divergence import RISE, Change, LossWatch
from trainkeep.errors import TrainkeepError

_BASELINE_STEPS = 100
_MOST_DRAWN = 1e300
# A loss that is not finite for this many steps in a row will stay so.
_STEPS_NOT_FINITE = 10
# Of a log that shows only some steps, it takes this many lines too.
_LINES_NOT_FINITE = 3
# A batch may have nothing to learn from, as in reinforcement learning, but not this many in a row.
_STEPS_WITHOUT_GRADIENT = 50


@dataclass(frozen=True, kw_only=True)
class Guards:
    """The guards' limits. None switches one off. docs/guards.md describes each.

    `on_repeat` is what a job does when a trip stops it again at the same step after a rollback:
    halt until a person has looked, or skip the updates of those steps.
    """

    divergence_rise: float | None = RISE
    spike_factor: float | None = 10.0
    spike_steps: int = 10
    max_grad_norm: float | None = 1e4
    min_grad_norm: float | None = 1e-12
    warmup_steps: int = 10
    check_every: int = 10
    replicas_every: int | None = 100
    on_repeat: Literal["halt", "skip"] = "halt"

    def __post_init__(self) -> None:
        if self.on_repeat not in ("halt", "skip"):
            raise TrainkeepError(f"on_repeat must be 'halt' or 'skip', not {self.on_repeat!r}.")
        if self.divergence_rise is not None and not self.divergence_rise > 0:
            raise TrainkeepError("divergence_rise must be above 0, such as 0.1 for 10%, or None.")
        if self.spike_factor is not None and not self.spike_factor > 1:
            raise TrainkeepError("spike_factor must be above 1, or None.")
        if not isinstance(self.spike_steps, int) or self.spike_steps < 1:
            raise TrainkeepError("spike_steps must be a whole number, 1 or more.")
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
    # It is no matter of judgement, so it stops a job that is not armed too.
    stops: bool = False


class StepNumbers(NamedTuple):
    """One step of the whole job."""

    step: int
    # The mean over the ranks whose loss is finite.
    loss: float | None = None
    grad_norm: float | None = None
    is_norm_given: bool = True
    # The other ranks: what their loss is, how many they are, and the sum of their numbers.
    bad_loss: float = 0.0
    bad_ranks: int = 0
    bad_rank_sum: int = 0
    # More than 1 in a log that shows only some steps.
    steps_since_last: int = 1

    def for_the_curve(self) -> list[Any]:
        """The step, the loss and the gradient norm, as a heartbeat carries them."""
        return [self.step, _drawn(self.loss), _drawn(self.grad_norm)]


def _drawn(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and abs(value) < _MOST_DRAWN else None


class Judge:
    """Sees the same numbers on every rank, and so reaches the same verdict on each."""

    def __init__(self, limits: Guards, *, has_scaler: bool = False) -> None:
        self._limits = limits
        self._has_scaler = has_scaler
        self._losses: deque[float] = deque(maxlen=_BASELINE_STEPS)
        self._last: tuple[int, float] | None = None
        self._watch = self._new_watch()
        self._changing_until = 0
        # The first step of a row of losses that are not finite, and how many there have been.
        self._bad_since: StepNumbers | None = None
        self._bad_steps = self._bad_losses = 0
        # The steps and losses of a spike that may yet heal. They are no part of the baseline.
        self._spike: list[tuple[int, float]] = []
        self._has_had_gradient = False
        self._steps_without_gradient = 0

    def loss_at(self, step: int) -> float | None:
        """The mean over the ranks, if that was the last step to be judged and it was finite."""
        return self._last[1] if self._last and self._last[0] == step else None

    def recent_losses(self) -> list[float]:
        return list(self._losses)[-max(20, self._limits.warmup_steps) :]

    def recall(self, losses: Sequence[float]) -> None:
        self._losses.extend(losses)

    def state(self) -> dict[str, Any]:
        """Kept with each checkpoint, so that a resume judges as if the job had never stopped."""
        return {
            "recent_losses": self.recent_losses(),
            "loss_watch": self._watch.state(),
            "loss_changing_until": self._changing_until,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.recall(state.get("recent_losses", []))
        self._changing_until = state.get("loss_changing_until", 0)
        # A rise that the checkpoint was saved in is found again, since this attempt must answer it.
        self._watch = self._new_watch(**state.get("loss_watch", {}) | {"has_diverged": False})

    def expect_change(self, step: int, steps: int) -> None:
        """The loss may do anything over `steps` steps from `step`. The last begins a baseline."""
        self._changing_until = max(self._changing_until, step + steps - 1)
        self._losses.clear()
        self._spike.clear()
        self._watch = self._new_watch()

    def rebase(self) -> None:
        self._watch.rebase()

    def judge(self, numbers: StepNumbers) -> Iterator[Violation | Change]:
        """A step's loss is the first evidence about the weights that the previous step produced."""
        step, loss = numbers.step, numbers.loss
        violation = self._judge_finiteness(numbers)
        change = None
        if loss is not None and not numbers.bad_ranks:
            self._last = step, loss
        if loss is not None and step >= self._changing_until:
            spike = self._judge_spike(step, loss)
            violation = violation or spike
            if self._limits.divergence_rise is not None:
                change = self._watch.add(step, loss)
        yield from filter(None, (violation or self._judge_gradient(numbers), change))

    def goes_on(self, violation: Violation) -> bool:
        """Whether it is about a loss that has not been finite again since."""
        since = self._bad_since
        return violation.guard == "loss_not_finite" and bool(since and since.step == violation.step)

    def _new_watch(self, **state: Any) -> LossWatch:
        return LossWatch(self._limits.divergence_rise or RISE, **state)

    def _judge_finiteness(self, numbers: StepNumbers) -> Violation | None:
        if not numbers.bad_ranks:
            if numbers.loss is not None:
                self._bad_since = None
            return None
        # Among many ranks, some other one may have an empty batch at every step.
        first = self._bad_since
        who = (numbers.bad_ranks, numbers.bad_rank_sum)
        is_same = first and (numbers.loss is None or (first.bad_ranks, first.bad_rank_sum) == who)
        if first is None or not is_same:
            first, self._bad_steps, self._bad_losses = numbers, 0, 0
        self._bad_steps += numbers.steps_since_last if self._bad_losses else 1
        self._bad_since, self._bad_losses = first, self._bad_losses + 1
        ranks = (first.bad_rank_sum,) if first.bad_ranks == 1 else ()
        message = f"The loss is {first.bad_loss} at step {first.step}"
        if first.loss is not None:
            message += f" on rank {ranks[0]}" if ranks else f" on {first.bad_ranks} ranks"
        if stays := self._bad_steps >= _STEPS_NOT_FINITE and self._bad_losses >= _LINES_NOT_FINITE:
            message += f", and has not been finite for {self._bad_steps} steps"
        found = ("loss_not_finite", first.step, message, first.step - 1)
        return Violation(*found, ranks=ranks, length=self._bad_steps, stops=stays)

    def _judge_spike(self, step: int, loss: float) -> Violation | None:
        baseline = self._spiked_over(loss)
        if baseline is None:
            self._losses.append(loss)
            self._spike.clear()
            return None
        self._spike.append((step, loss))
        if len(self._spike) < self._limits.spike_steps:
            return None
        spike, self._spike = self._spike, []
        self._losses.extend(each for _, each in spike)
        first, height = spike[0]
        message = f"The loss leapt to {height:.4g} at step {first}, from about {baseline:.4g}"
        if step > first:
            message += f", and had not come back by step {step}"
        return Violation("loss_spike", first, message, first - 1, length=step - first + 1)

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

    def _judge_gradient(self, numbers: StepNumbers) -> Violation | None:
        step, norm = numbers.step, numbers.grad_norm
        # Some trainers give 0 for a norm that they do not compute.
        if norm is None or (norm == 0 and numbers.is_norm_given and not self._has_had_gradient):
            return None
        self._has_had_gradient = True
        highest, lowest = self._limits.max_grad_norm, self._limits.min_grad_norm
        is_low = lowest is not None and norm < lowest
        self._steps_without_gradient = self._steps_without_gradient + 1 if is_low else 0
        message = f"The gradient norm is {norm:.4g} at step {step}"
        # A scaler skips such an update, and lowers its scale.
        if not math.isfinite(norm) and not self._has_scaler:
            return Violation("gradient_not_finite", step, message, step - 1)
        if highest is not None and highest < norm < math.inf:
            return Violation("gradient_exploded", step, f"{message}, above {highest:g}", step - 1)
        if (count := self._steps_without_gradient) >= _STEPS_WITHOUT_GRADIENT:
            message += f", and has been below {lowest:g} for {count} steps"
            return Violation("gradient_vanished", step, message, step - count)
        return None
