"""The state of every global random generator, in types that load with `weights_only=True`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture_rng() -> dict[str, Any]:
    name, keys, *position = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *position),
        "torch": torch.get_rng_state(),
    }
    # This rank's device only: reading the others would make a CUDA context on each.
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def restore_rng(state: dict[str, Any]) -> None:
    # Some checkpoint writers turn tuples into lists.
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"].cpu())
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu())


@contextmanager
def rng_untouched() -> Iterator[None]:
    """For checks that run the user's code: a guard must not change the course of training."""
    state = capture_rng()
    try:
        yield
    finally:
        restore_rng(state)
