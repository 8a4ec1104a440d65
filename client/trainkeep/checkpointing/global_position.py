"""The data position of a loader that has a `GlobalBatchSampler`. It is the same on every rank."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainkeep.api.errors import OnMismatch, StateMismatch
from trainkeep.checkpointing.data_position import GLOBAL, DataPosition, announce_epoch
from trainkeep.checkpointing.global_sampler import GlobalBatchSampler, Place
from trainkeep.checkpointing.loaders.generators import holders_in
from trainkeep.checkpointing.loaders.look_ahead import is_prepared
from trainkeep.checkpointing.loaders.order import has_state
from trainkeep.distributed.agreement import are_alike
from trainkeep.distributed.ranks import Ranks
from trainkeep.errors import TrainkeepError


def position_in(loader: Any, ranks: Ranks, global_batch_size: int | None) -> DataPosition | None:
    """A collective: the kind of position that suits the loader, if this rank has one."""
    inner = loader.base_dataloader if is_prepared(loader) else loader
    samplers = (each for _, each in holders_in(inner) if isinstance(each, GlobalBatchSampler))
    sampler = next(samplers, None)
    _require_agreement(sampler, ranks)
    if sampler is not None:
        return GlobalPosition(loader, sampler, ranks.size, global_batch_size)
    return None if loader is None else DataPosition(loader, ranks.size, global_batch_size)


class GlobalPosition(DataPosition):
    """It counts the batches that the script was handed, not those that workers were asked for."""

    is_global = True

    def __init__(
        self,
        loader: Any,
        sampler: GlobalBatchSampler,
        world_size: int,
        global_batch_size: int | None,
    ) -> None:
        _require_direct_use(loader, sampler)
        self._global = sampler
        super().__init__(loader, world_size, global_batch_size)
        self._keeps_dataset = self._cursor.is_stateful and has_state(loader.dataset)
        # Where this process took up the data, and the global batches before that.
        self._origin = Place(0)
        self._batches_before: int | None = 0
        # The batches from before the resume that the restored iterator counts.
        self._counted_before = 0
        whereabouts = weakref.WeakMethod(self._whereabouts)
        sampler.whereabouts = lambda: (whereabouts() or (lambda: (Place(0), 0)))()

    def draw(self, epochs: int | None) -> Iterator[Any]:
        if self._is_own_loop:  # The script may have given the sampler a position itself.
            self.epoch = self._global.epoch
        return super().draw(epochs)

    def restore(
        self, state: dict[str, Any], step: int, saved_world_size: int, on_mismatch: OnMismatch
    ) -> None:
        super().restore(state, step, saved_world_size, on_mismatch)
        self.count_from(step)

    def count_from(self, step: int) -> None:
        self._batches_before = step * self._batches_a_step()

    def state_dict(self) -> dict[str, Any]:
        place = self._global.advance(*self._whereabouts())
        if self._is_own_loop:
            self.epoch = place.epoch
        # Gradients are not saved, so a global batch that has only been begun is taken again.
        whole = Place(place.epoch, place.samples)
        state = {
            "epoch": self.epoch,
            GLOBAL: self._global.state_at(whole),
            "global_batches": self._batches_until(whole),
            "layout": self._layout(),
            "has_begun": self._cursor.has_begun,
            "has_ended": self._cursor.has_ended and not self._is_own_loop,
            "generators": self._cursor.own_generators(),
        }
        if self._keeps_dataset and not place.part:
            state["loader"] = self.loader.state_dict()
            state["has_begun"] = True
        return state

    @property
    def _is_own_loop(self) -> bool:
        return self._earlier_batches is None

    def _whereabouts(self) -> tuple[Place, int]:
        """Where the present pass began, and how many of its batches the script has been handed."""
        if not self._is_own_loop:
            is_resumed = self.epoch == self._origin.epoch
            return self._origin if is_resumed else Place(self.epoch), self._drawn
        began_at = self._global.began_at
        before = self._counted_before if began_at is self._origin else 0
        return began_at, self._cursor.handed_over - before

    def _batches_of_epoch(self) -> Iterator[Any]:
        for number, batch in enumerate(super()._batches_of_epoch()):
            if not number:
                self._follow_sampler()
            yield batch
        if not self._drawn:
            self._follow_sampler()

    def _follow_sampler(self) -> None:
        """With a format of its own, the script restores the loader."""
        if (began_at := self._global.began_at) != self._whereabouts()[0]:
            self._origin, self.epoch, self._batches_before = began_at, began_at.epoch, None

    def _batches_until(self, place: Place) -> int | None:
        if self._is_own_loop or self._batches_before is None:
            return None
        sampler, origin = self._global, self._origin
        epochs = (place.epoch - origin.epoch) * sampler.steps_per_epoch
        taken = epochs + sampler.steps_after(origin.samples) - sampler.steps_after(place.samples)
        return self._batches_before + taken

    def _batches_a_step(self) -> int:
        size = self._global.global_batch_size
        return (self._global_batch or size) // size

    def _layout(self) -> list[int]:
        sampler = self._global
        shares = [sampler.num_replicas, sampler.rank, sampler.micro_batch_size]
        return [self._world_size, *shares, self.loader.num_workers]

    def _check_global_batch(self) -> None:
        if self._global_batch and self._global_batch % self._global.global_batch_size:
            raise TrainkeepError(
                f"global_batch_size={self._global_batch} is not a multiple of the sampler's "
                f"({self._global.global_batch_size})."
            )

    def _check_loader(self, state: dict[str, Any]) -> None:
        if GLOBAL not in state:
            raise StateMismatch(
                "The data position is not that of a GlobalBatchSampler. To change over to one, "
                "pass a new data_version=: it begins with the next epoch."
            )
        if change := self._global.other_order_in(state[GLOBAL]):
            raise StateMismatch(change, "data")

    def _check_step(self, state: dict[str, Any], step: int) -> None:
        batches = state["global_batches"]
        if batches is not None and batches != step * self._batches_a_step():
            raise StateMismatch(
                f"{batches:,} global batches were consumed, but the checkpoint is at step {step}. "
                "Call end_step() once for each, where the sampler's ends_step is true.",
                "data",
            )

    def _load(self, state: dict[str, Any]) -> list[str]:
        sampler, saved = self._global, state[GLOBAL]
        differences = []
        if (size := saved["shares"][0]) != sampler.global_batch_size:
            differences.append(
                f"The data position was saved with global_batch_size={size}, and this job has "
                f"{sampler.global_batch_size}. The next sample is the same, but not the batches."
            )
        is_same_layout = state["layout"] == self._layout()
        if self._keeps_dataset and not (is_same_layout and "loader" in state):
            differences.append(
                "The dataset's state_dict() is that of each rank and worker, and can be restored "
                "only with as many of them, and at the end of a step."
            )
        announce_epoch(self.loader, state["epoch"])
        sampler.load_state_dict(saved)
        origin = sampler.began_at
        if state["has_begun"]:
            loader_state = state["loader"] if self._keeps_dataset and not differences else None
            self._cursor.make_iterator(loader_state, None, has_ended=state["has_ended"])
            if not state["has_ended"]:
                self._cursor.reopen()
        if state["layout"][0] == self._world_size:
            self._cursor.restore_own_generators(state["generators"])
        self.epoch = sampler.epoch = origin.epoch
        self._origin = sampler.began_at = origin
        self._counted_before = self._cursor.handed_over
        if state["global_batches"] is not None:
            self._earlier_batches = 0
        return differences

    def _skip_to_next_epoch(self, state: dict[str, Any], step: int) -> None:
        self._origin = Place(state["epoch"] + 1)
        super()._skip_to_next_epoch(state, step)
        self._global.began_at = self._origin


def _require_direct_use(loader: Any, sampler: GlobalBatchSampler) -> None:
    if is_prepared(loader):
        raise TrainkeepError(
            "GlobalBatchSampler already gives each rank its share, so do not pass its loader to "
            "Accelerate's prepare(). Move each batch to the device yourself."
        )
    if not isinstance(loader, DataLoader) or loader._index_sampler is not sampler:
        raise TrainkeepError("Pass GlobalBatchSampler to a DataLoader as batch_sampler=.")
    if not getattr(loader, "in_order", True):
        raise TrainkeepError("With GlobalBatchSampler, the loader must keep in_order=True.")


def _require_agreement(sampler: GlobalBatchSampler | None, ranks: Ranks) -> None:
    """Ranks that disagree would drop and repeat samples from the first step on."""
    own = (0, 0, 0) if sampler is None else (1, sampler.rank, sampler.rank**2)
    holders, places, squares = ranks.total(*own)
    if not holders:
        return
    settings = None
    if sampler is not None:
        shares = (sampler.global_batch_size, sampler.micro_batch_size, sampler.num_replicas)
        settings = repr((sampler.order(), sampler.drop_last, shares))
    if not are_alike(ranks, [settings])[0]:
        raise TrainkeepError(
            "GlobalBatchSampler must have the same dataset length, seed and sizes on every rank."
        )

    def check_places() -> None:
        if sampler is None:
            return
        count = sampler.num_replicas
        if sampler.spans_world and count != ranks.size:
            raise TrainkeepError("Make GlobalBatchSampler after init_process_group().")
        expected = (sum(range(count)), sum(each**2 for each in range(count)))
        if holders % count or (places, squares) != tuple(holders // count * n for n in expected):
            raise TrainkeepError(
                f"The job's ranks do not take each of the sampler's {count} shares equally often. "
                "Pass it the size of the data-parallel group, and this rank's place in that."
            )

    ranks.on_each(check_places)
