"""Checks that the data a job trains on is the data that it was given."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainkeep.checkpointing.rng import rng_untouched
from trainkeep.drill.digests import tensor_digest
from trainkeep.errors import TrainkeepError

logger = logging.getLogger("trainkeep")

_REMEMBERED_SAMPLES = 100_000


class DataGuard:
    """Compares some samples of every `every`-th batch with the dataset's own, read again.

    Going by sample index makes shuffling harmless, and a batch that was cast to bf16 is compared
    with the sample cast likewise. `ranges` maps a field (a key, or a position in a tuple; None for
    a bare tensor) to its lowest and highest value.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        every: int = 100,
        samples: int = 2,
        ranges: Mapping[Any, tuple[float, float]] | None = None,
    ) -> None:
        if every < 1 or samples < 1:
            raise TrainkeepError("every and samples must be 1 or more.")
        self._dataset = dataset
        self._every, self._samples = every, samples
        self._ranges = {_name(field): limits for field, limits in (ranges or {}).items()}
        self._batches = 0
        self._digests: dict[tuple[int, str], str] = {}
        self._random_fields: set[str] = set()

    def check(self, batch: Any, indices: Sequence[int] | torch.Tensor) -> list[str]:
        """What is wrong with this batch. Most calls only count it, and touch no tensor."""
        turn, position = divmod(self._batches, self._every)
        self._batches += 1
        if position or not len(indices):
            return []
        fields = dict(_fields(batch))
        if unknown := self._ranges.keys() - fields.keys():
            raise TrainkeepError(f"ranges names {sorted(unknown)}; the batch has {sorted(fields)}.")
        problems = [each for name, values in fields.items() for each in self._strays(name, values)]
        with rng_untouched():
            for row in {
                (turn * self._samples + each) % len(indices) for each in range(self._samples)
            }:
                problems += self._compare(int(indices[row]), row, len(indices), fields)
        return problems

    def _strays(self, name: str, values: torch.Tensor) -> Iterator[str]:
        if values.is_floating_point() and bool(values.isnan().any()):
            yield f"{name} holds NaN"
        elif name in self._ranges and values.numel():
            # Rounding to bf16 may carry a value just past a limit, and carries the limit with it.
            limits = torch.tensor(self._ranges[name], dtype=torch.float64)
            low, high = (limits.to(values.dtype) if values.is_floating_point() else limits).tolist()
            least, most = values.min().item(), values.max().item()
            if least < low or most > high:
                yield f"{name} runs from {least:g} to {most:g}, outside {low:g} to {high:g}"

    def _compare(
        self, index: int, row: int, rows: int, fields: dict[str, torch.Tensor]
    ) -> Iterator[str]:
        for name, truth in _fields(self._dataset[index]):
            values = fields.get(name)
            if values is None or name in self._random_fields or values.shape[:1] != (rows,):
                continue
            problem = None
            if not _holds(values[row].cpu(), truth):
                problem = f"{name} of sample {index} is not what the dataset holds"
            elif self._digests.get((index, name), digest := tensor_digest(truth)) != digest:
                problem = f"{name} of sample {index} has changed since it was last read"
            elif len(self._digests) < _REMEMBERED_SAMPLES:
                self._digests[index, name] = digest
            if problem and not self._is_random(index, name, truth):
                yield problem

    def _is_random(self, index: int, name: str, truth: torch.Tensor) -> bool:
        # An augmentation such as a coin-flip mirror gives the same result half of the time.
        again = (dict(_fields(self._dataset[index]))[name] for _ in range(32))
        if all(torch.equal(each, truth) for each in again):
            return False
        logger.warning(
            "The dataset gives a different %s at each read; only its range is checked.", name
        )
        self._random_fields.add(name)
        return True


def _holds(seen: torch.Tensor, truth: torch.Tensor) -> bool:
    """Whether a row is the sample, apart from padding on either side and a change of dtype."""
    truth = truth.cpu().to(seen.dtype)
    if seen.dim() != truth.dim():
        return seen.numel() != truth.numel() or torch.equal(seen.flatten(), truth.flatten())
    common = [min(sizes) for sizes in zip(seen.shape, truth.shape, strict=True)]
    head = tuple(slice(length) for length in common)
    tail = tuple(slice(-length, None) for length in common)
    return torch.equal(seen[head], truth[head]) or torch.equal(seen[tail], truth[tail])


def _name(field: Any) -> str:
    return "the batch" if field is None else f"field {field}"


def _fields(value: Any, path: str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield _name(path), value.detach()
    elif isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuf":
            yield _name(path), torch.from_numpy(np.array(value))
    elif isinstance(value, int | float):
        yield _name(path), torch.from_numpy(np.array(value))
    elif (
        isinstance(value, list)
        and path
        and value
        and all(isinstance(each, int | float) for each in value)
    ):
        yield _name(path), torch.from_numpy(np.array(value))  # Token ids, before collation.
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _fields(item, f"{path}.{key}" if path else str(key))
