"""Digests of tensors, computed on the device that holds them.

The digest is the sum, modulo 2**64, of each element's bits times an odd number drawn from its
position. It is the same on every device, any one changed element changes it, and the digests
of a tensor's shards add up to that of the whole, however it is split. It detects faults, not
forgery. Witnesses store it, so the function must never change.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from trainkeep.drill.record import bytes_digest

# Elements a pass, which bounds the temporary memory on a GPU that is nearly full.
_CHUNK = 1 << 22
_LONGEST_CACHED = 1 << 14
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Digest:
    """A digest that may still be being computed: requesting one does not wait for the device."""

    spec: str
    value: torch.Tensor | int
    sharded: bool = False

    @property
    def hex(self) -> str:
        return f"{int(self.value) % 2**64:016x}"


def tensor_digest(tensor: torch.Tensor) -> str:
    """Sixteen hex digits for a tensor's bits; for a DTensor, those of this rank's shard."""
    return start_digest(tensor).hex


def start_digest(tensor: torch.Tensor) -> Digest:
    spec = f"{str(tensor.dtype).removeprefix('torch.')}[{','.join(map(str, tensor.shape))}]"
    offsets = []
    if sharded := hasattr(tensor, "to_local"):
        # The hook through which torch.distributed.checkpoint learns where a shard lies.
        offsets = list(tensor.__create_chunk_list__()[0].offsets)
    words = as_integers(tensor)
    if words.dtype == torch.int64:
        # In halves, or two flipped sign bits would cancel.
        words = words.reshape(-1).view(torch.int32).reshape(*words.shape, 2)
    origin = offsets + [0] * (words.dim() - len(offsets))
    return Digest(spec, _weighted_sum(words, origin) if words.numel() else 0, sharded)


def settle(digests: Iterable[Digest]) -> None:
    """Fetch many digests with one transfer for each device."""
    waiting = defaultdict(list)
    for digest in digests:
        if isinstance(digest.value, torch.Tensor):
            waiting[digest.value.device].append((digest, digest.value))
    for group in waiting.values():
        values = torch.stack([value for _, value in group]).tolist()
        for (digest, _), value in zip(group, values, strict=True):
            digest.value = value


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """The bits of this rank's part of a tensor; a view, unless the tensor is sparse."""
    tensor = local_part(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def batch_digests(batch: Any) -> Iterator[Digest]:
    """Digest whatever a loader yields. Objects of other kinds are left out."""
    if isinstance(batch, torch.Tensor):
        yield start_digest(batch)
    elif isinstance(batch, Mapping):
        for key in sorted(batch, key=str):
            yield from batch_digests(batch[key])
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from batch_digests(item)
    elif is_dataclass(batch):
        yield from batch_digests(getattr(batch, "__dict__", {}))
    elif isinstance(batch, str | bytes | int | float):
        yield Digest("value", int(bytes_digest(repr(batch).encode()), 16))
    elif hasattr(batch, "tobytes") and getattr(batch, "dtype", None) != "O":
        yield Digest("array", int(bytes_digest(batch.tobytes()), 16))


def _weighted_sum(words: torch.Tensor, origin: Sequence[int]) -> torch.Tensor:
    if words.numel() > _CHUNK:
        axis = next(axis for axis, length in enumerate(words.shape) if length > 1)
        stride = max(1, _CHUNK * words.shape[axis] // words.numel())
        sums = []
        for index, part in enumerate(words.split(stride, axis)):
            moved = list(origin)
            moved[axis] += index * stride
            sums.append(_weighted_sum(part, moved))
        return torch.stack(sums).sum()
    contract = _contract_on_cpu if words.device.type == "cpu" else _contract
    total = words if words.dim() else words.to(torch.int64)
    for axis in reversed(range(words.dim())):
        length = words.shape[axis]
        make = _cached_multipliers if length <= _LONGEST_CACHED else _multipliers
        total = contract(total, make(axis, origin[axis], length, words.device))
    return total


def _contract(words: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    return (words * multipliers).sum(-1)


def _contract_on_cpu(words: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
    """The same sum, several times quicker: NumPy widens the words as it goes."""
    return torch.from_numpy(
        np.asarray(np.einsum("...j,j->...", words.numpy(), multipliers.numpy()))
    )


def _multipliers(axis: int, first: int, length: int, device: torch.device) -> torch.Tensor:
    """Odd, well-mixed 64-bit numbers for positions along one axis (SplitMix64's constants)."""
    first += (axis + 1) << 48
    mixed = torch.arange(first, first + length, dtype=torch.int64, device=device)
    for constant in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed *= constant - 2**64
        mixed ^= mixed >> 31
    return mixed | 1


_cached_multipliers = lru_cache(maxsize=128)(_multipliers)
