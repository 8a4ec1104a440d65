"""The session of a loop whose objects `accelerator.prepare` returned.

Accelerate's wrappers hold no state of their own, so the objects inside are saved and watched.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.disk import read_record
from trainkeep.api.errors import StateMismatch
from trainkeep.checkpointing.state import STATE_FILE
from trainkeep.drill.state import as_list
from trainkeep.integrations.accumulation import AccumulatingSession


def is_prepared(holder: Any) -> bool:
    """Whether Accelerate has wrapped this optimizer or scheduler."""
    return hasattr(holder, "gradient_state")


def bare_optimizers(optimizer: Any) -> list[Any]:
    return [each.optimizer if is_prepared(each) else each for each in as_list(optimizer)]


def bare_schedulers(scheduler: Any) -> list[Any]:
    return [each.scheduler if is_prepared(each) else each for each in as_list(scheduler)]


class AccelerateSession(AccumulatingSession):
    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: Any,
        scheduler: Any = None,
        loader: Any = None,
        *,
        scaler: Any = None,
        **options: Any,
    ) -> None:
        prepared = next(filter(is_prepared, as_list(optimizer)))
        self._gradients = prepared.gradient_state
        self._counts_processes = any(
            is_prepared(each) and each.step_with_optimizer and not each.split_batches
            for each in as_list(scheduler)
        )
        super().__init__(
            directory,
            model,
            bare_optimizers(optimizer),
            bare_schedulers(scheduler),
            loader,
            scaler=prepared.scaler if scaler is None else scaler,
            **options,
        )

    def _restore(self, path: Path, load: Callable[..., int] | None) -> int:
        facts = read_record(path / STATE_FILE) if self._counts_processes and not load else None
        if facts and (saved := facts["world_size"]) != self._job.ranks.size:
            self._job.not_exact(
                StateMismatch(
                    f"Accelerate steps the scheduler once for each process. It had {saved} and has "
                    f"{self._job.ranks.size}, so the schedule would change its pace."
                )
            )
        return super()._restore(path, load)

    def _has_stepped(self) -> bool:
        return bool(self._gradients.sync_gradients)

    def _is_accumulating(self) -> bool:
        return not self._gradients.sync_gradients
