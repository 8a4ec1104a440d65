"""The `.distcp` files of a PyTorch distributed checkpoint, read where its metadata says."""

import math

from trainkeep.formats import megatron, torch_save, zips
from trainkeep.formats.dcp_metadata import Extent
from trainkeep.formats.layout import FileLayout, Malformed
from trainkeep.formats.safetensors import read_safetensors
from trainkeep.formats.sources import Source, map_reads
from trainkeep.storage import Reader

# DCP flattens what it saves, so only the customary keys tell where a model begins.
_MODELS = ("model.", "module.", "state_dict.", "app.model.", "state.model.")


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
