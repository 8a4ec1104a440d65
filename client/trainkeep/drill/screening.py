"""The self-check's workload: the same sums on every device, so that digests can be compared."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from trainkeep.drill.digests import as_integers, tensor_digest
from trainkeep.drill.environment import fingerprint, make_deterministic, whereabouts

# Part of the fingerprint. Raise it with any change to what is computed.
WORKLOAD_VERSION = 1
_BLOCK_BYTES = 64 << 20
_PATTERNS = (0, -1, 0x5555_5555_5555_5555, ~0x5555_5555_5555_5555)


def screen(
    device: torch.device, *, rounds: int, memory_bytes: int | None = None, inject: bool = False
) -> dict[str, Any]:
    """Run the workload. `faults` lists what is wrong without needing a peer to say so.

    `inject` flips one bit of one result in every round, as a bad device would.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    make_deterministic()
    torch.set_num_threads(1)
    size = 4096 if device.type == "cuda" else 256
    digests, faults = {}, []
    for name, compute in _calculations(size, device):
        results = []
        for _ in range(rounds):
            result = compute()
            if inject and name == "matmul float32":
                as_integers(result)[0, 0] ^= 1
            results.append(tensor_digest(result))
        digests[name] = max(results, key=results.count)
        if len(set(results)) > 1:
            faults.append(f"{name} gave {len(set(results))} results in {rounds} rounds")
    if not _multiplies_exactly(size, device):
        faults.append("a product of whole numbers is wrong")
    if memory_bytes is None:
        on_gpu = device.type == "cuda"
        memory_bytes = int(torch.cuda.mem_get_info(device)[0] * 0.8) if on_gpu else 256 << 20
    if wrong := _wrong_words(memory_bytes, device):
        faults.append(f"{wrong:,} words of memory did not keep their pattern")
    uuid = whereabouts(device).get("uuid")
    return {
        "device": str(device),
        "uuid": uuid,
        "fingerprint": {**fingerprint(device), "workload": WORKLOAD_VERSION},
        "digests": digests,
        "faults": faults,
        "memory_bytes": memory_bytes,
        "ecc": ecc_counters(uuid) if uuid else None,
        "injected": inject,
    }


def ecc_counters(uuid: str) -> dict[str, int] | None:
    """Errors since the driver was loaded; None without nvidia-ml-py, or on a GPU without ECC."""
    try:
        import pynvml as nvml
    except ImportError:
        return None
    kinds = {
        "corrected": nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
        "uncorrected": nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
    }
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        try:
            gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
            return {
                name: int(nvml.nvmlDeviceGetTotalEccErrors(gpu, kind, nvml.NVML_VOLATILE_ECC))
                for name, kind in kinds.items()
            }
        finally:
            nvml.nvmlShutdown()
    return None


def _calculations(size: int, device: torch.device) -> Iterator[tuple[str, Callable[[], Any]]]:
    whole = [_whole_numbers(size, salt, 2**24).to(device) for salt in (1, 2)]
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        left, right = ((each.double() / 2**23).to(dtype) for each in whole)
        name = str(dtype).removeprefix("torch.")
        yield f"matmul {name}", partial(torch.matmul, left, right)
        yield f"sum {name}", partial(torch.sum, left, 0)
        yield f"softmax {name}", partial(torch.softmax, right, 1)
        yield f"variance {name}", partial(torch.var, right, 1)
    yield "sum int64", partial(torch.sum, whole[0] * whole[1], 1)


def _whole_numbers(size: int, salt: int, span: int) -> torch.Tensor:
    """A square of numbers around zero, from integer arithmetic and so the same everywhere."""
    mixed = torch.arange(size * size, dtype=torch.int64) + (salt << 40)
    for _ in range(2):
        mixed *= 0x2545_F491_4F6C_DD1D
        mixed ^= mixed >> 29
    return (mixed % span - span // 2).reshape(size, size)


def _multiplies_exactly(size: int, device: torch.device) -> bool:
    """Small whole numbers multiply exactly in float32, and Freivalds' test checks the product."""
    left, right = (_whole_numbers(size, salt, 16) for salt in (3, 4))
    product = (left.to(device).float() @ right.to(device).float()).cpu()
    probe = _whole_numbers(size, 5, 2**20)[0] | 1
    is_whole = torch.equal(product, product.round())
    return is_whole and torch.equal(product.long() @ probe, left @ (right @ probe))


def _wrong_words(memory_bytes: int, device: torch.device) -> int:
    words = min(memory_bytes, _BLOCK_BYTES) // 8
    blocks = [
        torch.empty(words, dtype=torch.int64, device=device)
        for _ in range(memory_bytes // (words * 8) if words else 0)
    ]
    addresses = torch.arange(words, device=device)
    fills = [lambda _, pattern=pattern: pattern for pattern in _PATTERNS]
    wrong = 0
    # Write every block before reading any, or the reads would test the cache and not the memory.
    for fill in (*fills, lambda index: addresses + index * words):
        for index, block in enumerate(blocks):
            block[:] = fill(index)
        wrong += sum(int((block != fill(index)).sum()) for index, block in enumerate(blocks))
    return wrong
