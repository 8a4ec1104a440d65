"""Records the steps after a save (the witness) or, in a drill, those after loading (the replay)."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from trainkeep.distributed.sharding import first_step_adds_differently
from trainkeep.drill.environment import fingerprint, make_deterministic, software, whereabouts
from trainkeep.drill.injection import Injector
from trainkeep.drill.mode import MINIMUM_STEPS, DrillRequest, current_drill, end_process, write_json
from trainkeep.drill.record import Record, condense, join_ranks
from trainkeep.drill.sketches import Sketcher, sketch_path
from trainkeep.drill.state import TrainingState
from trainkeep.drill.tape import Tape, resolve

logger = logging.getLogger("trainkeep")


@dataclass
class _Window:
    """The steps that follow one save or one load. A note that could not be taken is None."""

    key: Any
    start: Record | None
    steps: list[Record | None] = field(default_factory=list)
    ends_with_weights: bool = True


class Recorder:
    """Notes what a drill compares. Outside the few steps after a save it does nothing.

    A step number is always the count of optimizer steps completed. `optimizer` and `scheduler`
    may be lists. `on_witness(key, witness)` is called on rank 0.

    A witness is gathered on rank 0 by `gather`, or else with one collective on `group`, so every
    rank must make the same calls.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any = None,
        scheduler: Any = None,
        *,
        on_witness: Callable[[Any, Record], None] | None = None,
        group: Any = None,
        gather: Callable[[Any], list[Any]] | None = None,
    ) -> None:
        self._drill = current_drill()
        self._tape = Tape(TrainingState(model, optimizer, scheduler))
        self._on_witness = on_witness
        self._length = self._drill.steps if self._drill else MINIMUM_STEPS
        self._group, self._gather = group, gather
        self._windows: list[_Window] = []
        self._injector: Injector | None = None
        self._times: list[float] = []

    def loaded(self, step: int) -> None:
        """The state is restored and the first step is about to begin. Matters only in a drill."""
        drill = self._drill
        if drill is None or self._windows:
            return
        self._times.append(time.time())
        if drill.double_run:
            make_deterministic()
            # Each weight has a gradient and about three optimizer states.
            count = 5 * len(self._tape.state.weights()) * drill.steps * _world_size()
            self._tape.sketcher = Sketcher(sketch_path(drill.record_path(_rank())), count)
        if drill.injection and drill.injection.rank == _rank():
            self._injector = Injector(drill.injection, self._tape.state)
        self._open(None, step)
        if self._injector:
            self._injector.before_step(1)

    def saved(self, step: int, key: Any = None, digests: "Future[Any] | None" = None) -> None:
        """The state as it is now is what a checkpoint holds. `key` comes back with its witness."""
        if self._drill is None:
            self._open(key, step, digests)

    def saved_apart(
        self,
        step: int,
        key: Any,
        digests: "Future[Any] | None",
        notes: Callable[[], Record],
        *,
        with_steps: bool,
        with_weights: bool,
    ) -> Callable[[], Record | None]:
        """As `saved`, for a caller that keeps the start by itself, without waiting for the steps.

        The function that it returns gives this rank's condensed record of the start, on any
        thread. `notes` go into that. The witness that `on_witness` gets has no tensors there.
        """
        state = self._tape.state
        start = self._safely(lambda: {**self._tape.start(step, digests), "resume": notes()})
        if with_steps:
            self._safely(self._tape.attach)
            bare = start and {"step": start["step"], "rng": start["rng"], "tensors": {}}
            self._windows.append(_Window(key, bare, ends_with_weights=with_weights))
        marks = self._safely(self._fingerprint)
        # Another thread has another stream, which would not wait for the digests.
        on_gpu = state.device.type == "cuda"
        digested = torch.cuda.current_stream(state.device).record_event() if on_gpu else None

        def own() -> Record:
            if digested:
                digested.synchronize()
            return condense({"fingerprint": marks, "start": resolve(start), "steps": []})

        return lambda: self._safely(own) if start and marks else None

    def batch(self, batch: Any, indices: list[Any] | None = None) -> None:
        """A batch or micro-batch of the present step."""
        if self._windows:
            self._safely(self._tape.add_batch, batch, indices)

    def step(self, step: int, loss: Any = None) -> None:
        """The optimizer has stepped. In a drill, the last of these calls ends the process."""
        if not self._windows:
            if self._drill:
                self._drill.refuse("the script began training without resuming from the checkpoint")
            return
        count = len(self._windows[0].steps) + 1
        if self._injector:
            self._injector.after_step(count)
            self._injector.before_step(count + 1)
        is_last = any(
            len(each.steps) + 1 == self._length and each.ends_with_weights for each in self._windows
        )
        moment = self._safely(self._tape.end_step, step, loss, with_weights=is_last)
        for window in self._windows:
            window.steps.append(moment)
        if self._drill:
            self._times.append(time.time())
        while self._windows and len(self._windows[0].steps) == self._length:
            self._close_oldest()

    def finish(self) -> None:
        """Hand over the witness, however short, after training has ended normally on every rank."""
        while self._windows:
            self._close_oldest()

    def _open(self, key: Any, step: int, digests: "Future[Any] | None" = None) -> None:
        self._safely(self._tape.attach)
        self._windows.append(_Window(key, self._safely(self._tape.start, step, digests)))

    def _close_oldest(self) -> None:
        window = self._windows.pop(0)
        if not self._windows:
            self._tape.detach()
        record = self._safely(self._resolve, window)
        if self._drill:
            self._end_drill(self._drill, record)
        record = record and condense(record)
        ranks = [record]
        if self._gather:
            ranks = self._gather(record)
        elif _world_size() > 1:
            ranks = [None] * _world_size()
            dist.gather_object(record, ranks if _rank() == 0 else None, dst=0, group=self._group)
        if self._on_witness and _rank() == 0 and all(ranks):
            self._safely(self._hand_over, window.key, ranks)

    def _hand_over(self, key: Any, ranks: list[Record]) -> None:
        if self._on_witness:
            self._on_witness(key, {**join_ranks(ranks), "ranks": len(ranks)})

    def _resolve(self, window: _Window) -> Record | None:
        if window.start is None or None in window.steps:
            return None
        return {
            "fingerprint": self._fingerprint(),
            "start": resolve(window.start),
            "steps": [resolve(moment) for moment in window.steps if moment],
        }

    def _fingerprint(self) -> Record:
        state = self._tape.state
        layout = {"world_size": _world_size(), "layout": state.layout()}
        if first_step_adds_differently(state.model):
            layout["DDP_buckets"] = "as first built" if self._drill else "rebuilt"
        return {**fingerprint(state.device), **layout}

    def _end_drill(self, drill: DrillRequest, record: Record) -> None:
        record["place"] = whereabouts(self._tape.state.device)
        record["ranks"] = _world_size()
        record["software"] = software()
        record["times"] = self._times
        record["injected"] = self._injector.flipped if self._injector else None
        write_json(drill.record_path(_rank()), record)
        if _world_size() > 1:
            # A launcher takes one rank's early exit for a failure of the others.
            dist.barrier(self._group)
        end_process(0)

    def _safely(self, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Catch recording errors: a real job continues without its witness, a drill cannot."""
        try:
            return action(*args, **kwargs)
        except Exception:
            if self._drill:
                raise
            logger.warning("could not record the witness of a checkpoint", exc_info=True)
            return None


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
