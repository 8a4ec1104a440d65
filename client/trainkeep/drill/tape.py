"""One rank's notes on its training state and on each step, taken without waiting for the device."""

from typing import Any

import torch

from trainkeep.drill.digests import Digest, as_integers, batch_digests, settle, start_digest
from trainkeep.drill.record import Record, json_number, text_digest
from trainkeep.drill.sketches import Sketcher
from trainkeep.drill.state import Named, TrainingState, snapshot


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

    def add_batch(self, batch: Any) -> None:
        self._batch.extend(batch_digests(batch))

    def start(self, step: int) -> Record:
        state = self.state
        tensors = {
            "weights": _digests(state.weights()),
            "buffers": _digests(state.buffers()),
            "optimizer": _digests(state.moments()),
        }
        return {"step": int(step), "rng": state.generators(), "tensors": tensors}

    def end_step(self, step: int, loss: Any, *, with_weights: bool) -> Record:
        if with_weights or self.sketcher:
            self._keep("weights", self.state.weights())
        if self.sketcher:
            self._keep("optimizer", self.state.moments())
            self._keep("buffers", self.state.buffers())
        moment = {
            "step": int(step),
            "loss": snapshot(loss),
            "lr": self._rates or self.state.learning_rates(),
            "scheduler": self.state.scheduler_positions(),
            "batch": self._batch,
            "rng": self.state.generators(),
            "tensors": self._tensors,
            **({"sketches": self._sketches} if self.sketcher else {}),
        }
        self._clear()
        return moment

    def _clear(self) -> None:
        self._batch: list[Digest] = []
        self._rates: list[Any] = []
        self._tensors: dict[str, dict[str, Digest]] = {}
        self._sketches: dict[str, Record] = {}

    def _keep(self, kind: str, tensors: Named) -> None:
        self._tensors[kind] = _digests(tensors)
        if self.sketcher:
            self._sketches[kind] = {
                name: self.sketcher.add(as_integers(tensor)) for name, tensor in tensors.items()
            }

    def _after_update(self, *_: Any) -> None:
        # Here, because the scheduler and zero_grad come before the end of the step.
        self._rates = self.state.learning_rates()
        if self.sketcher:
            self._keep("gradients", self.state.gradients())


def resolve(moment: Record) -> Record:
    """Convert a note from `Tape` to plain JSON. This call waits for the device."""
    tensors = moment["tensors"]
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
