"""One rank's position in its data, across epochs and restarts."""

import copy
import logging
from collections.abc import Iterator
from typing import Any

from trainkeep.api.errors import OnMismatch, StateMismatch
from trainkeep.checkpointing.loaders.cursor import Cursor
from trainkeep.checkpointing.loaders.look_ahead import is_prepared
from trainkeep.errors import TrainkeepError

logger = logging.getLogger("trainkeep")

_LOST_PLACE = (
    "The script ran through the training loader by itself in mid-epoch, so the loader has lost "
    "its place. Evaluate with a second loader."
)

_OWN_PASS = (
    "The script's own loop was in mid-epoch of a loader that has no state_dict(), so that epoch "
    "would begin again."
)
_WAYS_TO_FOLLOW = (
    "Take the batches from session.batches(), or use torchdata's StatefulDataLoader. If the "
    "script finds its place by itself, leave the loader out of trainkeep.start()."
)

# The key under which a GlobalBatchSampler's position is saved.
GLOBAL = "global"


def steps_after(samples: int, micro_batch: int, global_batch: int) -> int:
    """The optimizer steps that `samples` make. A short last micro-batch counts as a whole one."""
    return -(-samples // micro_batch) // (global_batch // micro_batch)


def announce_epoch(loader: Any, epoch: int) -> None:
    prepared = loader if is_prepared(loader) else None
    for holder in (prepared, _sampler_of(loader), getattr(loader, "dataset", None)):
        if holder is not None and hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)


def other_world_size(saved: int, now: int) -> StateMismatch:
    """The refusal of a position that belongs to each rank. `exact=False` does not lift it."""
    return StateMismatch(
        f"The checkpoint was saved with a world size of {saved}, and this job's is {now}. Each "
        "rank's data position is its own, so going on would drop or repeat samples. Resume on "
        f"{saved} ranks; or pass a new data_version= to give up the rest of this epoch. A run that "
        "reads through trainkeep.GlobalBatchSampler resumes on any number of ranks."
    )


def _sampler_of(loader: Any) -> Any:
    batches = getattr(loader, "batch_sampler", None)
    return getattr(batches, "sampler", getattr(loader, "sampler", None))


def _share_of(loader: Any, world_size: int) -> tuple[int | None, int]:
    """The samples in one of this rank's batches, and the ranks that take different ones."""
    batches = getattr(loader, "batch_sampler", None)
    size = getattr(batches, "batch_size", getattr(loader, "batch_size", None))
    replicas = getattr(_sampler_of(loader), "num_replicas", world_size)
    if is_prepared(loader):
        replicas = getattr(batches, "num_processes", replicas)
        if size and any(getattr(each, "split_batches", False) for each in (loader, batches)):
            size //= replicas
    return size, replicas


class DataPosition:
    """Draws batches from a loader, epoch after epoch, and saves and restores its place."""

    # Whether the position means the same on any number of ranks.
    is_global = False

    def __init__(self, loader: Any, world_size: int, global_batch_size: int | None) -> None:
        self.loader = loader
        self.epoch = 0
        # The user has said that the data is other than the checkpoint's.
        self.may_change = False
        self._world_size, self._global_batch = world_size, global_batch_size
        self._sampler = _sampler_of(loader)
        self._micro_batch, self._replicas = _share_of(loader, world_size)
        self._check_global_batch()
        self._cursor = Cursor(loader, sampler_is_global=self.is_global)
        # Batches in finished epochs. None until batches are drawn through this object.
        self._earlier_batches: int | None = None
        self._drawn = 0
        # Kept between calls of `draw`: a new iterator would begin the epoch again.
        self._rest_of_epoch: Iterator[Any] | None = None
        # The restored position and the loader's signs there, until the first batch is drawn.
        self._restored: tuple[dict[str, Any], Any] | None = None
        self._has_stepped = False
        # The loader's epoch at the last step, which may have been before a resume.
        self._stepped_in: int | None = None
        # The epoch that the script's own loop had finished before a resume.
        self._finished_epoch: int | None = None
        if not self._cursor.can_resume:
            logger.warning(
                "%s has no state_dict(), so a resume begins its epoch again. Use %s.",
                type(loader).__name__,
                "use_stateful_dataloader=True"
                if is_prepared(loader)
                else "torchdata's StatefulDataLoader",
            )

    def draw(self, epochs: int | None) -> Iterator[Any]:
        self._earlier_batches = self._earlier_batches or 0
        barren_epochs = 0
        while epochs is None or self.epoch < epochs:
            if self._rest_of_epoch is None:
                announce_epoch(self.loader, self.epoch)
                self._rest_of_epoch = self._batches_of_epoch()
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

    def undo_peeks(self) -> None:
        """`next(iter(loader))` after a resume uses up the restored iterator: make it again."""
        restored, self._restored = self._restored, None
        if restored and restored[1] != self._cursor.signs():
            earlier = self._earlier_batches
            self._load(restored[0])
            self._earlier_batches = earlier

    def note_step(self) -> None:
        is_first, self._has_stepped, self._restored = not self._has_stepped, True, None
        self._stepped_in = self._epoch_of_loader()
        is_followed = (
            self._earlier_batches is not None or self._cursor.is_stateful or self.is_global
        )
        if is_first and self._cursor.can_resume and not is_followed:
            logger.warning(
                "%s has no state_dict(), so a resume from a save in mid-epoch will be refused. %s",
                type(self.loader).__name__,
                _WAYS_TO_FOLLOW,
            )

    def state_dict(self) -> dict[str, Any]:
        epoch, is_over = self.epoch, False
        if self._earlier_batches is None:  # The user's own loop sets the epoch.
            epoch = self._epoch_of_loader() or 0
            was_over = not self._has_stepped and epoch == self._finished_epoch
            is_over = was_over or (self._cursor.is_past_own_pass and epoch == self._stepped_in)
            self.epoch = epoch + is_over
        if self._cursor.has_lost_place:
            logger.error("A resume from this save will be refused. %s", _LOST_PLACE)
        return {
            "has_lost_place": self._cursor.has_lost_place,
            "is_within_own_pass": self._cursor.is_within_own_pass and self._has_stepped,
            "is_own_epoch_over": is_over,
            "epoch": epoch,
            "earlier_batches": self._earlier_batches,
            "batches": self._drawn,
            "samples": self._samples(),
            "micro_batch": self._micro_batch,
            "num_workers": getattr(self.loader, "num_workers", 0),
            **self._cursor.state_dict(),
        }

    def check_fit(self, state: dict[str, Any], step: int) -> None:
        """Refuse a position that this loader cannot take up, or that belongs to another step."""
        self._check_loader(state)
        self._check_step(state, step)

    def restore(
        self, state: dict[str, Any], step: int, saved_world_size: int, on_mismatch: OnMismatch
    ) -> None:
        """Go on from `state`. If it does not fit and `on_mismatch` allows, at the next epoch."""
        tell = (lambda _: None) if self.may_change else on_mismatch
        if saved_world_size != self._world_size and not (self.is_global and GLOBAL in state):
            if not self.may_change:
                raise other_world_size(saved_world_size, self._world_size)
            self._skip_to_next_epoch(state, step)
            return
        try:
            self._check_loader(state)
            differences = self._load(copy.deepcopy(state))  # A dataset may go on using its part.
        except StateMismatch as mismatch:
            tell(mismatch)
            self._skip_to_next_epoch(state, step)
            return
        if self._earlier_batches is not None and self._cursor.has_begun:
            self._restored = state, self._cursor.signs()
        if state.get("is_within_own_pass"):
            tell(StateMismatch(f"{_OWN_PASS} {_WAYS_TO_FOLLOW}", "data"))
        for difference in differences:
            tell(StateMismatch(difference))
        try:
            self._check_step(state, step)
        except StateMismatch as mismatch:
            tell(mismatch)
            self.count_from(step)

    def count_from(self, step: int) -> None:
        """Take the present position for that of this step."""
        if self._global_batch and self._micro_batch:
            per_step = self._global_batch // (self._micro_batch * self._replicas)
            self._earlier_batches = step * per_step - self._drawn

    def _epoch_of_loader(self) -> int | None:
        counted = self._cursor.epoch
        return getattr(self._sampler, "epoch", None) if counted is None else counted

    def _batches_of_epoch(self) -> Iterator[Any]:
        return self._cursor.rest_of_epoch(self.loader)

    def _check_global_batch(self) -> None:
        size = self._global_batch
        if size and (not self._micro_batch or size % (self._micro_batch * self._replicas)):
            raise TrainkeepError(
                f"global_batch_size={size} is not a multiple of the loader's batch "
                f"size ({self._micro_batch}) times the {self._replicas} data-parallel ranks."
            )

    def _check_loader(self, state: dict[str, Any]) -> None:
        workers, is_stateful = getattr(self.loader, "num_workers", 0), self._cursor.is_stateful
        if GLOBAL in state:
            raise StateMismatch(
                "The data position is that of a GlobalBatchSampler, and this loader has none."
            )
        if state.get("has_lost_place"):
            raise StateMismatch(_LOST_PLACE, "data")
        if is_stateful and "loader" not in state:
            raise StateMismatch("The checkpoint holds no state for the data loader.", "data")
        if is_stateful and state["num_workers"] != workers:
            raise StateMismatch(
                f"The loader's state was saved with num_workers={state['num_workers']}, "
                f"and this job has num_workers={workers}."
            )
        if state["micro_batch"] != self._micro_batch:
            raise StateMismatch(
                f"The loader's state was saved with batch_size={state['micro_batch']}, "
                f"and this job has batch_size={self._micro_batch}."
            )

    def _check_step(self, state: dict[str, Any], step: int) -> None:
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

    def _load(self, state: dict[str, Any]) -> list[str]:
        """Return what will not be as it was, although no sample is dropped or repeated."""
        announce_epoch(self.loader, state["epoch"])
        is_placed = self._cursor.load_state_dict(state, is_within_epoch=state["batches"] > 0)
        self.epoch, self._drawn = state["epoch"], state["batches"]
        self._earlier_batches = state["earlier_batches"]
        if state.get("is_own_epoch_over"):
            self._finished_epoch, self.epoch = self.epoch, self.epoch + 1
        elif not self._cursor.has_ended:
            self._stepped_in = self._epoch_of_loader()
        if not is_placed and self._drawn:
            self._earlier_batches = (self._earlier_batches or 0) + self._drawn
            self._drawn = 0
        return []

    def _skip_to_next_epoch(self, state: dict[str, Any], step: int) -> None:
        """No sample is then seen twice in an epoch, and counting continues."""
        self.epoch = state["epoch"] + 1
        announce_epoch(self.loader, self.epoch)
        self.count_from(step)

    def _samples(self) -> int | None:
        """What this rank has consumed, with each finished epoch rounded up to whole batches."""
        if self._earlier_batches is None or not self._micro_batch:
            return None
        in_epoch = self._drawn * self._micro_batch
        if hasattr(self._sampler, "__len__"):
            in_epoch = min(in_epoch, len(self._sampler))
        return self._earlier_batches * self._micro_batch + in_epoch


def restore_position(
    data: DataPosition | None,
    saved: dict[str, Any] | None,
    facts: dict[str, Any],
    world_size: int,
    on_mismatch: OnMismatch,
) -> None:
    """`facts` are the checkpoint's step and world size."""
    if data and saved:
        data.restore(saved, facts["step"], facts["world_size"], on_mismatch)
    elif data:
        if not data.may_change:
            on_mismatch(StateMismatch("The checkpoint holds no data position.", "data"))
        data.count_from(facts["step"])
    elif facts["world_size"] != world_size:
        on_mismatch(
            StateMismatch(
                f"The checkpoint was saved with a world size of {facts['world_size']}, and this "
                f"job's is {world_size}. Without a loader, nothing shows that no sample is "
                "dropped or repeated: pass one that has a trainkeep.GlobalBatchSampler."
            )
        )
