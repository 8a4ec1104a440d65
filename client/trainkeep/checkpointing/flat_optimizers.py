"""The optimizers of the first FSDP, whose flat parameters only torch can turn into named shards."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from trainkeep.api.errors import OnMismatch
from trainkeep.checkpointing.optimizer_state import (
    casts_undone,
    check_groups,
    parameters_of,
)
from trainkeep.checkpointing.sharded_optimizers import room_for, state_after_step
from trainkeep.drill.state import stepping_optimizer


class FlatOptimizers:
    """It has the methods of `ShardedOptimizers`, and stores the same."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        self._model = model
        self._optimizers = list(map(stepping_optimizer, optimizers))
        self._live_groups: list[dict[str, Any]] = []

    def capture(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        with _never_stepped(self._optimizers):
            return (
                get_optimizer_state_dict(self._model, self._optimizers) if self._optimizers else {}
            )

    def allocate(self, listed: dict[str, Any]) -> dict[str, Any]:
        saved, names = listed.get("state", {}), self._names()
        for optimizer in self._optimizers:
            stepped = [
                weight
                for weight in parameters_of(optimizer)
                if weight.numel() and names.get(weight, set()) & saved.keys()
            ]
            optimizer.state = state_after_step(optimizer, stepped)
        live = self.capture()
        self._live_groups = live.get("param_groups", [])
        return {
            "state": {name: each for name, each in live.get("state", {}).items() if name in saved},
            "param_groups": room_for(listed.get("param_groups", [])),
        }

    def check(self, loaded: dict[str, Any], on_mismatch: OnMismatch) -> None:
        if self._optimizers and (
            mismatch := check_groups(self._live_groups, loaded["param_groups"])
        ):
            on_mismatch(mismatch)
            loaded["param_groups"] = self._live_groups

    def restore(self, loaded: dict[str, Any], retyped: Collection[str]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        names, groups = self._names(), iter(loaded["param_groups"])
        for optimizer in self._optimizers:
            own = {**loaded, "param_groups": [next(groups) for _ in optimizer.param_groups]}
            flags = {weight: weight.requires_grad for weight in parameters_of(optimizer)}
            changed = [each for each in flags if not names.get(each, set()).isdisjoint(retyped)]
            try:
                for weight in flags:  # torch loads the state of just those that need a gradient.
                    weight.requires_grad_(bool(names.get(weight, set()) & loaded["state"].keys()))
                with _never_stepped([optimizer]), casts_undone(optimizer, changed):
                    set_optimizer_state_dict(self._model, optimizer, own)
            finally:
                for weight, flag in flags.items():
                    weight.requires_grad_(flag)

    def _names(self) -> dict[torch.Tensor, set[str]]:
        from torch.distributed.checkpoint.state_dict import _get_fqns

        weights = self._model.named_parameters()
        return {weight: _get_fqns(self._model, path) for path, weight in weights}


class _NeverEmpty(defaultdict[Any, Any]):
    def __bool__(self) -> bool:
        return True


@contextmanager
def _never_stepped(optimizers: Sequence[Any]) -> Iterator[None]:
    """torch's helpers take a real step on an optimizer whose state is empty."""
    for each in optimizers:
        each.state = each.state or _NeverEmpty(dict)
    try:
        yield
    finally:
        for each in optimizers:
            if isinstance(each.state, _NeverEmpty):
                each.state = defaultdict(dict, each.state)
