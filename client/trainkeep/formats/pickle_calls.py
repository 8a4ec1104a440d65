"""Inert replacements for the calls that a pickle asks for."""

from collections.abc import Callable
from typing import Any

from trainkeep.formats.dtypes import FROM_STORAGE_CLASS, item_size
from trainkeep.formats.layout import as_count, as_shape
from trainkeep.formats.pickle_safety import unsafe_to_call, unsafe_to_name
from trainkeep.formats.stand_ins import Blob, Global, Instance, Storage, Tensor

_MAX_NAME = 400
_MAX_NESTED_CALLS = 8
_PLAIN_TENSORS = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_qtensor"}


class Calls:
    """Builds stand-ins, and notes what would have run."""

    def __init__(self) -> None:
        self.unsafe: set[str] = set()
        self.storages: dict[str, Storage] = {}
        # By class name: what to keep of the state of objects that come in great numbers.
        self.condensers: dict[str, Callable[[Any], Any]] = {}
        # By the class name of a dictionary's keys: what takes its items, in place of keeping them.
        self.collectors: dict[str, Callable[[Any, Any], None]] = {}
        self._judged: set[str] = set()

    def name(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str or len(module + name) > _MAX_NAME:
            raise ValueError("a class or function has no proper name")
        target = Global(module, name)
        if unsafe_to_name(target):
            self.unsafe.add(target.path)
        return target

    def storage(self, reference: Any) -> Any:
        """Resolve one of torch's persistent ids."""
        if type(reference) is not tuple or reference[0] != "storage":
            return reference[1] if reference[0] == "module" else None
        kind, key, _, count = reference[1:5]
        if type(key) not in (str, int):
            raise ValueError("a storage has no proper key")
        dtype = FROM_STORAGE_CLASS[kind.name]
        storage = Storage(str(key), dtype, as_count(count) * item_size(dtype))
        known = self.storages.setdefault(storage.key, storage)
        return known if known == storage else storage

    def call(self, maker: Any, args: Any, depth: int = 0) -> Any:
        if type(args) is not tuple or depth > _MAX_NESTED_CALLS:
            raise ValueError("a call has no proper arguments")
        if not isinstance(maker, Global):
            if not isinstance(maker, Instance):
                raise ValueError("something that is not a function is called")
            if maker.kind not in ("_load_type", "_create_namedtuple"):  # How dill names a class.
                self.unsafe.add(f"the result of {maker.kind or 'another call'}")
            return Instance(maker, args)

        path = maker.path
        if path == "builtins.getattr":
            return self._attribute(maker, args)
        if path == "builtins.type" and len(args) == 1:  # How NoneType is pickled.
            return Instance(maker, ())
        if path not in self._judged:
            self._judged.add(path)
            if unsafe_to_call(maker):
                self.unsafe.add(path)
        if path == "builtins.iter" and len(args) > 1:  # This form calls its first argument.
            self.unsafe.add(path)
        if path == "collections.OrderedDict" and not args:
            return {}
        if maker.module == "torch._utils":
            return _rebuild(maker, args)
        if path == "torch.Size":
            return args[0]
        if path in ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type"):
            made = self.call(args[0], args[2], depth + 1)
            if isinstance(made, Instance):  # A wrapper, such as DTensor: its state has the data.
                made.state = args[3]
            return made
        if path == "_codecs.encode" and not isinstance(args[0], Instance):
            return args[0] if isinstance(args[0], Blob) else args[0].encode("latin-1", "replace")
        return Instance(maker, args)

    def set_state(self, instance: Instance, state: Any) -> None:
        condense = self.condensers.get(instance.kind)
        instance.state = condense(state) if condense else state

    def _attribute(self, getter: Global, args: tuple[Any, ...]) -> Any:
        """Bound methods and some enums are pickled as `getattr(owner, name)`."""
        owner, name = args[:2]
        if type(name) is not str or (name.startswith("__") and name != "__call__"):
            self.unsafe.add("builtins.getattr")
        elif isinstance(owner, Global):
            return self.name(owner.module, f"{owner.name}.{name}")
        return Instance(getter, ())


def _rebuild(maker: Global, args: tuple[Any, ...]) -> Any:
    if maker.name in _PLAIN_TENSORS or maker.name == "_rebuild_tensor_v3":
        if not isinstance(args[0], (Storage, Instance)):
            raise ValueError("a tensor has no storage")
        dtype = None if maker.name in _PLAIN_TENSORS else args[6].name
        return Tensor(args[0], dtype, as_count(args[1]), as_shape(args[2]), as_shape(args[3]))
    if maker.name == "_rebuild_meta_tensor_no_storage":
        return Tensor(None, args[0].name, 0, as_shape(args[1]), as_shape(args[2]))
    if maker.name.startswith(("_rebuild_parameter", "_rebuild_device_tensor")):
        return args[0]
    if maker.name == "_rebuild_sparse_tensor":
        parts = args[1]
        if isinstance(parts[2], Tensor):
            return {"compressed_indices": parts[0], "indices": parts[1], "values": parts[2]}
        return {"indices": parts[0], "values": parts[1]}
    return Instance(maker, args)
