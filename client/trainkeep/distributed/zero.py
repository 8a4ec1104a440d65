"""Where a DeepSpeed engine keeps the weights, and where it waits. This never imports DeepSpeed.

Stages 1 and 2 leave whole weights on each rank, and stage 3 a flat part of each. In all three the
torch optimizer inside steps on this rank's flat part of the master weights, not on the model's.
"""

from typing import Any

import torch
import torch.distributed as dist

_STAGE_3_REDUCTION = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"


def is_engine(model: Any) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(model).__mro__)


def stage_of(model: Any) -> int:
    """0 for a model that ZeRO does not partition."""
    return int(model.zero_optimization_stage()) if is_engine(model) else 0


def is_partitioned(model: torch.nn.Module) -> bool:
    """Whether some engine's ZeRO has taken over this module's weights."""
    marks = ("ds_tensor", "_hp_mapping")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def own_part(weight: torch.Tensor) -> torch.Tensor:
    """What this rank keeps of a weight. Under stage 3 the parameter itself is mostly empty."""
    part = getattr(weight, "ds_tensor", None)
    return weight if part is None else part


def inner_optimizer(engine: Any) -> Any:
    """The torch optimizer that makes the updates."""
    outer = engine.optimizer
    return outer if isinstance(outer, torch.optim.Optimizer) else getattr(outer, "optimizer", None)


def master_weights(model: Any) -> list[torch.Tensor]:
    """This rank's part of the copy that an engine's optimizer updates, if it keeps one."""
    if not is_engine(model) or (inner := inner_optimizer(model)) in (None, model.optimizer):
        return []
    # The optimizer's groups are empty between the steps of stage 3. Within a step, any stage
    # leaves it one group at a time.
    for name in ("fp32_partitioned_groups_flat", "single_partition_of_fp32_groups"):
        if parts := getattr(model.optimizer, name, None):
            return list(parts)
    return [weight for group in inner.param_groups for weight in group["params"]]


def replica_ranks(engine: Any) -> list[int]:
    """The ranks that hold the same weights as this one."""
    if stage_of(engine) == 3:
        return []
    return dist.get_process_group_ranks(engine.data_parallel_group or dist.group.WORLD)


def waiting_methods(model: Any) -> list[tuple[Any, str]]:
    """The methods in which an engine waits for other ranks, each with the object that has it."""
    if not is_engine(model):
        return []
    outer, places = model.optimizer, [(model, "allreduce_gradients")]
    if stage_of(model):
        places += [(outer, name) for name in ("step", "reduce_ipg_grads", _STAGE_3_REDUCTION)]
    if hasattr(outer, "_get_param_coordinator"):
        places.append((outer._get_param_coordinator(), "fetch_sub_module"))
    return [(holder, name) for holder, name in places if hasattr(holder, name)]
