"""Name the tensors and counters in an unpickled object, as nested keys joined by dots."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from trainkeep.formats.dtypes import FROM_NUMPY, item_size
from trainkeep.formats.layout import FileLayout, Malformed, TensorEntry, as_shape, is_layer_name
from trainkeep.formats.sources import InMemory, Source, latin1
from trainkeep.formats.stand_ins import Blob, Instance, Tensor

# Where a tensor's storage lies: (source, offset, length, dtype).
Locate = Callable[[Any], tuple[Source, int, int, str]]

_MAX_DEPTH = 100
_MAX_VISITS = 4  # Of one shared container: enough for aliases, too few to blow up.
_MAX_NAME = 1000
_KEY_DEPTH = 3
_MODULE_FIELDS = ("_modules", "_parameters", "_buffers")
_PACKED = ("quint4x2", "quint2x4")
_WANTED = re.compile(
    r"step|iter|epoch|updates|accum|world_size|parallel_size|num_processes|stage|^(fp16|lr)$"
    r"|_version$|loss_scale|^_growth_tracker$|^use_distributed_optimizer$|^no_save_optim$"
    r"|^(amsgrad|momentum|alpha|rho|save_only_model)$"
)
# The outermost entries under which a save keeps its parts.
_PART = re.compile(
    r"(?P<empty_model>(model|module|net|network|weights)(_state(_dict)?)?|state_dict)"
    r"|(?P<empty_optimizer>opt(im|imizer)?(_state(_dict)?)?)"
)


class StateWalker:
    """Adds what it finds to `layout`. `file` is the source that plain offsets count in."""

    def __init__(self, layout: FileLayout, file: Source, locate: Locate) -> None:
        self._layout = layout
        self._file = file
        self._locate = locate
        self._visits: Counter[int] = Counter()
        self._ancestors: set[int] = set()

    def walk(self, node: Any, name: str = "") -> None:
        if isinstance(node, Tensor):
            with self._layout.noting_problems(name):
                self._add_tensor(node, name)
        elif isinstance(node, Instance) and node.kind in ("_reconstruct", "_frombuffer"):
            with self._layout.noting_problems(name):
                self._add_array(node, name)
        elif name.endswith(".betas") and isinstance(node, (list, tuple)):
            numbers = enumerate(each for each in node[:3] if isinstance(each, (int, float)))
            self._layout.values |= {f"{name}.{at}": number for at, number in numbers}
        elif isinstance(node, dict) and not node and (part := _PART.fullmatch(name)):
            self._layout.values[str(part.lastgroup)] = name
        elif isinstance(node, (dict, list, tuple, Instance)):
            self._descend(node, name)
        elif isinstance(node, (int, float, str)) and _WANTED.search(name.rpartition(".")[2]):
            self._layout.values[name] = node
        if name.count(".") < _KEY_DEPTH and not isinstance(node, Tensor) and _has_content(node):
            self._layout.keys.add(name)

    def _descend(self, node: Any, name: str) -> None:
        identity = id(node)
        if not node or identity in self._ancestors or self._visits[identity] >= _MAX_VISITS:
            return
        if len(self._ancestors) >= _MAX_DEPTH:
            raise Malformed("not_inspected", f"Its objects are nested over {_MAX_DEPTH} deep.")
        self._visits[identity] += 1
        self._ancestors.add(identity)
        models = self._layout.models
        if _is_model(node) and not (models and f"{name}.".startswith(models[-1])):
            models.append(f"{name}." if name else "")
        for key, child in _children(node):
            self.walk(child, f"{name}.{key}"[:_MAX_NAME] if name and key else name or key)
        self._ancestors.remove(identity)

    def _add_tensor(self, tensor: Tensor, name: str) -> None:
        shape, strides = tensor.shape, tensor.strides
        if tensor.storage is None:
            self._layout.tensors.append(TensorEntry(name, tensor.dtype or "", shape, 0, -1))
            return
        source, offset, available, storage_dtype = self._locate(tensor.storage)
        dtype = tensor.dtype or storage_dtype
        size = item_size(dtype)
        last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        start, length = (0, 0) if 0 in shape else (tensor.start * size, (last + 1) * size)
        if dtype in _PACKED:
            start, length, strides = 0, available, _row_major(shape)
        if start + length > available:
            raise Malformed("bad_header", "The tensor reaches past the end of its storage.")
        self._add(TensorEntry(name, dtype, shape, offset + start, length, strides, source))

    def _add_array(self, array: Instance, name: str) -> None:
        if array.kind == "_frombuffer":
            data, described, shape, order = array.args[:4]
            is_fortran = order == "F"
        elif isinstance(array.state, tuple) and len(array.state) == 5:
            _, shape, described, is_fortran, data = array.state
        else:
            return self._descend(array, name)
        code = described.args[0]
        dtype = FROM_NUMPY.get(code) if isinstance(code, str) else None
        if not dtype or described.state[1] == ">" or not isinstance(data, (bytes, Blob)):
            return self.walk(data, name) if isinstance(data, list) else None
        shape = as_shape(shape)
        length = math.prod(shape) * item_size(dtype)
        source, offset, most = place_of(data)
        if length > most:
            raise Malformed("bad_header", "The array holds less data than its shape needs.")
        strides = _row_major(shape[::-1])[::-1] if is_fortran else None
        return self._add(TensorEntry(name, dtype, shape, offset, length, strides, source))

    def _add(self, entry: TensorEntry) -> None:
        natural = zip(entry.shape, entry.strides or (), _row_major(entry.shape), strict=False)
        is_row_major = not entry.length or all(n == 1 or a == b for n, a, b in natural)
        self._layout.tensors.append(
            entry._replace(
                strides=None if is_row_major else entry.strides,
                source=None if entry.source is self._file else entry.source,
            )
        )


def place_of(data: bytes | Blob) -> tuple[Source, int, int]:
    """The source and offset of bytes that are held in a pickle, and at most how many they are."""
    if isinstance(data, bytes):
        return InMemory(data), 0, len(data)
    if data.is_text:
        return latin1(data.source, data.offset, data.length), 0, data.length
    return data.source, data.offset, data.length


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_model(node: Any) -> bool:
    """A state dict, or the attributes of a whole module."""
    return isinstance(node, dict) and (
        "_parameters" in node
        or any(isinstance(item, Tensor) and is_layer_name(key) for key, item in node.items())
    )


def _has_content(node: Any) -> bool:
    return bool(node) if isinstance(node, (dict, list, tuple)) else node is not None


def _children(node: Any) -> Iterable[tuple[str, Any]]:
    """Pairs of key and child; an empty key adds nothing to the name."""
    if isinstance(node, dict):
        for position, (key, child) in enumerate(node.items()):
            label = str(key)[:_MAX_NAME] if isinstance(key, (str, int)) else str(position)
            yield ("" if label in _MODULE_FIELDS else label), child
    elif isinstance(node, Instance):
        has_slots = isinstance(node.state, tuple) and len(node.state) == 2
        if node.kind == "OrderedDict" and node.args:  # As Python 2 wrote it.
            yield from ((key, child) for key, child in node.args[0] if isinstance(key, str))
        else:
            yield "", node.args
        for part in (*(node.state if has_slots else [node.state]), node.items):
            yield "", part
    else:
        for position, child in enumerate(node):
            if not isinstance(child, (int, float, str)):
                yield str(position), child
