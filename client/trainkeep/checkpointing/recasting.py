"""Loads a sharded checkpoint into a whole model, and a whole one into a sharded model.

A job that shrinks to one process has nothing to shard over, and may later grow again.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.errors import OnMismatch, StateMismatch
from trainkeep.checkpointing.common_state import weights_mismatch
from trainkeep.checkpointing.optimizer_state import check_groups, load_optimizer, parameters_of
from trainkeep.checkpointing.peers import Piece
from trainkeep.checkpointing.shards import Shards
from trainkeep.checkpointing.torch_files import load_file
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import is_dtensor, is_sharded, unwrap


def read_other_kind(
    ranks: Ranks,
    model: torch.nn.Module,
    optimizers: Sequence[Any],
    directory: Path,
    on_mismatch: OnMismatch,
    complete: Callable[[list[Piece]], None] | None,
) -> None:
    """A collective."""
    ranks.on_each(lambda: _require_recastable(model, optimizers))
    if is_sharded(model):
        ranks.on_each(lambda: _read_whole(unwrap(model), optimizers, directory, on_mismatch))
    else:
        Shards(ranks, model, optimizers).read(directory, on_mismatch, complete)


def _require_recastable(model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
    if is_sharded(model) and not any(map(is_dtensor, model.parameters())):
        raise StateMismatch(
            "The checkpoint holds a whole model, and this one is sharded by FSDP's first version. "
            "Resume with fully_shard, or without sharding."
        )
    if any(hasattr(each, "consolidate_state_dict") for each in optimizers):
        raise StateMismatch(
            "The checkpoint holds a sharded model, which ZeroRedundancyOptimizer cannot take up."
        )


def _read_whole(
    model: torch.nn.Module, optimizers: Sequence[Any], directory: Path, on_mismatch: OnMismatch
) -> None:
    saved, live = load_file(directory / "model.pt"), model.state_dict()
    named = model.named_parameters()
    retyped = {each for name, each in named if saved.get(name, each).dtype != each.dtype}
    for name in saved.keys() & live.keys():
        saved[name] = _shard_of(saved[name], live[name], name)
    missing, unexpected = model.load_state_dict(saved, strict=False)
    if missing or unexpected:
        on_mismatch(weights_mismatch(missing, unexpected))
    for number, optimizer in enumerate(optimizers):
        path = directory / (f"optimizer-{number}.pt" if number else "optimizer.pt")
        if not path.exists():
            on_mismatch(StateMismatch(f"The checkpoint holds no {path.stem} state.", "optimizer"))
            continue
        saved = load_file(path)
        if mismatch := check_groups(optimizer.param_groups, saved["param_groups"]):
            on_mismatch(mismatch)
            continue
        keys = (key for group in saved["param_groups"] for key in group["params"])
        for key, weight in zip(keys, parameters_of(optimizer), strict=True):
            for name, value in (moments := saved["state"].get(key, {})).items():
                moments[name] = _shard_of(value, weight, f"The optimizer's {name}")
        load_optimizer(optimizer, saved, retyped)


def _shard_of(whole: Any, like: Any, name: str) -> Any:
    from torch.distributed.tensor import distribute_tensor

    is_scalar = whole.dim() == 0 if isinstance(whole, torch.Tensor) else _is_plain(whole)
    if not is_dtensor(like) or (is_scalar and like.dim()):
        return whole
    if getattr(whole, "shape", None) != like.shape:
        raise StateMismatch(
            f"{name} was saved whole, and cannot be sharded like a weight of {list(like.shape)}."
        )
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)
