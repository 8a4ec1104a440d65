"""safetensors: a length, a JSON header, then the tensors end to end."""

import json
import math
from typing import Any

from trainkeep.formats.dtypes import FROM_SAFETENSORS, item_size
from trainkeep.formats.layout import (
    FileLayout,
    Malformed,
    TensorEntry,
    as_count,
    as_shape,
    is_layer_name,
)
from trainkeep.formats.sources import Source

_MAX_HEADER = 100_000_000  # The format's own limit.
_SUB_BYTE = ("F4", "F6_E2M3", "F6_E3M2")


def read_safetensors(layout: FileLayout, file: Source, start: int, end: int) -> None:
    header_length = int.from_bytes(file.read(start, 8), "little")
    data_start = start + 8 + header_length
    if header_length > _MAX_HEADER:
        raise Malformed("bad_header", f"It claims a header of {header_length:,} bytes.")
    if data_start > end:
        raise Malformed("truncated", "It ends inside its header.")
    header = _read_header(file, start + 8, header_length)
    for key, value in (header.pop("__metadata__", None) or {}).items():
        if value.isascii() and value.isdigit() and len(value) < 19:
            layout.values[key] = int(value)

    if any(map(is_layer_name, header)):
        layout.models.append("")
    position = data_start
    for name in sorted(header, key=lambda name: header[name][2:]):
        kind, shape, first, last = header.pop(name)
        dtype = FROM_SAFETENSORS.get(kind) or kind.lower()
        if kind not in FROM_SAFETENSORS and kind not in _SUB_BYTE:
            raise Malformed("bad_header", f"The tensor has the unknown type {kind:.40}.", name)
        fits = kind in _SUB_BYTE or last - first == math.prod(shape) * item_size(dtype)
        if data_start + first != position or last < first or not fits:
            raise Malformed("bad_header", "The tensor's byte range does not match its shape.", name)
        if data_start + last > end:
            lacking = data_start + max([last, *(rest[3] for rest in header.values())]) - end
            raise Malformed("truncated", f"Its last {lacking:,} bytes are missing.", name)
        layout.tensors.append(TensorEntry(name, dtype, shape, position, last - first))
        position += last - first
    if position != end:
        raise Malformed("bad_header", f"It has {end - position:,} bytes after its last tensor.")


def _read_header(file: Source, start: int, length: int) -> dict[str, Any]:
    # A wrong length nearly always ends in the data, and is seen without reading that much.
    if not length or file.read(start + length - 1, 1) not in b"} \n\t\r":
        raise Malformed("bad_header", "Its header does not end where its length says.")
    try:
        header = json.loads(file.read(start, length).decode(), object_hook=_compact)
    except ValueError as error:
        raise Malformed("bad_header", f"Its header is not valid ({error!s:.120}).") from error
    for name, entry in header.items():
        if name != "__metadata__" and not isinstance(entry, tuple):
            raise Malformed("bad_header", "The tensor's entry in the header is incomplete.", name)
    return dict(header)


def _compact(entry: dict[str, Any]) -> Any:
    if not isinstance(entry.get("data_offsets"), list):
        return entry
    first, last = map(as_count, entry["data_offsets"])
    return entry["dtype"], as_shape(entry["shape"]), first, last
