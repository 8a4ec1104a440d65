"""One rank's notes on its training state and on each step, taken without waiting for the device."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from trainkeep.drill.digests import Digest, as_integers, batch_digests, settle, start_digest
from trainkeep.drill.record import Record, bytes_digest, json_number, text_digest
from trainkeep.drill.sketches import Sketcher
from trainkeep.drill.state import Named, TrainingState, snapshot

_WORTH_THREADS = 1 << 24  # Elements.


class Tape:
    """Hooks into the optimizer only between `attach` and `detach`."""

    def __init__(self, state: TrainingState) -> None:
        self.state = state
        # Set for a double-run, which also keeps gradients, moments and a sketch of each tensor.
        self.sketcher: Sketcher | None = None
        self._hooks: list[Any] = []
        self._clear()

    def attach(self) -> None:
        if self._hooks:
            return
        self._clear()
        for optimizer in self.state.optimizers:
            if hasattr(optimizer, "_optimizer_step_post_hooks"):
                self._hooks.append(optimizer.register_step_post_hook(self._after_update))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def add_batch(self, batch: Any, indices: list[Any] | None = None) -> None:
        self._batch.extend(batch_digests(batch))
        self._indices.append(indices)

    def start(self, step: int, digests: "Future[Any] | None" = None) -> Record:
        """`digests` will give the `start_digests` of a copy of the state as it is now."""
        tensors = digests or start_digests(witnessed_tensors(self.state))
        return {"step": int(step), "rng": self.state.generators(), "tensors": tensors}

    def end_step(self, step: int, loss: Any, *, with_weights: bool) -> Record:
        if with_weights or self.sketcher:
            self._keep("weights", self.state.weights())
        if self.sketcher:
            self._keep("optimizer", self.state.moments())
            self._keep("buffers", self.state.buffers())
        moment = {
            "step": int(step),
            "loss": snapshot(loss),
            "lr": list(self._rates.values()) or self.state.learning_rates(),
            "scheduler": self.state.scheduler_positions(),
            "batch": self._batch,
            "rng": self.state.generators(),
            "tensors": self._tensors,
            **({"sketches": self._sketches} if self.sketcher else {}),
        }
        if self._indices and all(self._indices):
            moment["samples"] = _samples(self._indices)
        self._clear()
        return moment

    def _clear(self) -> None:
        self._batch: list[Digest] = []
        self._indices: list[Any] = []
        self._rates: dict[int, Any] = {}
        self._tensors: dict[str, dict[str, Digest]] = {}
        self._sketches: dict[str, Record] = {}

    def _keep(self, kind: str, tensors: Named) -> None:
        self._tensors.setdefault(kind, {}).update(_digests(tensors))
        if self.sketcher:
            sketches = self._sketches.setdefault(kind, {})
            for name, tensor in tensors.items():
                sketches[name] = self.sketcher.add(as_integers(tensor))

    def _after_update(self, *_: Any) -> None:
        # Here, because the scheduler and zero_grad come before the end of the step.
        # ZeRO updates one group at a time, so each call adds to those before it.
        self._rates |= self.state.rates_by_group()
        if self.sketcher:
            self._keep("gradients", self.state.gradients())


def witnessed_tensors(state: TrainingState) -> dict[str, Named]:
    kinds = {"weights": state.weights(), "buffers": state.buffers(), "optimizer": state.moments()}
    return {
        kind: {name: tensor.detach() for name, tensor in named.items()}
        for kind, named in kinds.items()
    }


def start_digests(tensors: dict[str, Named], *, threads: int = 1) -> dict[str, dict[str, Digest]]:
    """`threads` share the work, if there is much of it and no device to do it."""
    everything = [tensor for named in tensors.values() for tensor in named.values()]
    on_cpu = all(each.device.type == "cpu" for each in everything)
    if threads == 1 or not on_cpu or sum(each.numel() for each in everything) < _WORTH_THREADS:
        return {kind: _digests(named) for kind, named in tensors.items()}
    with ThreadPoolExecutor(threads) as pool:
        digests = pool.map(start_digest, everything)
        return {kind: {name: next(digests) for name in named} for kind, named in tensors.items()}


def resolve(moment: Record) -> Record:
    """Convert a note from `Tape` to plain JSON. This call waits for the device."""
    tensors = moment["tensors"]
    tensors = tensors.result() if isinstance(tensors, Future) else tensors
    settle([*moment.get("batch", ()), *(d for kind in tensors.values() for d in kind.values())])
    plain = dict(moment)
    plain["tensors"] = {
        kind: {name: [digest.spec, digest.hex, digest.sharded] for name, digest in named.items()}
        for kind, named in tensors.items()
    }
    if "loss" in moment:
        loss = moment["loss"]
        loss = loss.double().mean() if isinstance(loss, torch.Tensor) else loss
        batch = [digest.spec + digest.hex for digest in moment["batch"]]
        plain["loss"] = None if loss is None else json_number(loss)
        plain["batch"] = text_digest(batch) if batch else None
        plain["lr"] = [json_number(rate) for rate in moment["lr"]]
    return plain


def _digests(tensors: Named) -> dict[str, Digest]:
    return {name: start_digest(tensor) for name, tensor in tensors.items()}


def _samples(batches: list[list[Any]]) -> Record:
    """The digest is a sum, so it does not depend on how ranks and batches share the samples."""
    marks = [int(bytes_digest(repr(index).encode()), 16) for each in batches for index in each]
    return {"batches": len(batches), "count": len(marks), "digest": f"{sum(marks) % 2**64:016x}"}
