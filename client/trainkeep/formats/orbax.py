"""Orbax checkpoints: `_METADATA` names the arrays, which lie in the files beside it.

The arrays count as the contents of `_METADATA`. They are read only where tensorstore is installed.
"""

import math
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainkeep.formats.dtypes import item_size
from trainkeep.formats.json_files import load_json
from trainkeep.formats.layout import FileLayout, Malformed, TensorEntry, as_shape
from trainkeep.formats.sources import PIECE, Decoded
from trainkeep.storage import Location, Reader, Unreachable, is_s3

TREE_FILE = "_METADATA"
SAVE_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
STORE_FILE = "manifest.ocdbt"
UNFINISHED_NAME = re.compile(r"\.orbax-checkpoint-tmp(-\d+)?$")
# The store's files have new random names in each save.
DATA_FILE = re.compile(r"(.*/)?d/[0-9a-f]{32}")

_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_SLAB_BYTES = 64 << 20
_DAMAGE = {
    "NOT_FOUND": "missing_shard",
    "OUT_OF_RANGE": "truncated",
    "DATA_LOSS": "bad_header",
    # A chunk whose file is gone is reported just like one that does not decode.
    "FAILED_PRECONDITION": "bad_array",
    "INVALID_ARGUMENT": "bad_array",
}


def is_orbax_file(path: str) -> bool:
    return posixpath.basename(path) in (TREE_FILE, STORE_FILE) or bool(DATA_FILE.fullmatch(path))


def is_tree_file(name: str, head: bytes) -> bool:
    """Zeros under this name are taken for a damaged one."""
    return name == TREE_FILE and (b'"tree_metadata"' in head or not any(head))


def read_save_file(layout: FileLayout, file: Reader) -> None:
    """Whether the save was committed, and which items it has."""
    layout.format = "json"
    content = load_json(file)
    layout.values["orbax_committed"] = int(bool(content.get("commit_timestamp_nsecs")))
    handlers = content.get("item_handlers")
    layout.needs = sorted(handlers) if isinstance(handlers, dict) else []


def read_tree(layout: FileLayout, file: Reader, location: Location) -> None:
    layout.format = "orbax"
    content = load_json(file)
    leaves = content["tree_metadata"].values()
    arrays = [
        ".".join(str(part["key"]) for part in leaf["key_metadata"])
        for leaf in leaves
        if leaf["value_metadata"]["value_type"] in _ARRAY_TYPES
        and not leaf["value_metadata"].get("skip_deserialize")
    ]
    layout.keys = {".".join(name.split(".")[:2]) for name in arrays}
    layout.needs = [STORE_FILE] if content.get("use_ocdbt") and arrays else []
    try:
        store = _Store(layout, location.beside(file.info.path), content)
    except ImportError:
        layout.format = "orbax_unread"
        return
    for name, opening in [(name, store.open(name)) for name in arrays]:
        with layout.noting_problems(name), _translated():
            layout.tensors.append(store.entry(name, opening.result()))


class _Store:
    def __init__(self, layout: FileLayout, directory: Location, metadata: dict[str, Any]) -> None:
        import tensorstore

        self._tensorstore = tensorstore
        self._context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 16 << 20}})
        self._layout, self._directory, self._metadata = layout, directory, metadata
        directory.require_confined()  # tensorstore would follow a link anywhere.
        self._base: dict[str, Any] = {"driver": "file", "path": directory.uri + "/"}
        if is_s3(directory.uri):
            from trainkeep.formats.orbax_s3 import kvstore_for

            self._base = kvstore_for(directory.uri, owner=self)
        is_told = "use_ocdbt" in metadata
        self._is_ocdbt = (
            metadata["use_ocdbt"]
            if is_told
            else any(info.path == STORE_FILE for info in directory.files())
        )

    def open(self, name: str) -> Any:
        """Returns a future, so that many arrays open side by side."""
        base = self._base
        place = {"driver": "ocdbt", "base": base, "path": name}
        spec = {
            "driver": "zarr3" if self._metadata.get("use_zarr3") else "zarr",
            "kvstore": place if self._is_ocdbt else base | {"path": base["path"] + name},
            # Older releases left out the chunks that were all zeros.
            "fill_missing_data_reads": not self._metadata.get(
                "store_array_data_equal_to_fill_value"
            ),
        }
        return self._tensorstore.open(spec, read=True, open=True, context=self._context)

    def entry(self, name: str, array: Any) -> TensorEntry:
        shape, dtype = as_shape(array.shape), array.dtype.name
        length = math.prod(shape) * item_size(dtype)
        source = Decoded(lambda: self._pieces(name, array))
        # Flax's NNX wraps each array in an object with the one field `value`.
        return TensorEntry(name.removesuffix(".value"), dtype, shape, 0, length, source=source)

    def _pieces(self, name: str, array: Any) -> Iterator[bytes]:
        """Damage ends the stream early, and is added to the layout's problems."""
        with self._layout.noting_problems(name), _translated():
            for slab in _slabs(array):
                data = slab.read().result().reshape(-1).view("u1")
                self._directory.pace(len(data))
                for start in range(0, len(data), PIECE):
                    yield data[start : start + PIECE].tobytes()


def _slabs(array: Any) -> Iterator[Any]:
    """Whole rows of chunks, since a chunk can only be decoded whole."""
    if not array.rank or not array.size:
        yield array
        return
    chunk_rows = array.chunk_layout.read_chunk.shape[0]
    row_bytes = math.prod(array.shape[1:]) * item_size(array.dtype.name)
    rows = chunk_rows * max(1, _SLAB_BYTES // (chunk_rows * row_bytes))
    for start in range(0, array.shape[0], rows):
        yield array[start : min(start + rows, array.shape[0])]


@contextmanager
def _translated() -> Iterator[None]:
    """tensorstore raises `ValueError` for everything, with a status as its first word."""
    try:
        yield
    except ValueError as error:
        status, _, detail = str(error).partition(": ")
        detail = detail.partition(" [")[0][-300:]
        if status not in _DAMAGE:
            raise Unreachable(f"tensorstore cannot read the array: {status}: {detail}") from error
        raise Malformed(_DAMAGE[status], f"The array cannot be read: {detail}.") from error
