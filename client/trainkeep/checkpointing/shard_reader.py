"""Reads DCP's shards without running code, also from a directory that lacks other nodes' shards.

DCP's own reader and planner unpickle whatever they find. Importing DCP is slow.
"""

import io
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint._traverse import set_element

from trainkeep.api.errors import ResumeError
from trainkeep.checkpointing.peers import Piece

_IN_METADATA = re.compile(
    r"torch\.distributed\.checkpoint\.metadata:(\w*Metadata|MetadataIndex|StorageMeta"
    r"|TensorProperties|_MEM_FORMAT_ENCODING)|torch\.distributed\.checkpoint\.filesystem:_StorageInfo"
    r"|torch:Size|torch\.serialization:_get_layout|pathlib(\._local)?:(Pure)?PosixPath"
)
# A scheduler may make a learning rate a NumPy number, and a layer's extra state may be a buffer.
_NUMBERS = [np.dtype(each) for each in (np.float64, np.float32, np.int64, np.int32, np.bool_)]
_PLAIN_VALUES = [io.BytesIO, np.dtype, np.float64().__reduce__()[0], *map(type, _NUMBERS)]


class ShardReader(FileSystemReader):
    """Has `complete` fetch the ranges that this rank's load plan reads, before it reads them."""

    def __init__(self, directory: Path, complete: Callable[[list[Piece]], None] | None) -> None:
        super().__init__(directory)
        self._listing = directory / ".metadata"
        self._complete = complete
        self._metadata: Any = None

    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        """It is read once: it lists every rank's shards, and we need it before DCP does."""
        if self._metadata is None:
            with self._listing.open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
        return self._metadata

    def read_data(self, plan: Any, planner: Any) -> Any:
        if self._complete:
            places = (self.storage_data[item.storage_index] for item in plan.items)
            self._complete([Piece(each.relative_path, each.offset, each.length) for each in places])
        return super().read_data(plan, planner)


class SafePlanner(DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        """For whatever is not a tensor."""
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([x for x in _PLAIN_VALUES if x not in allowed]):
            loaded = torch.load(value, weights_only=True)
        set_element(self.original_state_dict, self.mappings[read_item.dest_index.fqn], loaded)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or _IN_METADATA.fullmatch(f"{module}:{name}")):
            raise ResumeError(f"The checkpoint's .metadata would run {module}.{name} if loaded.")
        return super().find_class(module, name)
