"""A sharded model and its optimizers, written and read through DCP."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainkeep.api.errors import OnMismatch, ResumeError, SaveFailed
from trainkeep.checkpointing.common_state import weights_mismatch
from trainkeep.checkpointing.flat_optimizers import FlatOptimizers
from trainkeep.checkpointing.peers import Piece
from trainkeep.checkpointing.sharded_optimizers import ShardedOptimizers
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import is_flat_sharded


class Shards:
    """Its methods are collectives."""

    def __init__(self, ranks: Ranks, model: torch.nn.Module, optimizers: Sequence[Any]) -> None:
        self._ranks, self._model = ranks, model
        kind = FlatOptimizers if is_flat_sharded(model) else ShardedOptimizers
        self._optimizers = kind(model, optimizers)
        self._upload_group: Any = None

    def capture(self) -> dict[str, Any]:
        """The live tensors, under the names that torch's `get_state_dict` gives them."""
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        # First, since it has FSDP put back the shards of weights that a forward pass gathered.
        weights = get_model_state_dict(self._model)
        return {"model": weights, "optimizer": self._optimizers.capture()}

    def group_for_uploads(self) -> Any:
        """Their collectives run on another thread, so they cannot share the training's group."""
        self._upload_group = self._upload_group or dist.new_group(backend="gloo")
        return self._upload_group

    def write(self, directory: Path, in_background: bool) -> Any:
        import torch.distributed.checkpoint as dcp

        # The files are synced with all the others, off the training thread.
        writer = dcp.FileSystemWriter(directory, sync_files=False)
        if not in_background:
            try:
                dcp.save(self.capture(), storage_writer=writer)
            except dcp.CheckpointException as error:
                raise SaveFailed(f"the shards could not be written: {cause_of(error)}") from error
            return None
        upload = dcp.async_save(
            self.capture(), storage_writer=writer, process_group=self.group_for_uploads()
        )
        if hasattr(upload, "staging_completion"):
            upload.staging_completion.result()
        return upload

    def read(
        self,
        directory: Path,
        on_mismatch: OnMismatch,
        complete: Callable[[list[Piece]], None] | None,
    ) -> None:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import state_dict as states

        from trainkeep.checkpointing.shard_reader import SafePlanner, ShardReader

        reader = ShardReader(directory, complete)
        self._ranks.on_each(lambda: reader.read_metadata() and None)
        listed = _listing(reader.read_metadata())
        weights, saved = states.get_model_state_dict(self._model), listed.get("model", {})
        self._check_names(weights, saved, on_mismatch)
        retyped = {name for name, each in weights.items() if _is_retyped(each, saved.get(name))}
        shards = {
            "model": {name: each for name, each in weights.items() if name in saved},
            "optimizer": self._optimizers.allocate(listed.get("optimizer", {})),
        }
        try:
            dcp.load(shards, storage_reader=reader, planner=SafePlanner())
        except dcp.CheckpointException as error:
            raise ResumeError(f"Cannot load {directory}: {cause_of(error)}") from error
        weights.update(shards["model"])
        states.set_model_state_dict(self._model, weights)
        self._ranks.on_each(lambda: self._optimizers.check(shards["optimizer"], on_mismatch))
        self._optimizers.restore(shards["optimizer"], retyped)

    def _check_names(
        self,
        weights: dict[str, Any],
        saved: dict[str, Any],
        on_mismatch: OnMismatch,
    ) -> None:
        # In a pipeline, a saved weight may belong to another rank.
        held = self._ranks.highest(*(name in weights for name in saved))
        unexpected = [name for name, is_held in zip(saved, held, strict=True) if not is_held]
        # DCP lists nothing for a layer's extra state that is an empty dictionary.
        missing = [
            name
            for name, each in weights.items()
            if name not in saved and not isinstance(each, dict)
        ]

        def check() -> None:
            if missing or unexpected:
                on_mismatch(weights_mismatch(missing, unexpected))

        self._ranks.on_each(check)


def wait_for_upload(upload: Any) -> None:
    """`async_save` gives a future, or a response in which only `upload_completion` means saved."""
    future: Future[Any] = getattr(upload, "upload_completion", upload)
    try:
        future.result()
    except BaseException as error:  # DCP's CheckpointException is no Exception.
        raise SaveFailed(f"the asynchronous save failed: {error!r}") from error


def cause_of(error: Any) -> str:
    """What failed first in a `CheckpointException`, which no `except Exception` would catch."""
    return next(repr(cause) for cause, _ in error.failures.values())


def _listing(metadata: Any) -> dict[str, Any]:
    """The dictionary that was saved, with DCP's description in place of each value."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(metadata.state_dict_metadata, metadata.planner_data)


def _is_retyped(weight: Any, listed: Any) -> bool:
    is_tensor = hasattr(listed, "properties") and hasattr(weight, "dtype")
    return is_tensor and listed.properties.dtype != weight.dtype
