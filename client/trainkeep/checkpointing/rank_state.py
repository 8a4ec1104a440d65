"""What each rank saves for itself: generators, data position, buffers and extra objects."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.errors import OnMismatch, StateMismatch
from trainkeep.checkpointing.data_position import DataPosition, restore_position
from trainkeep.checkpointing.freezing import Freezing
from trainkeep.checkpointing.loaders.order import has_state
from trainkeep.checkpointing.resizing import state_for_rank
from trainkeep.checkpointing.rng import capture_rng, restore_rng
from trainkeep.checkpointing.torch_files import load_file, portable
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import is_dtensor, unwrap
from trainkeep.errors import TrainkeepError

logger = logging.getLogger("trainkeep")


def rank_file(rank: int) -> str:
    return f"rank-{rank:05d}.pt"


class RankState:
    def __init__(
        self,
        ranks: Ranks,
        model: torch.nn.Module,
        data: DataPosition | None,
        extra: Mapping[str, Any],
    ) -> None:
        for name, holder in extra.items():
            if not (isinstance(holder, torch.Generator) or has_state(holder)):
                raise TrainkeepError(
                    f"extra[{name!r}] must be a torch.Generator, or have state_dict() and "
                    "load_state_dict()."
                )
        self._ranks, self._model, self._data, self._extra = ranks, model, data, extra
        self._freezing = Freezing(model)

    def capture(self, step: int) -> dict[str, Any]:
        state: dict[str, Any] = {}
        if self._data:
            state["dataloader"] = self._data.state_dict()
            try:
                self._data.check_fit(state["dataloader"], step)
            except StateMismatch as mismatch:
                logger.error("A resume from step %d will be refused: %s", step, mismatch)
        if self._ranks.size > 1:
            # Running statistics differ between ranks, and the model's files have one rank's.
            state["buffers"] = self._statistics()
        state["extra"] = {
            name: holder.get_state() if isinstance(holder, torch.Generator) else holder.state_dict()
            for name, holder in self._extra.items()
        }
        if changes := self._freezing.changes():
            state["requires_grad"] = changes
        return portable({**state, "rng_state": capture_rng(self._model)}, copy=False)

    def read(self, directory: Path, facts: dict[str, Any], on_mismatch: OnMismatch) -> None:
        """A collective."""
        ranks, saved_size = self._ranks, facts["world_size"]

        def load(rank: int) -> dict[str, Any]:
            path = directory / rank_file(rank)
            return load_file(path) if path.exists() else {}

        if saved_size == ranks.size:
            ranks.on_each(lambda: self._restore(load(ranks.rank), facts, on_mismatch))
        else:
            state = state_for_rank(ranks, saved_size, load, self._model, self._extra)
            ranks.on_each(lambda: self._restore(state, facts, on_mismatch))

    def _restore(
        self,
        state: dict[str, Any],
        facts: dict[str, Any],
        on_mismatch: OnMismatch,
    ) -> None:
        restore_position(self._data, state.get("dataloader"), facts, self._ranks.size, on_mismatch)
        self._freezing.repeat(state.get("requires_grad", {}))
        for name, buffer in self._statistics().items():
            buffer.copy_(state.get("buffers", {}).get(name, buffer))
        for name, holder in self._extra.items():
            if name in state.get("per_rank", ()):
                message = f"Each rank saved its own {name!r}, and the number of ranks has changed."
                on_mismatch(StateMismatch(message))
            elif name not in state.get("extra", {}):
                on_mismatch(StateMismatch(f"The checkpoint holds no state for {name!r}."))
            elif isinstance(holder, torch.Generator):
                holder.set_state(state["extra"][name])
            else:
                holder.load_state_dict(state["extra"][name])
        if "rng_state" not in state:
            on_mismatch(StateMismatch("The checkpoint holds no random generator state.", "rng"))
        else:
            restore_rng(state["rng_state"], self._model)

    def _statistics(self) -> dict[str, torch.Tensor]:
        return {
            f"{prefix}.{name}": buffer
            for prefix, module in unwrap(self._model).named_modules()
            if getattr(module, "track_running_stats", False)
            for name, buffer in module.named_buffers(recurse=False)
            if not is_dtensor(buffer)
        }
