"""What a reader learns about one file without reading its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from trainkeep.errors import TrainkeepError
from trainkeep.formats.sources import Source

_MAX_DIMENSIONS = 32


class Malformed(TrainkeepError):
    """A file is not what its format requires. `code` is the finding that this becomes."""

    def __init__(self, code: str, message: str, tensor: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.tensor = tensor


class TensorEntry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    length: int  # From its first byte to its last; -1 for a meta tensor, which has none.
    strides: tuple[int, ...] | None = None  # In elements; None when it is row-major.
    source: Source | None = None  # What `offset` counts in, when that is not the file itself.
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # Its corner, the whole's shape.


class Checksum(NamedTuple):
    offset: int
    length: int
    crc: int
    record: str
    source: Source | None = None


@dataclass
class FileLayout:
    format: str
    tensors: list[TensorEntry] = field(default_factory=list)
    checksums: list[Checksum] = field(default_factory=list)
    problems: list[Malformed] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # Counters and settings, by dotted name.
    keys: set[str] = field(default_factory=set)  # Dotted names of the outer entries with content.
    index: dict[str, str] | None = None  # The file that each tensor is said to be in.
    needs: list[str] = field(default_factory=list)  # Files beside it that it refers to.
    models: list[str] = field(default_factory=list)  # How the names in each state dict begin.

    @contextmanager
    def noting_problems(self, tensor: str | None = None) -> Iterator[None]:
        """Record damage and go on. Headers are untrusted, so any wrong type in one is damage."""
        try:
            yield
        except Malformed as problem:
            self.problems.append(Malformed(problem.code, str(problem), problem.tensor or tensor))
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError) as problem:
            message = f"The file's description of its contents is not valid ({problem!r:.120})."
            self.problems.append(Malformed("bad_header", message, tensor))
        except RecursionError:
            self.problems.append(
                Malformed("bad_header", "The file's contents are nested too deeply.", tensor)
            )


def is_layer_name(name: object) -> bool:
    return isinstance(name, str) and name.rpartition(".")[2] in ("weight", "bias")


def as_count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a size or an offset is not a whole number")
    return value


def as_shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, (list, tuple)) or len(value) > _MAX_DIMENSIONS:
        raise ValueError("a shape is not a short list")
    return _shared(tuple(map(as_count, value)))


@lru_cache(maxsize=1024)
def _shared(shape: tuple[int, ...]) -> tuple[int, ...]:
    """One object for equal shapes, which counts when there are 100,000 tensors."""
    return shape
