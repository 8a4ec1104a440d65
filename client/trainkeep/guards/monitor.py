"""Watches each step: takes readings, combines them over the ranks, and has them judged."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from trainkeep.api.clock import now
from trainkeep.distributed import zero
from trainkeep.distributed.channel import Pending
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import shard_count
from trainkeep.divergence import Change
from trainkeep.errors import TrainkeepError
from trainkeep.guards.judging import Guards, Judge, Violation
from trainkeep.guards.meter import COMPUTE, Clock, Reading, Window, are_finite, norm_of, scalar
from trainkeep.guards.replicas import ReplicaCheck
from trainkeep.guards.telemetry import Telemetry
from trainkeep.guards.timed_ranks import TimedRanks
from trainkeep.guards.violations import Responder
from trainkeep.guards.waits import Waits
from trainkeep.guards.window_sums import Flags, Shared, pack, unpack

logger = logging.getLogger("trainkeep")

# When each of the last steps ended is remembered, and of the earlier ones every hundredth.
_REMEMBERED_STEPS, _MILESTONE_STEPS = 10_000, 100
_NO_REASON = "The script announced a change of the loss"


class Monitor:
    """A window is sealed every few steps and read one step later, when the device is past it.

    Where the ranks combine it on their devices, it is judged one step after that.
    """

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
        self._rises = responder.rises(step)
        self._telemetry = telemetry
        telemetry.on_beat = lambda: self._rises.listen(self._step)
        self._replicas = replicas
        self._is_save_due = is_save_due
        self._model = model
        self._shards = shard_count(model, ranks.size)
        devices = (each.device for each in model.parameters() if each.requires_grad)
        self.clock = Clock(next(devices, torch.device("cpu")))
        self._step = step
        self._began_at = now()
        self._ended_at: deque[tuple[int, float]] = deque(maxlen=_REMEMBERED_STEPS)
        self._milestones: list[tuple[int, float]] = []
        self._reading = Reading(self.clock.mark())
        self._readings: list[Reading] = []
        self._window: Window | None = None
        self._combining: tuple[list[int], Pending] | None = None
        self._timed = TimedRanks(ranks.rank, ranks.size)
        self._bad_data: Violation | None = None
        # A loss that is still not finite. If it stays so, the stop is its one incident.
        self._undecided: Violation | None = None
        self._reasons: dict[int, str] = {}
        self._waits = Waits(model, self.clock, self._note_pause) if ranks.size > 1 else None
        self._can_take_norms = True
        self.save_is_due = self.fast_save_is_due = False
        self.is_time_for_fast_save: Callable[[], bool] = lambda: False

    def close(self) -> None:
        self._telemetry.on_beat = lambda: None
        self._answer(None)
        if self._waits:
            self._waits.close()

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps for `Judge.restore`. Call `catch_up` first."""
        if steps := self._reading.changing_steps:  # Announced, and not yet begun.
            return {"loss_changing_until": self._step + steps}
        return self._judge.state()

    def restart_clock(self) -> None:
        self._reading.began, self._reading.pauses = self.clock.mark(), []

    def waited_for_data(self, since: Any) -> None:
        self._reading.data_waits.append((since, self.clock.mark()))

    @contextmanager
    def paused(self) -> Iterator[None]:
        start, earlier = self.clock.mark(), len(self._reading.pauses)
        try:
            yield
        finally:
            # In place of the waits within it.
            self._reading.pauses[earlier:] = [(start, self.clock.mark())]

    def expect_loss_change(self, reason: str = "", steps: int = 1) -> None:
        """The script means the loss to change, over `steps` steps from the next one to end."""
        if not isinstance(steps, int) or steps < 1:
            raise TrainkeepError(f"steps must be a whole number, 1 or more, not {steps!r}.")
        self._reading.changing_steps = steps
        self._reasons[self._step + 1] = " ".join(str(reason).split())[:500]

    def note_bad_data(self, problem: str) -> None:
        step = self._step + 1
        message = f"A bad batch at step {step} on rank {self._ranks.rank}: {problem}"
        violation = Violation("bad_batch", step, message, step, "dataloader", (self._ranks.rank,))
        self._bad_data = self._bad_data or violation

    def note_grad_norm(self, norm: Any) -> None:
        """The norm of the whole gradient, as clipping returns it."""
        self._reading.grad_norm, self._reading.grad_copies = scalar(norm), self._ranks.size
        self._reading.is_norm_given = True

    def before_update(self, optimizer: Any, *, measure: bool = True, scale: Any = None) -> None:
        """The gradients are complete, times `scale`, and the optimizer is about to use them."""
        if self._waits:
            self._waits.before_update()
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        if self._step + 1 in self._responder.skipped_steps:
            for weight in weights:
                weight.grad = None
            # Count the skipped step anyway, or the verifier would take the optimizer for an older
            # save's. ZeRO steps once for each group, so only these weights count.
            for state in map(getattr(optimizer, "state", {}).get, weights):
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
        self._reading = Reading(reading.ended)
        if self._waits:
            self._waits.forget()
        self._readings.append(reading)
        self._ended_at.append((step, now()))
        if step % _MILESTONE_STEPS == 0:
            self._milestones.append(self._ended_at[-1])
        self._telemetry.progress("training", step)
        self._read_window(may_wait=not self._ranks.is_behind_device)
        every = self._limits.check_every
        if step % every == 0 or len(self._readings) >= every:
            self._seal_window()
        if self._limits.replicas_every and step % self._limits.replicas_every == 0:
            self._compare_replicas()
        self.restart_clock()

    def catch_up(self) -> None:
        """Judge every step so far, as before a save: a job never saves a state that stops it."""
        self._read_window()
        if self._readings:
            self._seal_window()
            self._read_window()
        self._compare_replicas()

    def _weights(self) -> Iterator[torch.Tensor]:
        return (zero.own_part(each) for each in self._model.parameters() if each.requires_grad)

    def _note_pause(self, start: Any, end: Any) -> None:
        self._reading.pauses.append((start, end))

    def _norm(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor | float | None:
        """Quantized and other tensor subclasses may have no norm. That must not stop the job."""
        if self._can_take_norms:
            try:
                return norm_of(tensors)
            except (RuntimeError, TypeError, AttributeError) as error:
                logger.warning("Gradients and weights are not guarded from now on: %s", error)
                self._can_take_norms = False
        return None

    def _seal_window(self) -> None:
        # A NaN or Inf in the weights persists, so one check in each window is enough.
        weights = self._norm(self._weights())
        self._window, self._readings = Window(self._readings, weights, self.clock), []

    def _read_window(self, *, may_wait: bool = True) -> None:
        self._judge_window()
        window, self._window = self._window, None
        if window is None:
            return
        ranks = self._ranks
        rows, has_finite_norm = window.read()
        is_sound = has_finite_norm or are_finite(self._weights())
        flags = Flags(
            bad_weights=0 if is_sound else ranks.rank + 1,
            good_weights=is_sound,
            bad_data=ranks.rank + 1 if self._bad_data else 0,
            save_is_due=ranks.is_first and self._is_save_due(),
            fast_save_is_due=ranks.is_first and self.is_time_for_fast_save(),
            rise_is_accepted=self._rises.is_accepted,
        )
        own = pack(rows, ranks.rank, flags, self._timed.offer(rows[:, COMPUTE:]))
        self._combining = window.steps, ranks.start_combining(*own)
        if may_wait:
            self._judge_window()

    def _judge_window(self) -> None:
        combining, self._combining = self._combining, None
        if combining is None:
            return
        steps, pending = combining
        shared = unpack(steps, *pending())
        flags, times = shared.flags, self._timed.take(shared.times)
        self.save_is_due = bool(flags.save_is_due)
        self.fast_save_is_due = bool(flags.fast_save_is_due)
        if self._ranks.is_first:
            self._telemetry.add(shared.steps, times)
        if flags.rise_is_accepted:
            self._rises.end("accepted", steps[0])
            self._judge.rebase()
        violations = self._judge_steps(shared)
        if flags.bad_data:
            told = self._ranks.on_one(flags.bad_data - 1, lambda: self._bad_data)
            violations += [told] if told else []
            self._bad_data = None
        if flags.bad_weights:
            violations.append(_bad_weights(steps, flags, violations))
        self._answer(_first_of(violations, armed=self._responder.armed) if violations else None)

    def _answer(self, found: Violation | None) -> None:
        earlier, self._undecided = self._undecided, None
        if earlier and not (found and found.step == earlier.step):
            self._respond(earlier)
        if not found:
            return
        if self._judge.goes_on(found) and not (found.stops or self._responder.armed):
            self._undecided = found
        else:
            self._respond(found)

    def _judge_steps(self, shared: Shared) -> list[Violation]:
        violations: list[Violation] = []
        for numbers, changing in zip(shared.steps, shared.changing, strict=True):
            step = numbers.step
            if changing and self._rises.announce(step, self._reasons.pop(step, "") or _NO_REASON):
                self._judge.expect_change(step, changing)
            for found in self._judge.judge(numbers):
                if isinstance(found, Violation):
                    violations.append(found)
                elif not (violations and self._responder.armed):
                    self._follow(found, step)
        return violations

    def _follow(self, change: Change, step: int) -> None:
        if not self._rises.follow(change, step, self._end_of):
            self._judge.rebase()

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
        remembered = chain(reversed(self._ended_at), reversed(self._milestones))
        return next((moment for each, moment in remembered if each <= step), self._began_at)


def _bad_weights(steps: list[int], flags: Flags, others: Sequence[Violation]) -> Violation:
    """Name the number that first showed it, if there was one: a repeat comes at the same step."""
    signs = [each for each in others if each.guard.endswith("_not_finite")]
    if first := min(signs, key=lambda each: each.step, default=None):
        return replace(first, message=f"{first.message}; the weights hold NaN or Inf", stops=True)
    message = f"The weights hold NaN or Inf after step {steps[-1]}"
    ranks = (flags.bad_weights - 1,) if flags.good_weights else ()
    return Violation("weights_not_finite", steps[-1], message, steps[0], ranks=ranks, stops=True)


def _first_of(violations: Sequence[Violation], *, armed: bool) -> Violation:
    """Return the earliest violation, of those that stop the job if any does.

    Later ones are its effects. A spike may span several batches.
    """
    stopping = [each for each in violations if armed or each.stops] or violations
    first = min(stopping, key=lambda violation: (violation.step, violation.cause != "dataloader"))
    spikes = {violation.step for violation in violations if violation.guard == "loss_spike"}
    length = first.length
    while first.guard == "loss_spike" and first.step + length in spikes:
        length += 1
    return replace(first, length=length, stops=any(each.stops for each in violations))
