"""Finds the time in a step that a rank spends waiting for the others.

Counting it as work would make all ranks look as slow as the slowest.
"""

from collections.abc import Callable
from typing import Any

import torch

from trainkeep.distributed import zero
from trainkeep.guards.meter import Clock

# Where FSDP waits for other ranks. It has no hook around them, so they are wrapped.
_FSDP_BACKWARD = ("post_backward", "finalize_backward")
_FSDP_WAITS = ("wait_for_unshard", *_FSDP_BACKWARD)


class Waits:
    """`note` is given the marks of each wait's start and end."""

    def __init__(
        self, model: torch.nn.Module, clock: Clock, note: Callable[[Any, Any], None]
    ) -> None:
        self._clock, self._note = clock, note
        self._backward_ended: Any = None
        self._is_waiting = False
        self._hook: Any = None
        self._wrapped = zero.waiting_methods(model)
        for group in _fsdp_groups(model):
            # On a GPU the all-gather is only queued there, on a stream of its own.
            names = ("unshard", *_FSDP_WAITS) if group.device.type == "cpu" else _FSDP_WAITS
            self._wrapped += [(group, name) for name in names if hasattr(group, name)]
        for group, name in self._wrapped:
            setattr(group, name, self._timed(getattr(group, name), name in _FSDP_BACKWARD))
        first = next((each for each in model.parameters() if each.requires_grad), None)
        if first is not None and not self._wrapped:
            # The first layer's gradient comes last, and from then on the rank waits.
            self._hook = first.register_post_accumulate_grad_hook(self._note_backward)

    def before_update(self) -> None:
        if self._backward_ended is not None:
            self._note(self._backward_ended, self._clock.mark())
        self.forget()

    def forget(self) -> None:
        self._backward_ended = None

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        for group, name in self._wrapped:
            vars(group).pop(name, None)

    def _note_backward(self, _: torch.Tensor) -> None:
        self._backward_ended = self._clock.mark()

    def _timed(self, method: Callable[..., Any], ends_backward: bool) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._is_waiting or torch.compiler.is_compiling():
                return method(*args, **kwargs)
            self._is_waiting, start = True, self._clock.mark()
            try:
                return method(*args, **kwargs)
            finally:
                self._is_waiting, end = False, self._clock.mark()
                self._note(start, end)
                self._backward_ended = end if ends_backward else None

        return timed


def _fsdp_groups(model: torch.nn.Module) -> list[Any]:
    """The groups of parameters that `fully_shard` gathers together."""
    groups = {}
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()
            own = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            groups.update({id(group): group for group in own if group})
    return list(groups.values())
