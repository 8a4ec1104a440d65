"""The parts of a training state, under names that survive wrapping and restarting."""

import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trainkeep.distributed import zero
from trainkeep.drill.digests import settle, start_digest
from trainkeep.drill.record import bytes_digest

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
# Where the schedulers of torch, Megatron and DeepSpeed keep their count.
_POSITIONS = ("last_epoch", "num_steps", "last_batch_iteration")
Named = dict[str, torch.Tensor]


class TrainingState:
    """A live view of a model with its optimizers and schedulers."""

    def __init__(self, model: torch.nn.Module, optimizer: Any = None, scheduler: Any = None):
        self.model = model
        self.optimizers = [stepping_optimizer(each) for each in as_list(optimizer)]
        self.schedulers = as_list(scheduler)

    @property
    def device(self) -> torch.device:
        return next((weight.device for weight in self.model.parameters()), torch.device("cpu"))

    def weights(self) -> Named:
        named: Named = {_plain(name): weight for name, weight in self.model.named_parameters()}
        for index, part in enumerate(zero.master_weights(self.model) if self.optimizers else ()):
            named[f"(master weights {index})"] = part
        known = {id(weight) for weight in named.values()}
        # Layers kept in a plain list are trained, but the model neither lists nor saves them.
        for index, weight in enumerate(self._optimized()):
            if id(weight) not in known:
                named[f"(optimizer parameter {index}, not in the model)"] = weight
        return {name: zero.own_part(weight) for name, weight in named.items()}

    def buffers(self) -> Named:
        return {
            _plain(f"{prefix}.{name}".lstrip(".")): buffer
            for prefix, module in self.model.named_modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        }

    def gradients(self) -> Named:
        """In the order that a backward pass makes them, so the first to differ is the source."""
        weights = reversed(self.weights().items())
        return {name: weight.grad for name, weight in weights if weight.grad is not None}

    def moments(self) -> Named:
        return {
            f"{name}.{key}": torch.as_tensor(value)
            for name, weight in self.weights().items()
            for optimizer in self.optimizers
            for key, value in _own_state(optimizer).get(weight, {}).items()
            if isinstance(value, torch.Tensor | int | float)
        }

    def optimized_names(self) -> list[str]:
        optimized = set(map(id, (*self._optimized(), *zero.master_weights(self.model))))
        return [name for name, weight in self.weights().items() if id(weight) in optimized]

    def learning_rates(self) -> list[Any]:
        return list(self.rates_by_group().values())

    def rates_by_group(self) -> dict[int, Any]:
        groups = (group for each in self.optimizers for group in each.param_groups)
        return {id(each): snapshot(each["lr"]) for each in groups if each.get("lr") is not None}

    def scheduler_positions(self) -> list[int]:
        inner = (getattr(each, "scheduler", each) for each in self.schedulers)
        counts = (next((getattr(e, n) for n in _POSITIONS if hasattr(e, n)), None) for e in inner)
        return [count for count in counts if isinstance(count, int)]

    def generators(self) -> dict[str, str]:
        states = {
            "python": repr(random.getstate()).encode(),
            "torch": bytes(torch.get_rng_state().tolist()),
        }
        if self.device.type == "cuda":
            states["cuda"] = bytes(torch.cuda.get_rng_state(self.device).tolist())
        if numpy_random := sys.modules.get("numpy.random"):
            _, keys, *position = numpy_random.get_state()
            states["numpy"] = keys.tobytes() + repr(position).encode()
        return {name: bytes_digest(state) for name, state in states.items()}

    def layout(self) -> str:
        """How this rank's weights are split: two layouts add floats in different orders."""
        if stage := zero.stage_of(self.model):
            return f"ZeRO-{stage}"
        shapes = sorted(
            f"{name}{tuple(weight.shape)}{getattr(weight, 'placements', '')}"
            f"{getattr(getattr(weight, 'device_mesh', None), 'shape', '')}"
            for name, weight in self.weights().items()
            if hasattr(weight, "placements")
        )
        return f"sharded {bytes_digest(''.join(shapes).encode())[:8]}" if shapes else "plain"

    def _optimized(self) -> Iterator[torch.Tensor]:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                yield from group["params"]


def weight_digests(model: torch.nn.Module) -> dict[str, str]:
    """The digest of each parameter on this rank, with one wait for the device."""
    digests = {name: start_digest(each) for name, each in TrainingState(model).weights().items()}
    settle(digests.values())
    return {name: digest.hex for name, digest in digests.items()}


def snapshot(number: Any) -> Any:
    """Keep a number's present value without waiting for the device that holds it."""
    return number.detach().clone() if isinstance(number, torch.Tensor) else number


def as_list(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, Sequence) else [items]


def stepping_optimizer(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap the optimizer; hooks belong on the one that steps."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _own_state(optimizer: Any) -> Any:
    if hasattr(optimizer, "consolidate_state_dict"):  # ZeroRedundancyOptimizer
        optimizer = getattr(optimizer, "optim", None)
    return getattr(optimizer, "state", {})


def _plain(name: str) -> str:
    parts = [part for part in name.split(".") if part not in _WRAPPERS]
    return ".".join(parts).removeprefix("module.")
