"""One rank's position in its data, across epochs and restarts."""

import logging
from collections.abc import Iterator
from typing import Any

from trainkeep.api.errors import StateMismatch
from trainkeep.errors import TrainkeepError

logger = logging.getLogger("trainkeep")


def steps_after(samples: int, micro_batch: int, global_batch: int) -> int:
    """The optimizer steps that `samples` make. A short last micro-batch counts as a whole one."""
    return -(-samples // micro_batch) // (global_batch // micro_batch)


def announce_epoch(loader: Any, epoch: int) -> None:
    for holder in (_sampler_of(loader), getattr(loader, "dataset", None)):
        if holder is not None and hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(batches, "sampler", getattr(loader, "sampler", None))


class DataPosition:
    """Draws batches from a loader, epoch after epoch, and saves and restores its place."""

    def __init__(self, loader: Any, world_size: int, global_batch_size: int | None) -> None:
        self.loader = loader
        self.epoch = 0
        self._sampler = _sampler_of(loader)
        # Batches in finished epochs. None until batches are drawn through this object.
        self._earlier_batches: int | None = None
        self._drawn = 0
        # Kept between calls of `draw`: a new iterator would begin the epoch again.
        self._rest_of_epoch: Iterator[Any] | None = None
        self._replicas = getattr(self._sampler, "num_replicas", world_size)
        self._global_batch = global_batch_size
        batches = getattr(loader, "batch_sampler", None)
        self._micro_batch = getattr(batches, "batch_size", getattr(loader, "batch_size", None))
        if global_batch_size and (
            not self._micro_batch or global_batch_size % (self._micro_batch * self._replicas)
        ):
            raise TrainkeepError(
                f"global_batch_size={global_batch_size} is not a multiple of the loader's batch "
                f"size ({self._micro_batch}) times the {self._replicas} data-parallel ranks."
            )
        if not self._is_stateful:
            logger.warning(
                "%s has no state_dict(), so a resume begins its epoch again. "
                "Use torchdata's StatefulDataLoader.",
                type(loader).__name__,
            )

    @property
    def _is_stateful(self) -> bool:
        return hasattr(self.loader, "state_dict")

    def draw(self, epochs: int | None) -> Iterator[Any]:
        self._earlier_batches = self._earlier_batches or 0
        barren_epochs = 0
        while epochs is None or self.epoch < epochs:
            if self._rest_of_epoch is None:
                announce_epoch(self.loader, self.epoch)
                self._rest_of_epoch = iter(self.loader)
            barren_epochs += 1
            for batch in self._rest_of_epoch:
                barren_epochs = 0
                self._drawn += 1
                yield batch
            # One empty epoch is normal: it follows a resume just after an epoch's last batch.
            if barren_epochs > 1:
                raise TrainkeepError("The loader yields no batches.")
            self._earlier_batches += self._drawn
            self._drawn, self._rest_of_epoch = 0, None
            self.epoch += 1

    def state_dict(self) -> dict[str, Any]:
        if self._earlier_batches is None:  # The user's own loop sets the epoch.
            self.epoch = getattr(self._sampler, "epoch", 0)
        state = {
            "epoch": self.epoch,
            "earlier_batches": self._earlier_batches,
            "batches": self._drawn,
            "samples": self._samples(),
            "micro_batch": self._micro_batch,
            "num_workers": getattr(self.loader, "num_workers", 0),
        }
        if self._is_stateful:
            state["loader"] = self.loader.state_dict()
        if getattr(self.loader, "generator", None) is not None:
            state["generator"] = self.loader.generator.get_state()
        return state

    def check_fit(self, state: dict[str, Any], step: int) -> None:
        """Refuse a position that this loader cannot take up, or that belongs to another step."""
        workers = getattr(self.loader, "num_workers", 0)
        if self._is_stateful and "loader" not in state:
            raise StateMismatch("The checkpoint holds no state for the data loader.", "data")
        if self._is_stateful and state["num_workers"] != workers:
            raise StateMismatch(
                f"The loader's state was saved with num_workers={state['num_workers']}, "
                f"and this job has num_workers={workers}."
            )
        if state["micro_batch"] != self._micro_batch:
            raise StateMismatch(
                f"The loader's state was saved with batch_size={state['micro_batch']}, "
                f"and this job has batch_size={self._micro_batch}."
            )
        if self._global_batch and self._micro_batch and state["samples"] is not None:
            steps = steps_after(
                state["samples"], self._micro_batch, self._global_batch // self._replicas
            )
            if steps != step:
                raise StateMismatch(
                    f"{state['samples'] * self._replicas:,} samples were consumed, which make "
                    f"{steps:,} steps at a global batch of {self._global_batch}, but the "
                    f"checkpoint is at step {step}.",
                    "data",
                )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._drawn = state["epoch"], state["batches"]
        self._earlier_batches = state["earlier_batches"]
        announce_epoch(self.loader, self.epoch)
        if self._is_stateful and "loader" in state:
            self.loader.load_state_dict(state["loader"])
            # This makes the iterator now, and the next `iter(loader)` returns it. Making one
            # draws a seed, which must happen before the generators are restored.
            self.loader.state_dict()
        else:
            self._earlier_batches = (self._earlier_batches or 0) + self._drawn
            self._drawn = 0
        if "generator" in state and getattr(self.loader, "generator", None) is not None:
            self.loader.generator.set_state(state["generator"])

    def skip_to_next_epoch(self, state: dict[str, Any], step: int) -> None:
        """Start the next epoch when the saved position does not fit this loader.

        No sample is then seen twice in an epoch, and counting continues.
        """
        self.epoch = state["epoch"] + 1
        if self._global_batch and self._micro_batch:
            per_step = self._global_batch // (self._micro_batch * self._replicas)
            self._earlier_batches = step * per_step

    def _samples(self) -> int | None:
        """What this rank has consumed, with each finished epoch rounded up to whole batches."""
        if self._earlier_batches is None or not self._micro_batch:
            return None
        in_epoch = self._drawn * self._micro_batch
        if hasattr(self._sampler, "__len__"):
            in_epoch = min(in_epoch, len(self._sampler))
        return self._earlier_batches * self._micro_batch + in_epoch
