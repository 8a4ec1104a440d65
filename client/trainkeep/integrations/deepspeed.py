"""The session of a loop around a DeepSpeed engine, which Accelerate's plugin may have made."""

import math
import os
from typing import Any

import torch

from trainkeep.distributed import zero
from trainkeep.drill.state import as_list
from trainkeep.errors import TrainkeepError
from trainkeep.integrations.accelerate import bare_optimizers, bare_schedulers, is_prepared
from trainkeep.integrations.accumulation import AccumulatingSession
from trainkeep.integrations.deepspeed_loader import resumable
from trainkeep.integrations.deepspeed_state import EngineState, require_saveable


class DeepSpeedSession(AccumulatingSession):
    """The engine knows its optimizer and its scheduler, so passing them is optional."""

    _state_class = EngineState

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: Any,
        optimizer: Any = None,
        scheduler: Any = None,
        loader: Any = None,
        *,
        scaler: Any = None,
        **options: Any,
    ) -> None:
        self._engine = engine = model
        inner = _own_optimizer(engine, optimizer)
        if options.get("load") is None:
            require_saveable(engine, has_fast_tier=options.get("fast_directory") is not None)
        prepared = next(filter(is_prepared, as_list(optimizer)), None)
        self._gradients = prepared and prepared.gradient_state
        others = [each for each in bare_schedulers(scheduler) if each is not engine.lr_scheduler]
        super().__init__(
            directory,
            engine,
            inner,
            [*as_list(engine.lr_scheduler), *others],
            resumable(loader),
            scaler=_autocast_scaler(engine) if scaler is None else scaler,
            **options,
        )
        self._steps_seen = engine.global_steps
        self._withheld: list[tuple[torch.Tensor, torch.Tensor]] = []
        if self._job.monitor:
            self._hooks.append(inner.register_step_post_hook(self._after_update))

    def _has_scaler(self, scaler: Any) -> bool:
        return bool(self._engine.fp16_enabled()) or super()._has_scaler(scaler)

    def _has_stepped(self) -> bool:
        seen, self._steps_seen = self._steps_seen, self._engine.global_steps
        return bool(seen != self._steps_seen)

    def _is_accumulating(self) -> bool:
        if self._gradients:  # Accelerate counts the micro-batches in the engine's place.
            return not self._gradients.sync_gradients
        return EngineState.pending_micro_batches(self._engine) > 0

    def _grad_norm(self, given: Any) -> Any:
        """The engine's is that of the whole gradient, unscaled and before clipping."""
        # After an update that it skipped, it may still give the norm of the step before.
        if getattr(self._engine.optimizer, "overflow", False):
            return math.inf
        norm = self._engine.get_global_grad_norm()
        return given if norm is None else norm

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if optimizer is self._engine.optimizer:
            super()._before_update(optimizer)
        elif self._job.monitor:  # It sees one group's part of the gradient, already clipped.
            weights = (each for group in optimizer.param_groups for each in group["params"])
            held = [(each, each.grad) for each in weights if each.grad is not None]
            self._job.monitor.before_update(optimizer, measure=False)
            self._withheld = [(each, grad) for each, grad in held if each.grad is None]

    def _after_update(self, *_: Any) -> None:
        """A guard skips an update by taking the gradients away. Offloading reuses their buffers."""
        while self._withheld:
            weight, weight_grad = self._withheld.pop()
            weight.grad = weight_grad


def _own_optimizer(engine: Any, given: Any) -> Any:
    inner = zero.inner_optimizer(engine)
    if not isinstance(inner, torch.optim.Optimizer):
        raise TrainkeepError("This DeepSpeed engine has no optimizer, so it does not train.")
    own = (engine.optimizer, engine.basic_optimizer, engine.client_optimizer, inner)
    if any(each not in own for each in bare_optimizers(given)):
        raise TrainkeepError(
            "The optimizer is not this DeepSpeed engine's. Pass the one that came with the engine, "
            "and any other in extra=."
        )
    return inner


def _autocast_scaler(engine: Any) -> Any:
    """Under `torch_autocast` the engine uses torch's scaler, which it leaves out of its saves."""
    of_zero = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return of_zero or getattr(engine, "torch_autocast_z0_gradscaler", None)
