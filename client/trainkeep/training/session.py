"""The API for a plain training loop."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import Any

import torch

from trainkeep.api.errors import StateMismatch
from trainkeep.checkpointing import layout
from trainkeep.checkpointing.commit import Checkpoint, Draft
from trainkeep.checkpointing.fast_directory import FastDirectory
from trainkeep.checkpointing.global_position import position_in
from trainkeep.checkpointing.rng import rng_untouched
from trainkeep.checkpointing.shards import wait_for_upload
from trainkeep.checkpointing.state import State
from trainkeep.checkpointing.tiers import Tiers
from trainkeep.distributed.places import count_processes
from trainkeep.drill.state import as_list
from trainkeep.errors import TrainkeepError
from trainkeep.guards.data_guard import DataGuard
from trainkeep.guards.setup_checks import SeedCheck
from trainkeep.storage import normalize_uri
from trainkeep.training.fast_options import FastOptions
from trainkeep.training.job import Trainee
from trainkeep.training.opening import open_job
from trainkeep.training.options import Options, interval_seconds
from trainkeep.training.real_job import RealJob

_TIERS = ("memory", "local", "remote")
_REASONS = ("completed", "failed", "cancelled", "preempted", "time_limit")


class Session:
    """One attempt of a run, from its resume to its end. `trainkeep.start` makes it.

    In a distributed job every rank has one, and all make the same calls at the same steps.
    `step` is the number of optimizer steps completed, and `resumed_from` the path that was
    loaded, or None. `weights_from` is what an alias in that option named, while the run has no
    checkpoint of its own.
    """

    # A framework's session has its own.
    _state_class = State

    def __init__(
        self,
        directory: str | os.PathLike[str],
        model: torch.nn.Module,
        optimizer: Any = None,
        scheduler: Any = None,
        loader: Any = None,
        *,
        scaler: Any = None,
        extra: Mapping[str, Any] | None = None,
        global_batch_size: int | None = None,
        async_save: bool = False,
        fast_directory: str | os.PathLike[str] | None = None,
        fast_every: int | str | timedelta | None = None,
        fast_keep: int = 2,
        fast_max_bytes: int | str | None = None,
        rotate: bool = False,
        load: Callable[..., int] | None = None,
        data_guard: DataGuard | None = None,
        **options: Any,
    ) -> None:
        _require_process_group()
        fast = FastOptions.of(fast_directory, fast_every, fast_keep, fast_max_bytes)
        if fast and load:
            raise TrainkeepError("fast_directory holds what save() writes, so it excludes load=.")
        self._model, self._saves_position = model, load is None
        self._fast_every = fast.every if fast else None
        self._tiers: Tiers | None = None
        self._has_finished = False
        self._directory = normalize_uri(directory)
        self._async_save, self._data_guard = async_save, data_guard
        self._saved: Checkpoint | None = None
        self._hooks: list[Any] = []
        self._seeds: SeedCheck | None = None
        self._measure_gradients = True
        self.step = 0
        self._job = job = open_job(
            directory,
            Options.of(options),
            lambda: layout.any_checkpoint(self._directory),
            rotate=rotate,
            saves_there=load is None,
        )
        self.resumed_from: Path | None = job.checkpoint
        self.weights_from = job.weights_from
        try:
            has_scaler = self._has_scaler(scaler)
            loaders = [] if loader is None else [loader]
            trainee = Trainee(model, as_list(optimizer), as_list(scheduler), has_scaler, loaders)
            self._data = position_in(loader, job.ranks, global_batch_size)
            self._state = self._state_class(
                job.ranks,
                model,
                trainee.optimizers,
                trainee.schedulers,
                scaler,
                self._data,
                extra or {},
            )
            if job.saver:
                job.saver.discard_unfinished(self._directory)
                self._seeds = SeedCheck(job.ranks, loader)
            if self._data:
                self._data.may_change = job.data_has_changed
            if job.checkpoint:
                self.step = self._restore(job.checkpoint, load)
                job.generators_restored(model)
            job.begin(trainee, self.step)
            if fast and isinstance(job, RealJob):
                self._open_tiers(job, fast)
        except BaseException as error:
            if job.drill and isinstance(error, StateMismatch):
                job.drill.refuse(str(error), error.part)
            job.close(error=error)
            raise
        if job.monitor:
            self._hooks = [
                each.register_step_pre_hook(self._before_update) for each in trainee.optimizers
            ]

    @property
    def epoch(self) -> int:
        """The epochs that `batches` has finished."""
        return self._data.epoch if self._data else 0

    def batches(self, *, steps: int | None = None, epochs: int | None = None) -> Iterator[Any]:
        """The loader's batches from where the run left off, until it reaches either limit."""
        if self._data is None:
            raise TrainkeepError(
                "Session.batches() needs the loader: pass it to trainkeep.start()."
            )
        self._undo_peeks()
        monitor, source = self._job.monitor, self._data.draw(epochs)
        if monitor:
            monitor.restart_clock()
        while steps is None or self.step < steps:
            asked = monitor.clock.mark() if monitor else None
            try:
                batch = next(source)
            except StopIteration:
                break
            if monitor:
                monitor.waited_for_data(asked)
            self._job.batch(batch, self._data.epoch)
            yield batch
        self._job.catch_up()
        # DCP needs its process group, which the script may now destroy.
        if (self._async_save or self._tiers) and self._job.saver:
            self._job.saver.committer.wait()

    def end_step(self, loss: Any = None, *, grad_norm: Any = None) -> None:
        """Call after the optimizer and the scheduler have stepped. It guards, and saves when due.

        Pass tensors as they are, without `.item()`. `grad_norm` is what `clip_grad_norm_` returned.
        """
        self.step += 1
        if self._data and self._saves_position:
            self._data.note_step()
        self._measure_gradients = grad_norm is None
        if self._job.monitor and grad_norm is not None:
            self._job.monitor.note_grad_norm(grad_norm)
        if self._seeds:
            self._seeds.after_step()
        if self._job.end_step(self.step, loss):
            self.save()
        elif self._is_fast_save_due():
            self.save(durable=False)

    def check_batch(self, batch: Any, indices: Sequence[int] | torch.Tensor) -> None:
        """Have the data guard look at a batch, given the index in the dataset of each sample."""
        if self._data_guard is None:
            raise TrainkeepError(
                "check_batch() needs trainkeep.start(..., data_guard=DataGuard(...))."
            )
        if self._job.monitor:
            for problem in self._data_guard.check(batch, indices):
                self._job.monitor.note_bad_data(problem)

    def expect_loss_change(self, reason: str = "", *, steps: int = 1) -> None:
        """Say that the loss is meant to change, over `steps` steps, as with a new mix of data."""
        if self._job.monitor:
            self._job.monitor.expect_loss_change(reason, steps)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Wrap evaluation in this, so that it is taken neither for a hang nor for a slow step.

        It puts the global generators back: a resume need not repeat the evaluation to be exact.
        """
        with self._job.phase("evaluating"), rng_untouched(self._model):
            yield

    def record_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Give an evaluation's numbers to this step's checkpoint, before or after its save.

        Rank 0's are recorded. The training loss is recorded without this.
        """
        self._job.record_metrics(self.step, metrics)

    def save(self, *, durable: bool = True) -> Checkpoint:
        """Save all state atomically. Syncing, hashing and registering go on in the background.

        With a `fast_directory`, `durable=False` saves to that alone.
        """
        job, saver, tiers = self._job, self._job.saver, self._tiers
        if saver is None:
            return _never_saved(self.step)
        self._require_open()
        saved = self._saved if self._saved and self._saved.step == self.step else None
        if saved and (not (tiers and durable) or tiers.make_durable(is_current=True)):
            return saved
        self._undo_peeks()
        began = time.monotonic()
        with job.phase("saving"):
            job.catch_up()
            if tiers:
                self._saved = tiers.save(self.step, durable=durable, began=began)
                self._restart_fast_interval()
                return self._saved
            saver.committer.wait()  # So that memory and disk hold one unfinished save at most.
            name = saver.new_id()
            checkpoint = Checkpoint(
                name, self.step, saver.free_uri(self._directory, self.step, name)
            )
            staging = saver.staging(self._directory, name)
            finish = self._state.write(staging, self.step, name, in_background=self._async_save)
            saver.commit(checkpoint, Draft(str(staging), finish), time.monotonic() - began)
        self._saved = checkpoint
        return checkpoint

    def register(
        self,
        uri: str | os.PathLike[str],
        *,
        after: Any = None,
        blocking_seconds: float | None = None,
        tier: str = "remote",
        base: Checkpoint | str | None = None,
    ) -> Checkpoint:
        """Register a checkpoint of this step that the script wrote itself.

        `after` is what `async_save` returned, or any future. `base` is the checkpoint (or its id)
        that a differential one builds on. In the tiers "local" and "memory" each node has its own
        files at `uri`.
        """
        job, draft = self._job, _draft(uri, tier, after)
        if job.saver is None:
            return _never_saved(self.step)
        self._require_open()
        checkpoint = Checkpoint(job.saver.new_id(), self.step, draft.source)
        base_id = base.id if isinstance(base, Checkpoint) else base
        job.catch_up()
        job.ranks.barrier()
        job.saver.commit(checkpoint, draft, blocking_seconds, tier=tier, base=base_id)
        return checkpoint

    def add_copy(
        self,
        checkpoint: Checkpoint,
        uri: str | os.PathLike[str],
        *,
        tier: str = "remote",
        after: Any = None,
    ) -> None:
        """Register a copy that the script made. A node-local one is checked on its hosts."""
        draft = _draft(uri, tier, after)
        if saver := self._job.saver:
            self._require_open()
            saver.committer.add_copy(checkpoint, draft, saver.new_id(), tier)

    def rotated(self, uri: str | os.PathLike[str]) -> None:
        """Say that the script removes this checkpoint, so that it is not taken for lost."""
        if self._job.saver:
            self._job.saver.rotated(os.fspath(uri))

    def close(self, reason: str | None = None) -> None:
        """Finish pending saves and end the attempt. Leaving `with`, or the program, does it too."""
        if reason not in (None, *_REASONS):
            raise TrainkeepError(f"The reason must be one of {', '.join(_REASONS)}.")
        self._end(reason, None)

    def __enter__(self) -> "Session":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._end(None, error)

    def _require_open(self) -> None:
        if self._has_finished:
            raise TrainkeepError("The session has ended. Save inside `with`, or before close().")

    def _end(self, reason: str | None, error: BaseException | None) -> None:
        for hook in self._hooks:
            hook.remove()
        try:
            together = self._job.ranks.size == 1 or torch.distributed.is_initialized()
            if error is None and reason != "failed" and together:
                self._finish(is_completed=reason in (None, "completed"))
        except BaseException as late:
            self._job.close(error=late)
            raise
        finally:
            self._has_finished = True
        self._job.close(reason, error)
        last = self._tiers.last_durable() if self._tiers else self._saved
        if error is None and last:
            last.wait()  # A job must not end well without its last checkpoint.

    def _finish(self, *, is_completed: bool) -> None:
        tiers = None if self._has_finished else self._tiers
        if tiers:  # The nodes' own tiers may not outlive the job.
            tiers.make_durable(is_current=False)
        self._job.finish()
        if tiers and is_completed:
            tiers.free_memory()

    def _open_tiers(self, job: RealJob, fast: FastOptions) -> None:
        run = job.context.home.name
        directory = FastDirectory(fast.directory, run, self._directory, fast.max_bytes)
        job.ranks.on_each(directory.create)
        self._tiers = Tiers(
            job.context,
            job.ranks,
            job.saver,
            self._state,
            self._directory,
            directory,
            fast.keep,
            job.point,
        )
        self._restart_fast_interval()

    def _restart_fast_interval(self) -> None:
        if (monitor := self._job.monitor) and (seconds := interval_seconds(self._fast_every)):
            due_at = time.monotonic() + seconds
            monitor.fast_save_is_due = False
            monitor.is_time_for_fast_save = lambda: time.monotonic() >= due_at

    def _is_fast_save_due(self) -> bool:
        if isinstance(self._fast_every, int):
            return self.step % self._fast_every == 0
        return bool(self._job.monitor and self._job.monitor.fast_save_is_due)

    def _restore(self, path: Path, load: Callable[..., int] | None) -> int:
        if load is None:
            complete = self._job.assembly.complete if self._job.assembly else None
            return self._state.read(path, self._job.not_exact, complete)
        step = load(path, *self._job.bases)
        if not isinstance(step, int):
            raise TrainkeepError("load= must return the step of the checkpoint that it loaded.")
        return step

    def _undo_peeks(self) -> None:
        if self._data:
            with rng_untouched(self._model):
                self._data.undo_peeks()

    def _has_scaler(self, scaler: Any) -> bool:
        return scaler is not None and scaler.is_enabled()

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if self._job.monitor:
            # A fused optimizer is handed gradients that the scaler has not unscaled.
            scale = getattr(optimizer, "grad_scale", None)
            self._job.monitor.before_update(optimizer, measure=self._measure_gradients, scale=scale)


def _require_process_group() -> None:
    size = count_processes()
    if size > 1 and "RANK" in os.environ and not torch.distributed.is_initialized():
        raise TrainkeepError("Call trainkeep.start() after torch.distributed.init_process_group().")


def _draft(uri: str | os.PathLike[str], tier: str, after: Any) -> Draft:
    if tier not in _TIERS:
        raise TrainkeepError(f"tier must be one of {', '.join(_TIERS)}, not {tier!r}.")
    finish = (lambda: None) if after is None else (lambda: wait_for_upload(after))
    return Draft(normalize_uri(uri), finish, on_nodes=tier != "remote")


def _never_saved(step: int) -> Checkpoint:
    checkpoint = Checkpoint("", step, "")
    checkpoint._done.set_result(None)
    return checkpoint
