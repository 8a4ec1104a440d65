"""Measures each step without waiting for the device: numbers are fetched a window at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trainkeep.drill.digests import local_part

# The columns of a window. NaN is itself a finding, so "no value" needs separate columns.
LOSS, HAS_LOSS, GRAD_SQUARED, HAS_GRAD, GRAD_GIVEN, CHANGING, COMPUTE, DATA_WAIT = range(8)
COLUMNS = 8
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Up to this many values, copying a tensor costs less than a call of its own.
_SMALL = 4096


class Clock:
    """Marks moments as the device sees them: the host may be a whole step ahead of a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def mark(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def wait_for(self, mark: Any) -> None:
        if self._device.type == "cuda":
            mark.synchronize()

    def total(self, spans: Iterable[tuple[Any, Any]]) -> float:
        if self._device.type != "cuda":
            return sum(end - start for start, end in spans)
        return sum(start.elapsed_time(end) for start, end in spans) / 1000


@dataclass
class Reading:
    """One step, whose numbers may still be on the device."""

    began: Any
    ended: Any = None
    step: int = 0
    loss: Any = None
    grad_norm: Any = None
    # How many ranks report this same part of the gradient.
    grad_copies: float = 1.0
    # The script gave the norm; it was not measured here.
    is_norm_given: bool = False
    # The script has said that the loss changes, over this many steps from this one.
    changing_steps: int = 0
    data_waits: list[tuple[Any, Any]] = field(default_factory=list)
    # Time spent on other ranks' gradients, on saving or on evaluation: not this rank's work.
    pauses: list[tuple[Any, Any]] = field(default_factory=list)


class Window:
    """Some steps' readings, on their way to the host."""

    def __init__(self, readings: list[Reading], weights_norm: Any, clock: Clock) -> None:
        self.steps = [reading.step for reading in readings]
        self._readings = readings
        self._clock = clock
        self._numbers = [each for one in readings for each in (one.loss, one.grad_norm)]
        self._numbers.append(weights_norm)
        by_device = defaultdict(list)
        for index, number in enumerate(self._numbers):
            if isinstance(number, torch.Tensor):
                by_device[number.device].append(index)
        self._transfers = []
        for device, indices in by_device.items():
            stacked = torch.stack([self._numbers[index] for index in indices])
            on_host = stacked.to("cpu", non_blocking=device.type == "cuda")
            self._transfers.append((indices, on_host, device, Clock(device).mark()))

    def read(self) -> tuple[np.ndarray, bool]:
        """A row for each step, and whether the weights were finite after the last."""
        for indices, on_host, device, arrival in self._transfers:
            Clock(device).wait_for(arrival)
            for index, value in zip(indices, on_host.tolist(), strict=True):
                self._numbers[index] = value
        self._clock.wait_for(self._readings[-1].ended)
        rows = np.zeros((len(self._readings), COLUMNS))
        for index, (row, reading) in enumerate(zip(rows, self._readings, strict=True)):
            loss, norm = self._numbers[2 * index : 2 * index + 2]
            if loss is not None:
                row[LOSS], row[HAS_LOSS] = loss, 1
            if norm is not None:
                row[GRAD_SQUARED], row[HAS_GRAD] = norm * norm / reading.grad_copies, 1
            row[GRAD_GIVEN], row[CHANGING] = reading.is_norm_given, reading.changing_steps
            row[DATA_WAIT] = self._clock.total(reading.data_waits)
            whole = self._clock.total([(reading.began, reading.ended)])
            row[COMPUTE] = max(0.0, whole - row[DATA_WAIT] - self._clock.total(reading.pauses))
        return rows, bool(np.isfinite(self._numbers[-1] or 0.0))


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Exact, where a norm can overflow. This waits for the device."""
    parts = (local_part(tensor) for tensor in tensors)
    return all(bool(part.isfinite().all()) for part in parts if part.element_size() > 1)


def scalar(value: Any) -> Any:
    """A number's present value, which stays on its device and holds no graph."""
    if value is None or not isinstance(value, torch.Tensor):
        return None if value is None else float(value)
    value = local_part(value).to(torch.float32, copy=True)
    return value.mean() if value.dim() else value


def norm_of(tensors: Iterable[torch.Tensor]) -> torch.Tensor | float | None:
    """The 2-norm of this rank's part of some tensors. What is on a device stays there."""
    large: list[torch.Tensor] = []
    small: list[torch.Tensor] = []
    elsewhere = []
    for tensor in tensors:
        if type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype is torch.float32:
            if tensor.is_sparse:
                tensor = tensor.coalesce().values()
            flat = tensor.detach() if tensor.requires_grad else tensor
            flat = flat if flat.dim() == 1 else flat.ravel()
            (small if flat.numel() <= _SMALL else large).append(flat)
        else:
            elsewhere.append(tensor)
    # The CPU has no fused kernel, and BLAS is several times as fast as torch's own norm.
    squares = [flat.dot(flat).item() for flat in (*large, *([torch.cat(small)] if small else ()))]
    fused = _fused_norm(elsewhere) if elsewhere else None
    if fused is None:
        return math.sqrt(sum(squares)) if squares else None
    return (fused.square() + sum(squares)).sqrt() if squares else fused


@torch.no_grad()
def _fused_norm(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    groups = defaultdict(list)
    for tensor in tensors:
        part = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        part = part.coalesce().values() if part.is_sparse else part
        if part.is_floating_point() and part.element_size() > 1 and part.numel():
            groups[part.device, part.dtype].append(part)
    norms = [
        torch.linalg.vector_norm(torch.stack(torch._foreach_norm(group)).float())
        for group in groups.values()
    ]
    if len(norms) < 2:
        return norms[0] if norms else None
    # Towards the accelerator, if some weights are offloaded: the other way would wait.
    target = max((norm.device for norm in norms), key=lambda device: device.type != "cpu")
    return torch.linalg.vector_norm(torch.stack([norm.to(target) for norm in norms]))
