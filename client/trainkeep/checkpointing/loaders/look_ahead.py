"""A loader that Accelerate has prepared. It reads one batch ahead of the one that it hands over."""

import weakref
from collections.abc import Callable
from typing import Any

from trainkeep.checkpointing.loaders.generators import Draws, Generators


def is_prepared(loader: Any) -> bool:
    return hasattr(loader, "base_dataloader") and hasattr(loader, "end_of_dataloader")


def is_dispatched(loader: Any) -> bool:
    """Whether rank 0 reads every rank's batches."""
    return is_prepared(loader) and hasattr(type(loader), "_fetch_batches")


class LookAhead:
    """Calls `before_reading` at each place where a resume could take the inner loader up again."""

    def __init__(
        self, loader: Any, generators: Generators, before_reading: Callable[[], None]
    ) -> None:
        self._loader: Callable[[], Any] = weakref.ref(loader)
        self._kind: Any = type(loader)
        self._generators, self._before_reading = generators, weakref.WeakMethod(before_reading)
        # Accelerate's count of epochs as the present one began. None before the first.
        self.epoch: int | None = None
        self._ahead: Draws | None = None
        self._held: Draws | None = None
        self._rng_types = getattr(loader, "rng_types", None)
        loader.begin = self._begin
        if is_dispatched(loader):
            loader._fetch_batches = self._fetch_batches
        else:
            loader._update_state_dict = self._update_state_dict

    @property
    def is_at_end(self) -> bool:
        return self.epoch is not None and bool(self._loader().end_of_dataloader)

    def resume(self, epoch: int, ahead: Draws | None) -> None:
        """`ahead` were the generators before the batch that was read ahead; None at the end."""
        loader = self._loader()
        self.epoch, self._ahead = epoch, ahead
        loader.iteration, loader.end_of_dataloader = epoch + (ahead is None), ahead is None
        if ahead:  # Or it would give all ranks the first one's generators, as an epoch begins.
            loader.rng_types = None

    def _begin(self) -> None:
        loader = self._loader()
        self._kind.begin(loader)
        self.epoch = loader.iteration
        if self._ahead:
            loader.rng_types, self._held = self._rng_types, self._generators.everything()
            self._generators.restore(self._ahead)
            self._ahead = None

    def _update_state_dict(self) -> None:
        self._catch_up()
        self._tell()
        self._kind._update_state_dict(self._loader())

    def _fetch_batches(self, iterator: Any) -> Any:
        self._tell()
        try:
            return self._kind._fetch_batches(self._loader(), iterator)
        finally:
            self._catch_up()

    def _tell(self) -> None:
        if before_reading := self._before_reading():
            before_reading()

    def _catch_up(self) -> None:
        """The batch that had been read ahead has been read again, with the same random numbers."""
        held, self._held = self._held, None
        if held:
            self._generators.restore(held)
