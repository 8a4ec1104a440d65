"""The state of every global random generator, in types that load with `weights_only=True`."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def capture_rng(model: torch.nn.Module | None = None) -> dict[str, Any]:
    name, keys, *position = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *position),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"], *others = map(torch.cuda.get_rng_state, _gpus_of(model))
        if others:
            state["other_cuda"] = others
    return state


def restore_rng(state: dict[str, Any], model: torch.nn.Module | None = None) -> None:
    # Some checkpoint writers turn tuples into lists.
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["torch"].cpu())
    if "cuda" in state and torch.cuda.is_available():
        # By position, not by index: after a restart, a rank may have another of its node's GPUs.
        saved = [state["cuda"], *state.get("other_cuda", ())]
        for device, generator in zip(_gpus_of(model), saved, strict=False):
            torch.cuda.set_rng_state(generator.cpu(), device)


@contextmanager
def rng_untouched(model: torch.nn.Module | None = None) -> Iterator[None]:
    """For checks that run the user's code: a guard must not change the course of training."""
    state = capture_rng(model)
    try:
        yield
    finally:
        restore_rng(state, model)


def _gpus_of(model: torch.nn.Module | None) -> list[int]:
    """The model's GPUs, where dropout draws, and then the current one, which "cuda" names."""
    weights = () if model is None else model.parameters()
    used = [weight.device.index for weight in weights if weight.device.type == "cuda"]
    return list(dict.fromkeys([*used, torch.cuda.current_device()]))
