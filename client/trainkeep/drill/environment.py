"""What must be the same on two sides before equal bits can be demanded of them."""

import json
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from trainkeep.distributed.launch import node_name
from trainkeep.drill.record import bytes_digest


def fingerprint(device: torch.device | str = "cpu") -> dict[str, Any]:
    """The device model, library versions and switches that decide a result's bits."""
    device = torch.device(device)
    strict = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    if device.type == "cuda":
        cudnn = torch.backends.cudnn
        return {
            "device": torch.cuda.get_device_name(device),
            "torch": str(torch.__version__),
            "toolkit": f"{torch.version.cuda or torch.version.hip}, cuDNN {cudnn.version()}",
            "tf32": _tf32_switches(),
            "deterministic": strict and not cudnn.benchmark,
        }
    return {
        "device": _processor() if device.type == "cpu" else device.type,
        "torch": str(torch.__version__),
        "toolkit": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "deterministic": strict,
    }


def whereabouts(device: torch.device) -> dict[str, str]:
    """The node and device in use. A GPU keeps its UUID when a launcher renumbers it."""
    place = {"node": node_name(), "device": str(device)}
    if device.type == "cuda":
        place["uuid"] = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return place


def gpus() -> list[dict[str, Any]]:
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        {
            "device": f"cuda:{index}",
            "type": "cuda",
            "model": gpu.name,
            "uuid": f"GPU-{gpu.uuid}",
            "memory_bytes": gpu.total_memory,
        }
        for index, gpu in enumerate(found)
    ]


def software() -> str:
    """A digest of the script and of its libraries' versions, which two workers may not share."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    versions = sorted(
        f"{name} {version}"
        for name, module in list(sys.modules.items())
        if "." not in name
        and isinstance(version := getattr(module, "__dict__", {}).get("__version__"), str)
    )
    source = Path(script).read_bytes() if script and Path(script).is_file() else b""
    return bytes_digest(source + " ".join([sys.version, *versions]).encode())


def make_deterministic() -> None:
    # cuBLAS also needs CUBLAS_WORKSPACE_CONFIG, which must be set before CUDA starts.
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


def _tf32_switches() -> str:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # Newer releases raise on reading allow_tf32 once fp32_precision has been set.
    if hasattr(cudnn, "conv"):
        return f"matmul {matmul.fp32_precision}, convolution {cudnn.conv.fp32_precision}"
    return f"matmul {matmul.allow_tf32}, convolution {cudnn.allow_tf32}"


def _processor() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(line for line in lines if "model name" in line).partition(":")[2].strip()
    except (OSError, StopIteration):
        return platform.machine()


if __name__ == "__main__":
    print(json.dumps(gpus()))
