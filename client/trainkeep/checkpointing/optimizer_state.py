"""Loads an optimizer's state as it was saved.

`Optimizer.load_state_dict` casts every tensor to the type of its parameter. That rounds the fp32
master weights and moments of a bf16 model, turns counts into floats, and garbles strings.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from trainkeep.api.errors import StateMismatch
from trainkeep.drill.state import stepping_optimizer


def load_optimizer(
    optimizer: Any, saved: dict[str, Any], retyped: Collection[torch.Tensor] = ()
) -> None:
    with casts_undone(optimizer, retyped):
        optimizer.load_state_dict(saved)


@contextmanager
def casts_undone(optimizer: Any, retyped: Collection[torch.Tensor] = ()) -> Iterator[None]:
    """Within this, `load_state_dict` keeps the saved types, whoever calls it.

    The hooks lie next to torch's own loading, inside whatever a subclass does around it.
    """
    optimizer = stepping_optimizer(optimizer)
    loading: list[tuple[dict[str, Any], list[dict[str, Any]]]] = []

    def before(_: Any, saved: dict[str, Any]) -> None:
        loading.append((saved, optimizer.param_groups))

    def after(_: Any) -> None:
        saved, earlier_groups = loading.pop()
        _undo_casts(optimizer, saved, retyped)
        for earlier, group in zip(earlier_groups, optimizer.param_groups, strict=True):
            for key, value in earlier.items():  # A CUDA graph needs its learning rate on the GPU.
                if isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor):
                    group[key] = group[key].to(value.device)

    with ExitStack() as hooks:
        if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(before))
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(after, prepend=True))
        yield


def _undo_casts(
    optimizer: Any, saved: Mapping[str, Any], retyped: Collection[torch.Tensor] = ()
) -> None:
    """Call after `load_state_dict(saved)`.

    `retyped` are the parameters whose own type has changed since the save: their state follows.
    """
    optimizer, skipped = stepping_optimizer(optimizer), set(map(id, retyped))
    # Such an optimizer may save in a narrower type than it computes in, and count on the cast.
    may_pack = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict or bool(
        getattr(optimizer, "_optimizer_state_dict_post_hooks", None)
    )
    keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
    for key, weight in zip(keys, parameters_of(optimizer), strict=False):
        if key in saved["state"] and weight in optimizer.state and id(weight) not in skipped:
            optimizer.state[weight] = _uncast(
                optimizer.state[weight], saved["state"][key], may_pack
            )


def check_groups(
    live_groups: Sequence[Mapping[str, Any]], saved_groups: Sequence[Mapping[str, Any]]
) -> StateMismatch | None:
    saved = [len(group["params"]) for group in saved_groups]
    live = [len(group["params"]) for group in live_groups]
    return None if saved == live else groups_mismatch(f"groups of {saved} parameters", f"{live}")


def groups_mismatch(saved: str, live: str) -> StateMismatch:
    return StateMismatch(
        f"The optimizer was saved with {saved}, and this one has {live}. To thaw layers during a "
        "run, give them to the optimizer from the start, with requires_grad=False.",
        "optimizer",
    )


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _uncast(live: Any, saved: Any, may_pack: bool) -> Any:
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        is_packed = may_pack and saved.is_floating_point() and saved.itemsize < live.itemsize
        is_cast = live.dtype != saved.dtype and live.shape == saved.shape and not is_packed
        return saved.to(live.device) if is_cast else live
    if isinstance(live, dict) and isinstance(saved, dict):
        for key in (live.keys() & saved.keys()) - {"step"}:  # Fused kernels choose its type.
            live[key] = _uncast(live[key], saved[key], may_pack)
    elif type(live) in (list, tuple) and type(saved) is type(live) and len(saved) == len(live):
        return type(live)(_uncast(*pair, may_pack) for pair in zip(live, saved, strict=True))
    return saved if isinstance(saved, str) else live
