"""The random state that decides a loader's order: the global generators, and its samplers' own."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

Draws = dict[str, Any]

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Some samplers count their own epochs. Accelerate's also keeps the process's first seed.
_COUNTERS = ("epoch", "_epoch", "initial_seed")
_INNER = ("sampler", "batch_sampler")


def holders_in(holder: Any, path: str = "loader", depth: int = 6) -> Iterator[tuple[str, Any]]:
    """A loader and the samplers within it, each with its path."""
    yield path, holder
    for name, value in getattr(holder, "__dict__", {}).items() if depth else ():
        if isinstance(value, Sampler) or (name in _INNER and hasattr(value, "__dict__")):
            yield from holders_in(value, f"{path}.{name}", depth - 1)


class Generators:
    """Captures and restores them. Their state becomes fit to save only through `plain`."""

    def __init__(self, loader: Any) -> None:
        """The loader's samplers are found now, while no stand-in has the place of one."""
        self._loader, self._samplers = loader, list(holders_in(loader))[1:]

    def leave_samplers_alone(self) -> None:
        """They restore their own state, and may keep their generators at another point of it."""
        self._samplers = []

    def own(self) -> Draws:
        return {
            path: value if type(value) is int else _state_of(value)
            for path, _, _, value in self._places()
        }

    def everything(self) -> Draws:
        shared = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        return {**self.own(), **shared, "torch": torch.get_rng_state()}

    def restore(self, draws: Draws | None) -> None:
        """Set those that `draws` holds."""
        draws = draws or {}
        for path, holder, name, value in self._places():
            if type(value) is int:
                setattr(holder, name, draws.get(path, value))
            elif path in draws:
                _set_state(value, draws[path])
        if "torch" in draws:
            random.setstate(draws["python"])
            np.random.set_state(draws["numpy"])
            torch.set_rng_state(draws["torch"])

    @contextmanager
    def as_they_were(self, draws: Draws | None) -> Iterator[None]:
        now = self.everything()
        self.restore(draws)
        try:
            yield
        finally:
            self.restore(now)

    def _places(self) -> Iterator[tuple[str, Any, str, Any]]:
        if _is_generator(generator := getattr(self._loader, "generator", None)):
            yield "loader.generator", self._loader, "generator", generator
        for path, holder in self._samplers:
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if _is_generator(value) or (name in _COUNTERS and type(value) is int):
                    yield f"{path}.{name}", holder, name, value


def plain(draws: Any) -> Any:
    """Without NumPy's arrays, which a safe load refuses."""
    if isinstance(draws, dict):
        return {name: plain(value) for name, value in draws.items()}
    return draws.tolist() if isinstance(draws, np.ndarray) else draws


def _is_generator(value: Any) -> bool:
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
