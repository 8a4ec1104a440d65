"""A loader's place within its epoch."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainkeep.checkpointing.loaders.generators import Draws, Generators, holders_in, plain
from trainkeep.checkpointing.loaders.look_ahead import LookAhead, is_prepared
from trainkeep.checkpointing.loaders.order import Order, Tap, has_state, keeps_its_place


@dataclass
class _Moment:
    """The loader just before it reads the batch with which a resume would begin."""

    handed_over: int
    start: int
    count: int
    is_over: bool
    loader: Any
    draws: Draws | None = None


class Cursor:
    """Sees each iterator that a torch `DataLoader` makes, and can make it again.

    Of any other loader it only saves and restores the `state_dict()`. It lives as long as the
    loader, which it does not keep alive: that would leave the loader's workers running.
    """

    def __init__(self, loader: Any, *, sampler_is_global: bool = False) -> None:
        inner = loader.base_dataloader if is_prepared(loader) else loader
        self._is_torch = isinstance(inner, DataLoader)
        self._inner: Callable[[], Any] = weakref.ref(inner) if self._is_torch else lambda: inner
        self.is_stateful = hasattr(inner, "state_dict")
        self._generators = Generators(weakref.proxy(inner) if self._is_torch else inner)
        self._sampler_is_global = sampler_is_global
        self._tap = self._make_tap(inner) if self._is_torch and not sampler_is_global else None
        if self._tap is None:
            self._generators.leave_samplers_alone()
        self._iterator: Any = None
        self._ready: Any = None
        # Of the script's own latest pass through a plain loader, which is not restored.
        self._unfollowed: Any = None
        self._origin: Draws | None = None
        self._moment: _Moment | None = None
        self._restored: tuple[Any, dict[str, Any]] | None = None
        self._is_expected = self._is_driven = self._has_ended = self._ends_at_once = False
        self._is_within_epoch = False
        # Whether the script began a pass of its own in this epoch, whose place the loader keeps.
        self.has_lost_place = False
        self._ahead = None
        if is_prepared(loader):
            self._ahead = LookAhead(loader, self._generators, self._note_moment)
        if self._is_torch:
            self._adopt_iterator(inner)
            inner._get_iterator = self._get_iterator

    @property
    def can_resume(self) -> bool:
        return self.is_stateful or self._sampler_is_global or self._tap is not None

    @property
    def epoch(self) -> int | None:
        """The epoch, if the loader counts them itself."""
        return self._ahead.epoch if self._ahead else None

    @property
    def handed_over(self) -> int:
        """How many batches the present iterator counts."""
        return getattr(self._iterator, "_num_yielded", 0)

    @property
    def has_begun(self) -> bool:
        return self._iterator is not None

    @property
    def has_ended(self) -> bool:
        if self._ahead:
            return self._ahead.is_at_end
        return getattr(self._iterator, "_finished", self._has_ended)

    @property
    def is_within_own_pass(self) -> bool:
        """Whether the script's own loop is in mid-epoch, where a resume cannot take it up."""
        taken = getattr(self._unfollowed, "_num_yielded", 0)
        try:
            return 0 < taken < len(self._inner())
        except TypeError:  # An endless sampler has no epochs.
            return False

    @property
    def is_past_own_pass(self) -> bool:
        """Whether the script's own loop would get a whole new pass after a resume."""
        has_taken = getattr(self._unfollowed, "_num_yielded", 0) > 0
        return self.has_ended or (has_taken and not self.is_within_own_pass)

    def rest_of_epoch(self, loader: Any) -> Iterator[Any]:
        ends_at_once, self._ends_at_once = self._ends_at_once, False
        if not ends_at_once:
            self._is_expected = self._is_driven = True
            self._has_ended = self.has_lost_place = False
            self._unfollowed = None
            for batch in loader:
                self._is_expected, self._is_within_epoch = False, True
                yield batch
            self._is_expected, self._is_within_epoch, self._has_ended = False, False, True

    def state_dict(self) -> dict[str, Any]:
        # Until a restored iterator has moved, it cannot be relied on to say where it is.
        if self._restored and self._restored[0] == self.signs():
            return {**self._restored[1], "generators": self.own_generators()}
        is_ahead = self._ahead and self._moment and not self.has_ended
        moment = self._moment if is_ahead and self._moment else self._now()
        state = {"generators": self.own_generators(), "iterator": None}
        if self.is_stateful:
            state["loader"] = moment.loader
        if self.has_begun and self.can_resume:
            order = self._order
            state["iterator"] = {
                "origin": plain(self._origin),
                "handed_over": moment.handed_over,
                "start": moment.start,
                "order": order and order.recipe(moment.start, moment.count, is_over=moment.is_over),
                "has_ended": self.has_ended,
                "ahead": plain(moment.draws),
                "epoch": self.epoch,
            }
        return state

    def load_state_dict(self, state: dict[str, Any], *, is_within_epoch: bool) -> bool:
        """Return whether the loader now goes on where it was. Raises if its order has changed."""
        saved, inner = state.get("iterator"), self._inner()
        has_state = self.is_stateful and "loader" in state
        is_placed = has_state or bool(saved and saved["order"] and self._tap is not None)
        if is_placed:
            if saved and saved["order"] and self._tap is not None:
                self._tap.prepare(saved["order"], saved["start"])
            ended = bool(saved and saved["has_ended"])
            loader_state = state["loader"] if has_state else None
            self.make_iterator(loader_state, saved and saved["origin"], has_ended=ended)
            if saved and has_state and self.has_begun:
                self._recount(saved["handed_over"])
            if saved and self._ahead and saved["epoch"] is not None:
                self._ahead.resume(saved["epoch"], saved["ahead"])
                self._ends_at_once = ended and is_within_epoch
            kept = {name: each for name, each in state.items() if name in ("iterator", "loader")}
            self._restored = (self.signs(), kept) if saved else None
        self._generators.restore(state.get("generators"))
        if "generator" in state and getattr(inner, "generator", None) is not None:
            inner.generator.set_state(state["generator"])  # As release 1.0 saved it.
        return is_placed

    def own_generators(self) -> Draws:
        return plain(self._generators.own())

    def restore_own_generators(self, draws: Draws) -> None:
        self._generators.restore(draws)

    def make_iterator(self, loader_state: Any, origin: Draws | None, *, has_ended: bool) -> None:
        """Make the iterator that the next `iter(loader)` returns, or takes for a finished one.

        Making one draws a seed, which must happen before the generators are restored.
        """
        inner = self._inner()
        self._is_expected = True
        with self._generators.as_they_were(origin):
            if not self.is_stateful:
                made = self._get_iterator()
                self._ready = None if has_ended else made
                inner._iterator = made if has_ended and inner.persistent_workers else None
            else:
                if loader_state is not None:
                    inner.load_state_dict(loader_state)
                else:  # A look at a batch leaves one behind, which the loader would keep.
                    inner._iterator = None
                inner.state_dict()
                if has_ended and self.has_begun:
                    _run_out(self._iterator)
        self._is_expected, self._has_ended = False, has_ended
        if self._tap is not None:
            self._tap.ready = None

    def reopen(self) -> None:
        """The next `iter(loader)` goes on with the restored iterator, though it has no more."""
        if self.is_stateful:
            self._iterator._finished = False

    @property
    def _order(self) -> Order | None:
        order = None if self._tap is None else self._tap.order
        return order if order and order.at_iter is not None else None

    def _recount(self, handed_over: int) -> None:
        """torchdata counts twice the batches that it skips of a stream without state.

        The next resume would then skip twice as many.
        """
        if surplus := self.handed_over - handed_over:
            self._iterator._num_yielded -= surplus
            if snapshot := getattr(self._iterator, "_snapshot", None):
                snapshot["_snapshot_step"] = max(snapshot["_snapshot_step"] - surplus, 0)

    def signs(self) -> tuple[Any, ...]:
        """What changes whenever the loader moves."""
        sampler_iterator = getattr(self._iterator, "_sampler_iter", None)
        return sampler_iterator, self.handed_over, self.has_ended, self.epoch

    def _note_moment(self) -> None:
        self._moment = self._now()
        self._moment.draws = self._generators.everything()

    def _now(self) -> _Moment:
        loader = self._inner().state_dict() if self.is_stateful else None
        # With workers, the loader's state is that of its last snapshot.
        start = getattr(self._iterator, "_snapshot", {}).get("_snapshot_step", self.handed_over)
        if order := self._order:
            return _Moment(
                self.handed_over, start + order.uncounted, order.count, order.is_over, loader
            )
        return _Moment(self.handed_over, start, start, False, loader)

    def _get_iterator(self) -> Any:
        inner = self._inner()
        if self._ready is not None:
            ready, self._ready = self._ready, None
            return ready
        # A plain loader that the script runs through by itself may be one that it skips in, too.
        is_own_loop = self._sampler_is_global and not self._is_driven
        if not (self.is_stateful or self._is_expected or is_own_loop):
            made = type(inner)._get_iterator(inner)
            if self._tap is not None and not self._is_driven:
                self._unfollowed = made
            return made
        if self._is_within_epoch and not (self._is_expected or self._sampler_is_global):
            self.has_lost_place = True
        self._origin = self._generators.everything()
        name = "sampler" if inner.batch_sampler is None else "batch_sampler"
        sampler = vars(inner)[name]
        vars(inner)[name] = sampler if self._tap is None else self._tap
        try:
            self._iterator = type(inner)._get_iterator(inner)
        finally:
            vars(inner)[name] = sampler
        return self._iterator

    def _make_tap(self, inner: Any) -> Tap | None:
        sampler = inner._index_sampler
        if isinstance(inner.dataset, IterableDataset) or has_state(sampler):
            return None
        # In a plain loader, a sampler that has a state is left for the script to restore.
        is_left = any(has_state(each) for _, each in holders_in(sampler))
        if not self.is_stateful and (is_left or not getattr(inner, "in_order", True)):
            return None
        asked = (inner.prefetch_factor or 0) * inner.num_workers + 1
        remembered = asked + (getattr(inner, "snapshot_every_n_steps", 0) or 0) + 1
        return Tap(sampler, self._generators, remembered, is_state_saved=self.is_stateful)

    def _adopt_iterator(self, inner: Any) -> None:
        """Accelerate makes one as it prepares a stateful loader, and a peek at a batch may."""
        made, is_waiting = inner._iterator, getattr(inner, "_initial_iter_for_state_dict", False)
        if made is None or not (is_waiting or inner.persistent_workers):
            return
        if not is_waiting or (inner.num_workers and not made._num_yielded):
            # Its workers have drawn from the sampler unseen.
            inner._iterator, inner._initial_iter_for_state_dict = None, False
            return
        self._iterator, self._origin = made, self._generators.everything()
        if keeps_its_place(made._sampler_iter):
            self._generators.leave_samplers_alone()
        elif self._tap is not None and not made._num_yielded:
            made._sampler_iter = iter(self._tap)


def _run_out(iterator: Any) -> None:
    """Take a restored iterator past the end of its epoch, as the saved one had been."""
    # A sampler that takes up its state lazily would otherwise do so in the next epoch.
    next(iterator._sampler_iter, None)
    fetcher = getattr(iterator, "_dataset_fetcher", None)
    stream = getattr(fetcher, "dataset_iter", None)
    if stream is not None and not (has_state(stream) or has_state(iterator._dataset)):
        next(stream, None)
    iterator._finished = True
