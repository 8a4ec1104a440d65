"""Time and memory for reading the metadata of very large distributed checkpoints.

    python -m benchmarks.verify_dcp_metadata [SHARDS ... | --whole]

Torch needs over 10 GB to pickle ten million shards, so the pickle is written out here, as torch
lays it out. The benchmark also checks that torch reads a small one correctly.
"""

import argparse
import io
import json
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainkeep.formats.detect import LayoutReader
from trainkeep.storage import open_location

RANKS = 4000
ROWS, COLUMNS, SHARD_BYTES = 2, 8192, 67_000
DCP = "torch.distributed.checkpoint"
BATCH = 1000  # Pickle hands over the items of a container this many at a time.


class Writer:
    """Pickle protocol 4, with a memo entry for each object, as Python makes."""

    def __init__(self):
        self.count, self.lookups = 0, {}

    def memoized(self, code):
        self.count += 1
        return code + b"\x94"

    def shared(self, key, make):
        if key in self.lookups:
            return self.lookups[key]
        code, index = make(), self.count - 1
        self.lookups[key] = b"h%c" % index if index < 256 else b"j" + struct.pack("<I", index)
        return code

    def text(self, text):
        return self.memoized(b"\x8c%c%s" % (len(text), text.encode()))

    def word(self, text):
        return self.shared(text, lambda: self.text(text))

    def name(self, module, name):
        return self.shared(
            (module, name), lambda: self.memoized(self.word(module) + self.text(name) + b"\x93")
        )

    def size(self, *numbers):
        maker = self.name("torch", "Size")
        self.count += 3
        return maker + b"".join(map(number, numbers)) + b"\x86\x94\x85\x94R\x94"

    def new(self, module, name):
        return self.memoized(self.name(f"{DCP}.{module}", name) + b")\x81")

    def begin(self, module, name):
        """Its fields follow, and then `ub`."""
        return self.memoized(self.new(module, name) + b"}") + b"("


def number(value):
    if value < 256:
        return b"K%c" % value
    return b"M" + struct.pack("<H", value) if value < 65536 else b"J" + struct.pack("<i", value)


def tensor_name(index):
    return f"optimizer.state.layers.{index}.feed_forward.up_proj.weight.exp_avg"


def pickled(tensors, ranks, columns, shard_bytes):
    w = Writer()
    yield b"\x80\x04" + w.begin("metadata", "Metadata") + w.word("state_dict_metadata")
    yield w.memoized(b"}")
    for index in range(tensors):
        yield w.text(tensor_name(index)) + w.begin("metadata", "TensorStorageMetadata")
        yield w.word("properties") + w.new("metadata", "TensorProperties")
        yield b"(" + w.name("torch", "float32") + w.name("torch", "strided") + b"\x89"
        yield w.name(f"{DCP}.metadata", "_MEM_FORMAT_ENCODING") + b"K\x00\x85R\x89tb"
        yield w.word("size") + w.size(ranks * ROWS, columns) + w.word("chunks")
        yield w.memoized(b"]") + b"("
        for rank in range(ranks):
            yield w.begin("metadata", "ChunkStorageMetadata") + w.word("offsets")
            yield w.size(rank * ROWS, 0) + w.word("sizes") + w.size(ROWS, columns) + b"ub"
        yield b"eubs"
    yield w.word("storage_data") + w.memoized(b"}") + b"("
    for rank in range(ranks):
        for index in range(tensors):
            # Each rank sends its own copy of the name.
            yield w.begin("metadata", "MetadataIndex") + w.word("fqn") + w.text(tensor_name(index))
            yield w.word("index") + number(rank) + w.word("offset") + w.size(rank * ROWS, 0) + b"ub"
            yield w.begin("filesystem", "_StorageInfo") + w.word("relative_path")
            yield w.word(f"__{rank}_0.distcp") + w.word("offset") + number(index * shard_bytes)
            yield w.word("length") + number(shard_bytes) + b"ub"
            if (rank * tensors + index + 1) % BATCH == 0:
                yield b"u("
    yield b"uub."


def write(directory, tensors, ranks, columns=COLUMNS, shard_bytes=SHARD_BYTES):
    with Path(directory, ".metadata").open("wb") as file:
        file.writelines(pickled(tensors, ranks, columns, shard_bytes))


def check_with_torch(directory):
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.metadata import MetadataIndex

    write(directory, 30, 300)
    metadata = FileSystemReader(directory).read_metadata()
    assert metadata.state_dict_metadata[tensor_name(29)].chunks[299].offsets == (299 * ROWS, 0)
    place = metadata.storage_data[MetadataIndex(tensor_name(29), (299 * ROWS, 0))]
    assert (place.relative_path, place.offset) == ("__299_0.distcp", 29 * SHARD_BYTES)
    assert len(metadata.storage_data) == 9000


def verify_whole(directory, tensors=1000, ranks=400):
    """A checkpoint of tiny shards, with one rank's file absent and NaN in another."""
    import torch

    def archive(value):
        torch.save(torch.full((ROWS, 4), value), buffer := io.BytesIO())
        return buffer.getvalue()

    sound, nan = archive(0.5), archive(torch.nan)
    write(directory, tensors, ranks, 4, len(sound))
    for rank in set(range(ranks)) - {7}:
        last = nan if rank == 300 else sound
        Path(directory, f"__{rank}_0.distcp").write_bytes(sound * (tensors - 1) + last)
    command = [sys.executable, "-m", "trainkeep", "verify", "--json", directory]
    report = json.loads(subprocess.run(command, capture_output=True).stdout)
    errors = [(f["code"], f["file"]) for f in report["findings"] if f["severity"] == "error"]
    assert sorted(errors) == [("missing_shard", "__7_0.distcp"), ("nan", "__300_0.distcp")], errors
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds, peak = used.ru_utime + used.ru_stime, used.ru_maxrss / 1024
    print(
        f"{tensors * ranks:,} shards: both faults found, {seconds:.0f} CPU seconds, {peak:.0f} MiB"
    )


def measure(directory):
    """Runs in a process of its own, so that the peak is the reader's."""
    location = open_location(directory)
    with location.open(".metadata") as file:
        layout = LayoutReader(location).read(file)
    assert not layout.problems and len(layout.needs) == RANKS, layout.problems
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([time.process_time(), peak / 1024]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=int, nargs="*", default=[400_000, 2_000_000, 10_000_000])
    parser.add_argument("--whole", action="store_true", help="verify 400,000 shards, data too")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        return measure(args.measure)
    with tempfile.TemporaryDirectory() as directory:
        if args.whole:
            return verify_whole(directory)
        command = [sys.executable, "-m", __spec__.name, "--measure", directory]
        print("    shards  file MiB  CPU seconds  µs a shard  peak MiB")
        for shards in args.shards:
            write(directory, shards // RANKS, RANKS)
            seconds, peak = json.loads(subprocess.check_output(command))
            size = Path(directory, ".metadata").stat().st_size / 2**20
            each = seconds / shards * 1e6
            print(
                f"{shards:10,} {size:9,.0f} {seconds:12.0f} {each:11.0f} {peak:9,.0f}", flush=True
            )
        return check_with_torch(directory)  # Last, as a child inherits the parent's peak.


if __name__ == "__main__":
    main()
