"""The objects that are the same on every rank, each in a file that rank 0 writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.errors import OnMismatch, StateMismatch
from trainkeep.checkpointing.optimizer_state import check_groups, load_optimizer
from trainkeep.checkpointing.torch_files import load_file, portable


class CommonState:
    """A sharded model and its optimizers are left out."""

    def __init__(
        self,
        model: torch.nn.Module | None,
        optimizers: Sequence[Any],
        schedulers: Sequence[Any],
        scaler: Any,
    ) -> None:
        self._holders: dict[str, Any] = {} if model is None else {"model": model}
        self._holders |= _numbered("optimizer", optimizers) | _numbered("scheduler", schedulers)
        if scaler is not None and scaler.is_enabled():
            self._holders["scaler"] = scaler

    def capture(self, *, copy: bool) -> dict[str, Any]:
        """What to write, by file name."""
        return {
            f"{name}.pt": portable(holder.state_dict(), copy=copy)
            for name, holder in self._holders.items()
        }

    def read(self, directory: Path, on_mismatch: OnMismatch) -> None:
        retyped: set[torch.Tensor] = set()
        for name, holder in self._holders.items():
            path, kind = directory / f"{name}.pt", name.partition("-")[0]
            if not path.exists():
                part = {"model": "weights", "scaler": "optimizer"}.get(kind, kind)
                on_mismatch(StateMismatch(f"The checkpoint holds no {name} state.", part))
            elif kind == "model":
                retyped = _read_weights(holder, path, on_mismatch)
            elif kind == "optimizer":
                _read_optimizer(holder, path, retyped, on_mismatch)
            elif kind == "scheduler":
                _read_scheduler(holder, path, on_mismatch)
            else:
                holder.load_state_dict(load_file(path))


def weights_mismatch(missing: Sequence[str], unexpected: Sequence[str]) -> StateMismatch:
    message = f"Not in the checkpoint: {list(missing)}. Not in the model: {list(unexpected)}."
    return StateMismatch(f"The weights do not fit. {message}", "weights")


def _read_weights(model: torch.nn.Module, path: Path, on_mismatch: OnMismatch) -> set[torch.Tensor]:
    """Return the parameters that were saved in another type than they have now."""
    saved = load_file(path)
    missing, unexpected = model.load_state_dict(saved, strict=False)
    if missing or unexpected:
        on_mismatch(weights_mismatch(missing, unexpected))
    return {
        each for name, each in model.named_parameters() if saved.get(name, each).dtype != each.dtype
    }


def _read_optimizer(
    optimizer: Any,
    path: Path,
    retyped: set[torch.Tensor],
    on_mismatch: OnMismatch,
) -> None:
    saved = load_file(path)
    groups = saved.get("param_groups")
    if groups is not None and (mismatch := check_groups(optimizer.param_groups, groups)):
        on_mismatch(mismatch)
    else:
        load_optimizer(optimizer, saved, retyped)


def _read_scheduler(scheduler: Any, path: Path, on_mismatch: OnMismatch) -> None:
    saved = load_file(path)
    try:
        scheduler.load_state_dict(saved)
    except (KeyError, IndexError) as error:
        message = f"The saved scheduler does not fit this {type(scheduler).__name__}: {error!r}."
        on_mismatch(StateMismatch(message, "scheduler"))


def _numbered(name: str, holders: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}-{index}" if index else name: each for index, each in enumerate(holders)}
