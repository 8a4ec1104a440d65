"""Takes what each rank saved for itself over to another number of ranks."""

import hashlib
import random
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from trainkeep.checkpointing.rng import capture_rng
from trainkeep.distributed.agreement import are_alike
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.digests import batch_digests
from trainkeep.drill.record import text_digest

State = dict[str, Any]

_GLOBAL_GENERATORS = ("python", "numpy", "torch", "cuda", "other_cuda")


def state_for_rank(
    ranks: Ranks,
    saved_size: int,
    load: Callable[[int], State],
    model: torch.nn.Module,
    extra: Mapping[str, Any],
) -> State:
    """A collective: what this rank restores, made from the states that `load` gives by rank.

    `per_rank` in it names the extra objects that differed between the ranks, and are left out.
    """
    state: State = {}
    versions: dict[str, set[str]] = {}

    def read() -> None:
        # Between them, the ranks read every file.
        for rank in reversed(range(ranks.rank % saved_size, saved_size, ranks.size)):
            state.clear()
            state.update(load(rank))
            for name, value in state.get("extra", {}).items():
                versions.setdefault(name, set()).add(_digest(value))

    ranks.on_each(read)
    generators = {name: each for name, each in extra.items() if isinstance(each, torch.Generator)}
    saved = state.get("extra", {})
    names, first_global, first_extra = ranks.on_first(
        lambda: (
            [name for name in saved if name not in generators],
            state.get("rng_state"),
            {name: saved[name] for name in generators if name in saved},
        )
    )
    kept = {name: saved[name] for name in _common(ranks, names, versions) if name in saved}
    state["per_rank"] = [name for name in saved if name not in kept and name not in first_extra]
    live = {name: each.get_state() for name, each in generators.items()}
    makers: dict[str, Callable[[int], Any]] = {
        name: partial(_torch_state, each.device) for name, each in generators.items()
    }
    state["extra"] = kept | _carry(ranks, list(first_extra), first_extra, live, makers)
    if first_global is not None:
        live = capture_rng(model)
        makers = {"python": _python_state, "numpy": _numpy_state}
        makers |= {"torch": partial(_torch_state, "cpu"), "cuda": partial(_torch_state, "cuda")}
        makers["other_cuda"] = lambda seed: [
            _torch_state("cuda", seed + index) for index in range(len(live["other_cuda"]))
        ]
        state["rng_state"] = _carry(ranks, list(_GLOBAL_GENERATORS), first_global, live, makers)
    return state


def _common(ranks: Ranks, names: list[str], versions: dict[str, set[str]]) -> list[str]:
    """The objects of which all ranks saved the same state."""
    if not names:
        return []
    counts = ranks.highest(*(len(versions.get(name, ())) for name in names))
    alike = are_alike(ranks, [min(versions.get(name, ()), default=None) for name in names])
    return [name for name, n, same in zip(names, counts, alike, strict=True) if same and n == 1]


def _carry(
    ranks: Ranks, names: list[str], first: State, live: State, makers: Mapping[str, Any]
) -> State:
    """The generators' states. Ranks that the script seeded alike stay alike, and others differ.

    Where that is all of them, they go on with the first rank's stream. Otherwise each gets a new
    one, so that no rank draws again what it drew from step 0, or draws what another rank does.
    """
    if not names:
        return {}
    own = [_digest(live[name]) if name in live else None for name in names]
    states = {}
    for name, digest, is_shared in zip(names, own, are_alike(ranks, own), strict=True):
        if digest and is_shared and name in first:
            states[name] = first[name]
        elif digest:
            origin = f"{name} {_digest(first.get(name))} {digest}".encode()
            states[name] = makers[name](int(hashlib.sha256(origin).hexdigest()[:15], 16))
    return states


def _digest(value: Any) -> str:
    return text_digest(each.spec + each.hex for each in batch_digests(value))


def _python_state(seed: int) -> Any:
    return random.Random(seed).getstate()


def _numpy_state(seed: int) -> Any:
    return np.random.RandomState(divmod(seed, 2**32)).get_state()


def _torch_state(device: Any, seed: int) -> torch.Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()
