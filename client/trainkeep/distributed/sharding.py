"""How a model's weights are spread over the ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DataParallel, DistributedDataParallel

from trainkeep.distributed import zero


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """The user's own module, so that saved names do not depend on what wraps it."""
    return _layers_of_wrapping(model)[-1]


def is_sharded(model: torch.nn.Module) -> bool:
    return is_flat_sharded(model) or any(is_dtensor(weight) for weight in model.parameters())


def shard_count(model: torch.nn.Module, world_size: int) -> int:
    """How many ranks it takes to hold one whole gradient."""
    if is_flat_sharded(model):
        return getattr(unwrap(model), "world_size", world_size)
    return max((_shards_of(each) for each in model.parameters() if is_dtensor(each)), default=1)


def replicas_of(weight: torch.Tensor, plain_replicas: Sequence[int]) -> tuple[int, ...]:
    """The ranks that should hold the very bits that this rank holds of `weight`."""
    if not is_dtensor(weight):
        return tuple(plain_replicas)
    mesh = weight.device_mesh
    place = zip(weight.placements, mesh.get_coordinate(), strict=True)
    index = tuple(slice(None) if how.is_replicate() else where for how, where in place)
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def data_parallel_group(model: torch.nn.Module) -> tuple[list[int], set[int]]:
    """DDP's or DeepSpeed's ranks, and the ids of the parameters that DDP leaves alone."""
    if zero.is_engine(model):
        return zero.replica_ranks(model), set()
    if (ddp := _ddp_of(model)) is None:
        return [], set()
    weights = ddp.module.named_parameters()
    ignored = {id(weight) for name, weight in weights if name in ddp.parameters_to_ignore}
    return dist.get_process_group_ranks(ddp.process_group), ignored


def first_step_adds_differently(model: torch.nn.Module) -> bool:
    """DDP regroups gradients after its first step, which reorders any sum of three or more."""
    ddp = _ddp_of(model)
    if ddp is None or ddp.process_group.size() < 3:
        return False
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def _ddp_of(model: torch.nn.Module) -> Any:
    layers = _layers_of_wrapping(model)
    return next((each for each in layers if isinstance(each, DistributedDataParallel)), None)


def _layers_of_wrapping(model: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(model, DistributedDataParallel | DataParallel) or zero.is_engine(model):
        return [model, *_layers_of_wrapping(model.module)]
    if "_orig_mod" in model._modules:
        return [model, *_layers_of_wrapping(model._orig_mod)]
    return [model]


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def is_flat_sharded(model: torch.nn.Module) -> bool:
    # By name: importing FSDP takes longer than the rest of this library.
    return any(type(each).__name__ == "FullyShardedDataParallel" for each in model.modules())


def _shards_of(weight: Any) -> int:
    return weight.device_mesh.size() // len(replicas_of(weight, ()))
