"""The inert objects that a pickle is read into."""

from typing import Any, NamedTuple

from trainkeep.formats.sources import Source


class Global:
    """A class or function, by name only."""

    __slots__ = ("module", "name", "path")

    def __init__(self, module: str, name: str) -> None:
        self.module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
        self.name = name
        self.path = f"{self.module}.{name}"


class Instance:
    """What calling `maker(*args)` would have made, and what was then put into it."""

    __slots__ = ("args", "items", "maker", "state")

    def __init__(self, maker: Any, args: tuple[Any, ...]) -> None:
        self.maker = maker
        self.args = args
        self.state: Any = None
        self.items: Any = None

    @property
    def kind(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else ""


class Blob:
    """A long string that is left in the file and not read into memory."""

    __slots__ = ("is_text", "length", "offset", "source")

    def __init__(self, source: Source, offset: int, length: int, is_text: bool) -> None:
        self.source = source
        self.offset = offset
        self.length = length
        self.is_text = is_text


class Storage(NamedTuple):
    key: str
    dtype: str
    length: int  # In bytes.


class Tensor:
    __slots__ = ("dtype", "shape", "start", "storage", "strides")

    def __init__(
        self,
        storage: Any,  # None on the meta device.
        dtype: str | None,  # None: the storage's.
        start: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
    ) -> None:
        self.storage = storage
        self.dtype = dtype
        self.start = start
        self.shape = shape
        self.strides = strides
