"""Files written by `torch.save`, as a zip archive or in the legacy format, and plain pickles."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainkeep.formats import zips
from trainkeep.formats.dtypes import item_size
from trainkeep.formats.layout import Checksum, FileLayout, Malformed
from trainkeep.formats.pickle_calls import Calls
from trainkeep.formats.pickled_state import StateWalker, place_of
from trainkeep.formats.sources import ReadAhead, Source, inflated, map_reads
from trainkeep.formats.stand_ins import Instance, Storage
from trainkeep.formats.unpickler import Unpickler
from trainkeep.storage import Reader

_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
LEGACY_MAGIC = _LEGACY_NUMBER.to_bytes(10, "little")
LEGACY_MAGIC_IN_PROTOCOL_1 = f"L{_LEGACY_NUMBER}L\n.".encode()

_Places = dict[str, tuple[Source, int, int]]  # By key: the source, the offset and the length.


def read_zip(
    layout: FileLayout,
    file: Reader,
    extent: tuple[Source, int, int] | None = None,
    name: str = "",
) -> None:
    """Read the archive that is the whole file, or the one at `extent` (source, start, end)."""
    source, start, end = extent or (file, 0, file.size)
    places = _locate_records(layout, file, source, start, end)
    if "data.pkl" not in places:
        raise Malformed("bad_header", "The archive has no data.pkl.")
    pickle_source, offset, length = places["data.pkl"]
    if "byteorder" in places:
        order_source, order_offset, _ = places["byteorder"]
        if (source if order_source is file else order_source).read(order_offset, 3) == b"big":
            raise Malformed("not_inspected", "It was saved on a big-endian machine.")
    with watched_calls(layout) as calls:
        # A short pickle is mostly in what was read ahead; its long strings are found by offset.
        near = source if pickle_source is file and length < 2048 else pickle_source
        state = Unpickler(near, offset, offset + length, calls).load()
        _walk(layout, file, state, name, calls, places, "data/")


def read_legacy(layout: FileLayout, file: Reader) -> None:
    with watched_calls(layout) as calls:
        state, places = _read_legacy_stream(file, ReadAhead(file), 0, file.size, calls)
        _walk(layout, file, state, "", calls, places)


def read_pickle(layout: FileLayout, file: Reader) -> None:
    with watched_calls(layout) as calls:
        state = Unpickler(file, 0, file.size, calls).load()
        _walk(layout, file, state, "", calls, {})


@contextmanager
def watched_calls(layout: FileLayout) -> Iterator[Calls]:
    """Report what would run even if the pickle breaks later: it would have run by then."""
    calls = Calls()
    try:
        yield calls
    finally:
        if calls.unsafe:
            names = ", ".join(sorted(calls.unsafe)[:5])
            layout.problems.append(Malformed("unsafe_pickle", f"Loading it would run {names}."))


def _locate_records(
    layout: FileLayout, file: Reader, source: Source, start: int, end: int
) -> _Places:
    records = zips.read_directory(source, start, end)
    if source is file:
        offsets = map_reads(file, records, lambda near, record: zips.data_offset(near, record, end))
    else:
        offsets = [zips.data_offset(source, record, end) for record in records]
    has_crcs = any(record.crc for record in records)  # torch can be told to write none.
    places: _Places = {}
    for record, offset in zip(records, offsets, strict=True):
        key = record.name.decode("utf-8", "replace").partition("/")[2]
        stream = inflated(file, offset, record.stored_length) if record.is_deflated else None
        places[key] = (stream, 0, record.length) if stream else (file, offset, record.length)
        if not has_crcs:
            continue
        # DCP has five small records for each shard: already in memory, and too numerous to keep.
        is_at_hand = source is not file and record.length < 1024 and not stream
        if not is_at_hand or zlib.crc32(source.read(offset, record.length)) != record.crc:
            layout.checksums.append(
                Checksum(places[key][1], record.length, record.crc, key, stream)
            )
    if not places.keys() & {"version", ".data/version"}:
        raise Malformed("bad_header", "The archive has no version record.")
    return places


def _read_legacy_stream(
    source: Source, near: Source, start: int, end: int, calls: Calls
) -> tuple[Any, _Places]:
    """Five pickles (magic, protocol, platform, the object, storage keys), then the storages."""
    unpickler = Unpickler(source, start, end, calls)
    magic, protocol, _, state, keys = (unpickler.load() for _ in range(5))
    if (magic, protocol) != (_LEGACY_NUMBER, 1001):
        raise Malformed("bad_header", "Its first bytes are not those of a torch file.")
    places: _Places = {}
    position = unpickler.position
    for key in keys:
        storage = calls.storages[key if isinstance(key, str) else ""]
        if position + 8 + storage.length > end:
            raise Malformed("truncated", "It ends before the last of its tensors.")
        count = int.from_bytes(near.read(position, 8), "little")
        if count * item_size(storage.dtype) != storage.length:
            raise Malformed("bad_header", "The size before one of its storages is wrong.")
        places[key] = (source, position + 8, storage.length)
        position += 8 + storage.length
    return state, places


def _walk(
    layout: FileLayout,
    file: Reader,
    state: Any,
    name: str,
    calls: Calls,
    places: _Places,
    prefix: str = "",
) -> None:
    def locate(storage: Storage | Instance) -> tuple[Source, int, int, str]:
        if isinstance(storage, Instance):
            return _embedded_storage(storage, calls)
        if prefix + storage.key not in places:
            raise Malformed("missing_tensor", "The tensor's data is not in the file.")
        source, offset, length = places[prefix + storage.key]
        if length < storage.length:
            raise Malformed("truncated", "The tensor's data is cut short.")
        return source, offset, length, storage.dtype

    StateWalker(layout, file, locate).walk(state, name)


def _embedded_storage(call: Instance, calls: Calls) -> tuple[Source, int, int, str]:
    """`pickle.dump` stores each storage as a little legacy file of its own."""
    if call.kind != "_load_from_bytes":
        raise ValueError("a tensor has no storage")
    source, offset, length = place_of(call.args[0])
    storage, places = _read_legacy_stream(source, source, offset, offset + length, calls)
    return (*places[storage.key], storage.dtype)
