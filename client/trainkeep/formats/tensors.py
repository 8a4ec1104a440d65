"""A checkpoint's tensors one by one, with their bytes."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from trainkeep.formats.detect import LayoutReader
from trainkeep.formats.dtypes import item_size
from trainkeep.formats.layout import FileLayout, Malformed, TensorEntry
from trainkeep.formats.sources import Decoded, pieces
from trainkeep.manifest import checkpoint_files
from trainkeep.storage import RateLimiter, Reader, open_location

_MAX_EXPANDED = 1 << 30


@dataclass(frozen=True)
class StoredTensor:
    """One tensor, or one shard of it. Read it before asking the iterator for the next."""

    file: str
    name: str
    dtype: str  # As torch spells it: "float32", "bfloat16", "float8_e4m3fn".
    shape: tuple[int, ...]
    corner: tuple[int, ...] | None  # Where a shard begins in the whole tensor.
    _entry: TensorEntry = field(repr=False)
    _reader: Reader = field(repr=False)

    @property
    def nbytes(self) -> int:
        if self._entry.strides is None:
            return self._entry.length
        return math.prod(self.shape) * item_size(self.dtype)

    def chunks(self) -> Iterator[bytes]:
        """The elements in row-major order, little-endian."""
        entry = self._entry
        source = entry.source or self._reader
        stored = pieces(source, entry.offset, entry.length, self._reader.chunk_size)
        if entry.strides is None:
            yield from stored
        else:
            yield self._gather(b"".join(stored), entry.strides)
        if isinstance(source, Decoded):
            source.release()

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def _gather(self, stored: bytes, strides: tuple[int, ...]) -> bytes:
        import numpy as np

        if len(stored) < self._entry.length or self.nbytes > max(len(stored), _MAX_EXPANDED):
            raise Malformed("bad_header", f"{self.name} in {self.file} cannot be laid out.")
        size = item_size(self.dtype)
        steps = [stride * size for stride in strides]
        return np.ndarray(self.shape, f"V{size}", stored, strides=steps).tobytes()


def iter_tensors(
    uri: str | os.PathLike[str],
    roots: Sequence[str] | None = None,
    *,
    paths: Sequence[str] | None = None,
    limiter: RateLimiter | None = None,
) -> Iterator[StoredTensor]:
    """Every tensor that has data, in all of a checkpoint's files or in `paths`.

    Raises `Malformed` for a file that cannot be laid out, and the errors of `trainkeep.storage`.
    """
    location = open_location(uri, roots, limiter)
    layouts = LayoutReader(location)
    if paths is None:
        paths = [info.path for info in checkpoint_files(location)]
    for path in paths:
        with location.open(path) as reader:
            layout = layouts.read(reader)
            _raise_damage(path, layout)
            for entry in layout.tensors:
                if entry.length >= 0:
                    corner = entry.shard[0] if entry.shard else None
                    yield StoredTensor(
                        path, entry.name, entry.dtype, entry.shape, corner, entry, reader
                    )
            reader.check_unchanged()
            _raise_damage(path, layout)  # Some shows only when the data is decoded.


def _raise_damage(path: str, layout: FileLayout) -> None:
    for problem in layout.problems:
        if problem.code not in ("unsafe_pickle", "not_inspected"):
            raise Malformed(problem.code, f"{path}: {problem}", problem.tensor)
