"""One rank's state in host memory, from which a background thread writes it."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.errors import SaveFailed
from trainkeep.checkpointing.shards import cause_of
from trainkeep.drill.digests import local_part
from trainkeep.errors import TrainkeepError

# What a file takes beside its tensors' bytes: for itself, for each tensor and each listed shard.
_BYTES_A_FILE, _BYTES_A_TENSOR, _BYTES_A_SHARD = 32 << 10, 2 << 10, 256


def make_stager() -> Any:
    """torch's stager. It keeps its buffers, so that later saves neither allocate nor pin."""
    try:
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    except ImportError as error:
        raise TrainkeepError("fast_directory needs torch 2.9 or later.") from error
    return DefaultStager(
        StagingOptions(
            use_pinned_memory=torch.cuda.is_initialized(),
            use_shared_memory=False,
            use_async_staging=False,
            # It would wait only for the current device, and the model may be on another.
            use_non_blocking_copy=False,
        )
    )


@dataclass
class Snapshot:
    """It is valid until its stager is used again."""

    files: dict[str, Any]  # What `torch.save` writes, by file name.
    shards: dict[str, Any] | None  # What DCP writes, for a sharded model.
    facts: dict[str, Any] | None  # What rank 0 writes into state.json.
    # The tensors that a witness begins with, where they are to be hashed from this copy.
    witnessed: dict[str, dict[str, torch.Tensor]] | None
    buffer_names: Collection[str]

    def size(self) -> int:
        """An upper estimate of the bytes that this rank will write."""
        tensors = [local_part(each) for _, each in _tensors([self.files, self.shards])]
        storages = {id(stored := each.untyped_storage()): stored for each in tensors}
        overhead = _BYTES_A_FILE * (len(self.files) + 2) + _BYTES_A_TENSOR * len(tensors)
        if self.facts and self.shards:  # DCP's metadata lists every rank's shards.
            overhead += _BYTES_A_SHARD * len(tensors) * self.facts["world_size"]
        return sum(each.nbytes() for each in storages.values()) + overhead

    def first_not_finite(self) -> str | None:
        """The name of a weight or an optimizer state with NaN or Inf. Masks may hold Inf."""
        others = ("rank-", "scheduler", "scaler")
        trained = [v for name, v in self.files.items() if not name.startswith(others)]
        for name, tensor in _tensors([trained, self.shards]):
            part = local_part(tensor)
            is_float = part.is_floating_point() and part.element_size() > 1
            if not (is_float and part.numel()) or name in self.buffer_names:
                continue
            if not all(math.isfinite(end) for end in torch.aminmax(part)):
                return name
        return None

    def write_shards(self, directory: Path, group: Any) -> None:
        """A collective on `group`, which fails on all ranks if it fails on one."""
        import torch.distributed.checkpoint as dcp

        writer = dcp.FileSystemWriter(directory, sync_files=False, per_thread_copy_ahead=0)
        try:
            dcp.save(self.shards, storage_writer=writer, process_group=group)
        except dcp.CheckpointException as error:  # It is no Exception.
            raise SaveFailed(f"the shards could not be written: {cause_of(error)}") from error


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if hasattr(value, "local_shards"):  # FSDP's ShardedTensor.
        yield from ((name, shard.tensor) for shard in value.local_shards())
    elif isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _tensors(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item, name)
