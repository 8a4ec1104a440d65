"""PyTorch distributed checkpoints: `.metadata` says where in the `.distcp` files each shard is."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainkeep.formats import megatron, torch_save, zips
from trainkeep.formats.dtypes import item_size
from trainkeep.formats.layout import FileLayout, Malformed, as_count, as_shape
from trainkeep.formats.safetensors import read_safetensors
from trainkeep.formats.sources import Source, map_reads
from trainkeep.formats.unpickler import Unpickler
from trainkeep.storage import Reader

METADATA_NAME = re.compile(r"(__\d+)?\.metadata")
# DCP flattens what it saves, so only the customary keys tell where a model begins.
_MODELS = ("model.", "module.", "state_dict.", "app.model.", "state.model.")


class Extent(NamedTuple):
    offset: int
    length: int
    name: str
    is_encoded: bool  # Compressed or encrypted by an extension.
    dtype: str = ""  # Empty for an entry that is no tensor.
    shape: tuple[int, ...] = ()
    corner: tuple[int, ...] = ()
    whole: tuple[int, ...] = ()

    @property
    def is_gathered(self) -> bool:
        """With safetensors as the serialisation, the length is that of the bare data."""
        return bool(self.dtype) and self.length == math.prod(self.shape) * item_size(self.dtype)

    @property
    def shard(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        return None if self.shape == self.whole else (self.corner, self.whole)


@dataclass
class Metadata:
    layout: FileLayout = field(default_factory=lambda: FileLayout("dcp_metadata"))
    extents: dict[str, list[Extent]] = field(default_factory=lambda: defaultdict(list))


def read_metadata(file: Reader) -> Metadata:
    metadata = Metadata()
    layout = metadata.layout
    with layout.noting_problems(), torch_save.watched_calls(layout) as calls:
        calls.condensers = {
            "TensorStorageMetadata": _condense_tensor,
            "MetadataIndex": _condense_index,
            "_StorageInfo": _condense_place,
        }
        content = Unpickler(file, 0, file.size, calls).load().state
        # Without collectives each rank describes only its own shards.
        _collect(metadata, content, is_whole=file.info.path.rpartition("/")[2] == ".metadata")
        layout.needs = sorted(metadata.extents)
    return metadata


def _collect(metadata: Metadata, content: dict[str, Any], is_whole: bool) -> None:
    items = content["state_dict_metadata"]
    stored = content["storage_data"]
    content.clear()
    places = {}
    while stored:
        index, place = stored.popitem()
        if (index.kind, place.kind) != ("MetadataIndex", "_StorageInfo"):
            raise ValueError("the locations of its entries are of an unknown kind")
        places[index.state] = place.state
    while items:
        name, item = items.popitem()
        is_tensor = item.kind == "TensorStorageMetadata"
        dtype, whole, *shards = item.state if is_tensor else ("", (), ((), ()))
        covered = 0
        for shape, corner in shards:
            if place := places.pop((name, corner), None):
                path, offset, length, is_encoded = place
                extent = Extent(offset, length, name, is_encoded, dtype, shape, corner, whole)
                metadata.extents[path].append(extent)
                covered += math.prod(shape)
        if is_whole and covered < math.prod(whole):
            message = "The metadata gives no location for a part of this entry."
            metadata.layout.problems.append(Malformed("missing_shard", message, _text(name)))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a name is not text")
    return value


def _condense_tensor(state: dict[str, Any]) -> tuple[Any, ...]:
    properties = state["properties"].state
    dtype = (properties["dtype"] if isinstance(properties, dict) else properties[0]).name
    chunks = [chunk.state for chunk in state["chunks"]]
    shards = ((as_shape(chunk["sizes"]), as_shape(chunk["offsets"])) for chunk in chunks)
    return dtype, as_shape(state["size"]), *shards


def _condense_index(state: dict[str, Any]) -> tuple[Any, ...]:
    return _text(state["fqn"]), as_shape(state.get("offset") or ())


def _condense_place(state: dict[str, Any]) -> tuple[Any, ...]:
    extent = as_count(state["offset"]), as_count(state["length"])
    return _text(state["relative_path"]), *extent, bool(state.get("transform_descriptors"))


def read_data_file(layout: FileLayout, file: Reader, extents: list[Extent]) -> None:
    """Each extent is a `torch.save` archive of its own."""
    extents = sorted(extents)
    whole = [extent for extent in extents if extent.offset + extent.length <= file.size]
    if len(whole) < len(extents):
        needed = max(extent.offset + extent.length for extent in extents)
        message = f"It has {file.size:,} bytes, and the metadata needs {needed:,}."
        layout.problems.append(Malformed("truncated", message, extents[len(whole)].name))

    def read(source: Source, extent: Extent) -> None:
        with layout.noting_problems(extent.name):
            _read_extent(layout, file, source, extent)

    plain = [extent for extent in whole if not extent.is_encoded]
    map_reads(file, [extent for extent in plain if not extent.is_gathered], read)
    if gathered := [extent for extent in plain if extent.is_gathered]:
        _read_gathered(layout, file, gathered)
    layout.models = [m for m in _MODELS if any(extent.name.startswith(m) for extent in extents)]
    layout.tensors.sort(key=lambda tensor: (tensor.offset, tensor.name))
    if any(extent.is_encoded for extent in whole):
        layout.format = "bytes"


def _read_gathered(layout: FileLayout, file: Reader, extents: list[Extent]) -> None:
    """Read the extents that share one safetensors file, which follows the other entries."""
    inner = FileLayout("")
    read_safetensors(inner, file, extents[-1].offset, file.size)
    shards = {extent.name: extent.shard for extent in extents}
    layout.tensors += [tensor._replace(shard=shards.get(tensor.name)) for tensor in inner.tensors]


def _read_extent(layout: FileLayout, file: Reader, source: Source, extent: Extent) -> None:
    start, end = extent.offset, extent.offset + extent.length
    if source.read(start, 4) != zips.MAGIC:
        raise Malformed("bad_header", "The entry does not begin where the metadata says.")
    if extent.name == megatron.COMMON_STATE:
        common = FileLayout("", [], layout.checksums, layout.problems)
        torch_save.read_zip(common, file, (source, start, end))
        megatron.add_common_state(layout, common)
        return
    inner = FileLayout("", [], layout.checksums, layout.problems, layout.values, layout.keys)
    torch_save.read_zip(inner, file, (source, start, end), extent.name)
    if extent.dtype and [tensor.name for tensor in inner.tensors] == [extent.name]:
        tensor = inner.tensors.pop()
        if math.prod(tensor.shape) != math.prod(extent.shape):
            raise Malformed("bad_header", "The shard's shape is not the one in the metadata.")
        if not megatron.is_padding(extent.name, extent.corner, extent.shape):
            inner.tensors.append(tensor._replace(shard=extent.shard))
    layout.tensors.extend(inner.tensors)
