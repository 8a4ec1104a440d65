"""Files of `torch.save` that load without running code."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainkeep.api.errors import SaveFailed


def portable(value: Any, *, copy: bool, copies: dict[Any, torch.Tensor] | None = None) -> Any:
    """`value` without NumPy scalars, which a safe load refuses, and perhaps with copied tensors."""
    copies = {} if copies is None else copies
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor) and copy:
        # Tied weights stay one tensor.
        key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in copies:
            copies[key] = value.detach().to("cpu", copy=True)
        return copies[key]
    if isinstance(value, dict):
        same_kind = value.copy()
        if hasattr(value, "_metadata"):  # The versions of a model's layers.
            same_kind._metadata = value._metadata  # type: ignore[attr-defined]
        for name, item in value.items():
            same_kind[name] = portable(item, copy=copy, copies=copies)
        return same_kind
    if type(value) in (list, tuple):
        return type(value)(portable(item, copy=copy, copies=copies) for item in value)
    return value


def save_file(content: Any, path: Path) -> None:
    torch.save(content, path)
    # Better to learn at the first save than at the first resume.
    find_unsafe = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None)
    if find_unsafe and (names := find_unsafe(path)):
        raise SaveFailed(
            f"{path.name} holds objects that cannot be loaded without running code: "
            f"{', '.join(names)}. Keep tensors and plain values in state_dict(), or allow these "
            "with torch.serialization.add_safe_globals()."
        )


def load_file(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True)
