"""The `.metadata` of a PyTorch distributed checkpoint, which says where each shard lies.

A large job writes millions of shards. They are kept as rows of integers, since an object for each
would take ten times the memory.
"""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from trainkeep.formats import torch_save
from trainkeep.formats.dtypes import item_size
from trainkeep.formats.layout import FileLayout, Malformed, as_count, as_shape
from trainkeep.formats.unpickler import Unpickler
from trainkeep.storage import Reader

METADATA_NAME = re.compile(r"(__\d+)?\.metadata")
MAX_SHARDS = 12_000_000

_MAX_OPERATIONS = 100 * MAX_SHARDS  # Of the pickle. A shard takes about 65.
_integers = partial(array, "q")

Shape = tuple[int, ...]


class Extent(NamedTuple):
    offset: int
    length: int
    name: str
    is_encoded: bool  # Compressed or encrypted by an extension.
    dtype: str = ""  # Empty for an entry that is no tensor.
    shape: Shape = ()
    corner: Shape = ()
    whole: Shape = ()

    @property
    def is_gathered(self) -> bool:
        """With safetensors as the serialisation, the length is that of the bare data."""
        return bool(self.dtype) and self.length == math.prod(self.shape) * item_size(self.dtype)

    @property
    def shard(self) -> tuple[Shape, Shape] | None:
        return None if self.shape == self.whole else (self.corner, self.whole)


class _Entry(NamedTuple):
    """A tensor. Any other value has no type, and counts as one shard with no dimensions."""

    dtype: str = ""
    whole: Shape = ()
    shard_count: int = 1
    shards: Sequence[int] = ()  # The corner and then the shape of each.

    def shard(self, number: int) -> tuple[Shape, Shape]:
        width = len(self.whole)
        row = tuple(self.shards[2 * width * number : 2 * width * (number + 1)])
        return row[:width], row[width:]


class Metadata:
    """Damage is recorded in `layout.problems`."""

    def __init__(self, file: Reader) -> None:
        self.layout = FileLayout("dcp_metadata")
        self._entries: list[tuple[str, _Entry]] = []
        # By file: the entry's number, the shard's number, the offset, the length, and the encoding.
        self._rows: dict[str, array[int]] = defaultdict(_integers)
        with self.layout.noting_problems():
            items, places = _unpickle(file, self.layout)
            # Without collectives each rank describes only its own shards.
            is_whole = file.info.path.rpartition("/")[2] == ".metadata"
            while items:
                name, item = items.popitem()
                entry = item.state if item.kind == "TensorStorageMetadata" else _Entry()
                if self._add(_text(name), entry, places) < math.prod(entry.whole) and is_whole:
                    message = "The metadata gives no location for a part of this entry."
                    self.layout.problems.append(Malformed("missing_shard", message, name))
            self.layout.needs = sorted(self._rows)

    def extents_in(self, file_name: str) -> list[Extent]:
        extents = []
        for entry_number, number, offset, length, is_encoded in _rows(self._rows.get(file_name), 5):
            name, entry = self._entries[entry_number]
            corner, shape = map(as_shape, entry.shard(number))
            described = (entry.dtype, shape, corner, entry.whole)
            extents.append(Extent(offset, length, name, bool(is_encoded), *described))
        return extents

    def _add(self, name: str, entry: _Entry, places: "_Places") -> int:
        """Note where each shard of an entry lies, and return how many elements they cover."""
        by_corner, covered = places.take(name, len(entry.whole)), 0
        for number in range(entry.shard_count):
            corner, shape = entry.shard(number)
            if place := by_corner.pop(corner, None):
                path, extent = place
                self._rows[path].extend((len(self._entries), number, *extent))
                covered += math.prod(shape)
        self._entries.append((name, entry))
        return covered


class _Places:
    """Takes each location as soon as it is unpickled, so that they never pile up as objects."""

    def __init__(self) -> None:
        self._count = 0
        self._paths: list[str] = []
        self._path_numbers: dict[str, int] = {}
        # By name and number of dimensions: the file, offset, length and encoding, then the corner.
        self._rows: dict[tuple[str, int], array[int]] = defaultdict(_integers)

    def add(self, index: Any, place: Any) -> None:
        if place.kind != "_StorageInfo":
            raise ValueError("the locations of its entries are of an unknown kind")
        self._count += 1
        _check_count(self._count)
        name, corner = _text(index.state["fqn"]), index.state.get("offset") or ()
        state = place.state
        path = _text(state["relative_path"])
        number = self._path_numbers.setdefault(path, len(self._paths))
        if number == len(self._paths):
            self._paths.append(path)
        extent = as_count(state["offset"]), as_count(state["length"])
        is_encoded = bool(state.get("transform_descriptors"))
        self._rows[name, len(corner)].extend((number, *extent, is_encoded, *corner))

    def take(self, name: str, dimensions: int) -> dict[Shape, tuple[str, Shape]]:
        rows = _rows(self._rows.pop((name, dimensions), None), 4 + dimensions)
        return {row[4:]: (self._paths[row[0]], row[1:4]) for row in rows}


def _unpickle(file: Reader, layout: FileLayout) -> tuple[dict[Any, Any], _Places]:
    places, shard_count = _Places(), 0

    def condense_tensor(state: dict[str, Any]) -> _Entry:
        nonlocal shard_count
        shard_count += len(state["chunks"])
        _check_count(shard_count)
        return _tensor_entry(state)

    with torch_save.watched_calls(layout) as calls:
        calls.condensers = {
            "ChunkStorageMetadata": lambda state: (*state["offsets"], *state["sizes"]),
            "TensorStorageMetadata": condense_tensor,
        }
        calls.collectors = {"MetadataIndex": places.add}
        unpickler = Unpickler(file, 0, file.size, calls)
        content = unpickler.load(max_operations=_MAX_OPERATIONS, look_ahead=file.size).state
    if len(content["storage_data"]):
        raise ValueError("the locations of its entries are of an unknown kind")
    return content["state_dict_metadata"], places


def _tensor_entry(state: dict[str, Any]) -> _Entry:
    properties = state["properties"].state
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
    whole, shards = as_shape(state["size"]), _integers()
    for chunk in state["chunks"]:
        if len(chunk.state) != 2 * len(whole) or min(chunk.state, default=0) < 0:
            raise ValueError("a shard does not fit its tensor")
        shards.extend(chunk.state)
    return _Entry(dtype, whole, len(state["chunks"]), shards)


def _rows(numbers: Sequence[int] | None, width: int) -> Iterator[Shape]:
    return zip(*[iter(numbers or ())] * width, strict=True)


def _check_count(shards: int) -> None:
    if shards > MAX_SHARDS:
        raise Malformed("not_inspected", f"It describes over {MAX_SHARDS:,} shards.")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value
