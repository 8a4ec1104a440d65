"""The optimizers of a model that is made of DTensors, as DCP stores them.

torch's `get_state_dict` and `set_state_dict` take a real step on an optimizer with no state, and
expect state for just the parameters that need a gradient at the time of loading. Here the
checkpoint says which parameters have state, and saving changes nothing.
"""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trainkeep.api.errors import OnMismatch, StateMismatch
from trainkeep.checkpointing.optimizer_state import (
    groups_mismatch,
    load_optimizer,
    parameters_of,
)
from trainkeep.checkpointing.torch_files import portable
from trainkeep.distributed.sharding import is_dtensor
from trainkeep.drill.state import stepping_optimizer

logger = logging.getLogger("trainkeep")

# Each of their tensors is a scalar or is sharded like its parameter.
_PLAIN = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class ShardedOptimizers:
    """All of them share one "state", by parameter name, and one list of "param_groups"."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        self._model = model
        self._optimizers = list(map(stepping_optimizer, optimizers))
        self._examples: dict[str, Any] = {}  # From `allocate` to `restore`.

    def capture(self) -> dict[str, Any]:
        state, groups = {}, []
        for number, (optimizer, named) in enumerate(self._named()):
            packed = optimizer.state_dict()
            keys = [key for group in packed["param_groups"] for key in group["params"]]
            names = dict(zip(keys, named, strict=True))
            for key, value in packed["state"].items():
                name = names.get(key, f"{_global_prefix(number)}{key}")
                state[name] = _as_shards(value, named.get(name))
            groups += [
                {**group, "params": [names[key] for key in group["params"]]}
                for group in packed["param_groups"]
            ]
        return portable({"state": state, "param_groups": groups}, copy=False)

    def allocate(self, listed: dict[str, Any]) -> dict[str, Any]:
        """Room for what the checkpoint lists of this rank's parameters. DCP loads into it."""
        saved, state = listed.get("state", {}), {}
        for number, (optimizer, named) in enumerate(self._named()):
            stepped = {name: weight for name, weight in named.items() if name in saved}
            tried = {} if type(optimizer) in _PLAIN else _try_step(optimizer, stepped.values())
            optimizer.state.clear()  # So that the device never holds two copies.
            for name, weight in stepped.items():
                example = tried.pop(weight, None)
                state[name] = room_for(saved[name], weight, example)
                self._examples[name] = tree_map_only(torch.Tensor, type, example)
            for name in saved:
                if name.startswith(_global_prefix(number)):
                    state[name] = room_for(saved[name])
        return {"state": state, "param_groups": room_for(listed.get("param_groups", []))}

    def check(self, loaded: dict[str, Any], on_mismatch: OnMismatch) -> None:
        saved = [group["params"] for group in loaded["param_groups"]]
        live = self._names_by_group()
        if live and not saved:
            on_mismatch(StateMismatch("The checkpoint holds no optimizer state.", "optimizer"))
        elif live and len(saved) != len(live):
            on_mismatch(groups_mismatch(f"{len(saved)} parameter groups", str(len(live))))
        elif live:
            # Of a pipeline's stages DCP keeps one's groups, which name none of the others' weights.
            own = set(self._weights())
            for number, (before, now) in enumerate(zip(saved, live, strict=True)):
                if own.intersection(before) and (odd := set(before) ^ set(now)):
                    then = f"{len(before)} parameters in group {number}"
                    on_mismatch(groups_mismatch(then, f"{len(now)}, which differ in {min(odd)}"))

    def restore(self, loaded: dict[str, Any], retyped: Collection[str]) -> None:
        saved, saved_groups = loaded["state"], iter(loaded["param_groups"])
        for number, (optimizer, named) in enumerate(self._named()):
            keys = iter(range(len(named)))
            groups = [
                {**group, **next(saved_groups, {}), "params": [next(keys) for _ in group["params"]]}
                for group in optimizer.param_groups
            ]
            state: dict[Any, Any] = {
                key: _shaped_like(saved.pop(name), self._examples.pop(name))
                for key, name in enumerate(named)
                if name in saved
            }
            prefix = _global_prefix(number)
            state |= {name[len(prefix) :]: saved[name] for name in saved if name.startswith(prefix)}
            changed = [weight for name, weight in named.items() if name in retyped]
            load_optimizer(optimizer, {"state": state, "param_groups": groups}, changed)

    def _weights(self) -> dict[str, torch.Tensor]:
        from torch.distributed.checkpoint.state_dict import _get_fqns

        weights = self._model.named_parameters()
        return {name: each for path, each in weights for name in _get_fqns(self._model, path)}

    def _named(self) -> list[tuple[Any, dict[str, torch.Tensor]]]:
        """Each optimizer, with its parameters in their order."""
        unclaimed = {weight: name for name, weight in self._weights().items()}
        return [
            (
                optimizer,
                {
                    # One that the model does not list, or that an earlier optimizer has too.
                    unclaimed.pop(weight, f"(optimizer {number}, parameter {index})"): weight
                    for index, weight in enumerate(parameters_of(optimizer))
                },
            )
            for number, optimizer in enumerate(self._optimizers)
        ]

    def _names_by_group(self) -> list[list[str]]:
        names = (name for _, named in self._named() for name in named)
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [[next(names) for _ in group["params"]] for group in groups]


def room_for(listed: Any, weight: Any = None, example: Any = None) -> Any:
    """Empty tensors of the listed sizes and types, sharded like `example` or else like `weight`."""
    if isinstance(listed, dict):
        examples = {str(k): v for k, v in example.items()} if isinstance(example, dict) else {}
        return {key: room_for(each, weight, examples.get(key)) for key, each in listed.items()}
    if isinstance(listed, list):
        return [room_for(each, weight, like) for each, like in _paired(listed, example)]
    if not hasattr(listed, "properties"):
        return None  # DCP puts the saved object in its place.
    for like in (_as_shards(example, weight), weight if listed.size else None):
        if isinstance(like, torch.Tensor) and like.shape == listed.size:
            return torch.empty_like(like, dtype=listed.properties.dtype)
    return torch.empty(listed.size, dtype=listed.properties.dtype)


def state_after_step(optimizer: Any, weights: Collection[torch.Tensor]) -> dict[Any, Any]:
    """The state that a first step would make for `weights`. The weights must be loaded afterwards.

    A copy of the optimizer takes the step, so that no hook, scheduler or counter hears of it.
    """
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict))
    vars(twin).pop("step", None)  # A scheduler's wrapper, which steps the original.
    twin._optimizer_step_pre_hooks = twin._optimizer_step_post_hooks = OrderedDict()
    twin.param_groups = [
        {**group, "lr": group["lr"] * 0} if group.get("lr") is not None else dict(group)
        for group in optimizer.param_groups
    ]
    gradients, chosen = {each: each.grad for each in parameters_of(optimizer)}, set(weights)
    try:
        for each in gradients:
            each.grad = torch.zeros_like(each) if each in chosen else None
        if chosen:
            twin.step()
    finally:
        for each, gradient in gradients.items():
            each.grad = gradient
    return twin.state


def _try_step(optimizer: Any, weights: Collection[torch.Tensor]) -> dict[Any, Any]:
    """Only the optimizer knows how it shards a factored moment, or that it keeps local tensors."""
    try:
        return state_after_step(optimizer, weights)
    except Exception as error:  # Its step may need a closure, or a mode.
        logger.debug("%s takes no trial step: %r", type(optimizer).__name__, error)
        return {}


def _as_shards(value: Any, weight: Any) -> Any:
    """DCP takes a plain tensor for the same on all ranks, but one like the local shard is not."""
    if isinstance(value, dict):
        return {key: _as_shards(each, weight) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_shards(each, weight) for each in value]
    is_plain = type(value) is torch.Tensor and value.dim() and is_dtensor(weight)
    if is_plain and value.shape == weight.to_local().shape:
        from torch.distributed.tensor import DTensor

        place = weight.device_mesh, weight.placements
        return DTensor.from_local(value, *place, shape=weight.shape, stride=weight.stride())
    return value


def _shaped_like(loaded: Any, example: Any) -> Any:
    """Undo `_as_shards`, and DCP's turning of keys into strings. `example` has tensors' classes."""
    if isinstance(loaded, dict) and isinstance(example, dict):
        keys = {str(key): key for key in example}
        named = {keys.get(key, key): each for key, each in loaded.items()}
        empty: dict[Any, Any] = {k: {} for k, v in example.items() if isinstance(v, dict) and not v}
        return empty | {key: _shaped_like(each, example.get(key)) for key, each in named.items()}
    if isinstance(loaded, list):
        return [_shaped_like(*pair) for pair in _paired(loaded, example)]
    return loaded.to_local() if is_dtensor(loaded) and example is torch.Tensor else loaded


def _paired(saved: list[Any], example: Any) -> list[tuple[Any, Any]]:
    """A list that has grown since the first step is taken to hold more of its last kind."""
    examples = example if isinstance(example, list) and example else [None]
    return [(each, examples[min(index, len(examples) - 1)]) for index, each in enumerate(saved)]


def _global_prefix(number: int) -> str:
    """For state that belongs to no parameter."""
    return f"(optimizer {number}) "
