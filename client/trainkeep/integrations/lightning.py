"""The callback for Lightning."""

import importlib
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from trainkeep.checkpointing.commit import Checkpoint, Draft
from trainkeep.checkpointing.optimizer_state import casts_undone
from trainkeep.checkpointing.rng import capture_rng, restore_rng, rng_untouched
from trainkeep.checkpointing.rotation import LAST_SAFE
from trainkeep.integrations import lightning_data as data
from trainkeep.integrations.lightning_requeue import SaveOnSignal, is_users_choice
from trainkeep.storage import is_s3, normalize_uri
from trainkeep.training.job import Job, Trainee
from trainkeep.training.opening import open_job
from trainkeep.training.options import Options

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    # Lightning ships under two names, and each accepts only its own classes.
    _ALONE = "lightning" not in sys.modules and "pytorch_lightning" in sys.modules
    Callback = importlib.import_module(
        "pytorch_lightning" if _ALONE else "lightning.pytorch"
    ).Callback


class LightningCallback(Callback):
    """Resumes `fit` from the registry's choice, registers its checkpoints and guards its steps.

        trainer = Trainer(callbacks=[trainkeep.LightningCallback(), ModelCheckpoint(...)])

    `directory` is where the checkpoints go; by default the ModelCheckpoint's `dirpath`, else the
    Trainer's root. The options are those of `trainkeep.start`.
    """

    def __init__(self, directory: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._directory = directory
        self._options = Options.of(options)
        self._job: Job | None = None
        self._patches = ExitStack()
        self._validation = ExitStack()
        self._writes: dict[str, Future[None]] = {}
        self._saved_state: dict[str, Any] = {}
        self._loaded_state: dict[str, Any] = {}
        self._loader_states: list[dict[str, Any]] = []
        self._order: data.ReplayedBatches | None = None
        self._losses: list[Any] = []
        self._logged_earlier: dict[str, Any] = {}
        self._guards_rotation = False
        self._weights_only: set[str] = set()
        self._step = 0
        self._idle_since: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        self._folder(trainer)
        # `fit` has read its ckpt_path by now, and before now the ranks could not talk.
        self._patch(trainer._checkpoint_connector, "resume_start", self._resume, trainer)
        self._patch(trainer, "save_checkpoint", self._save, trainer)
        self._patch(trainer.strategy, "remove_checkpoint", self._remove)
        self._patch(trainer.strategy, "load_optimizer_state_dict", _load_optimizers, trainer)
        self._patch(trainer.fit_loop, "_load_combined_loader_states", self._place_loaders, trainer)
        self._ahead = ahead = data.ReadAhead()
        self._patch(trainer.fit_loop.epoch_loop, "_on_before_fetch", ahead.before_reading, trainer)
        self._on_signal = SaveOnSignal(trainer)
        self._patch(trainer._signal_connector, "_slurm_sigusr_handler_fn", self._on_signal.note)
        self._patch(trainer._checkpoint_connector, "hpc_save_path", self._signal_save_path, trainer)
        writer = trainer.strategy.checkpoint_io
        if type(writer).__name__ == "AsyncCheckpointIO":
            self._patch(writer.checkpoint_io, "save_checkpoint", self._write_in_background)

    def expect_loss_change(self, reason: str = "", *, steps: int = 1) -> None:
        """While it trains: the loss is meant to change, over `steps` steps, as with new data."""
        if self._job and self._job.monitor:
            self._job.monitor.expect_loss_change(reason, steps)

    def state_dict(self) -> dict[str, Any]:
        """Add each rank's state: Lightning saves no generators, and only rank 0's loaders."""
        return self._saved_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state = state_dict

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        by_rank = checkpoint.get("callbacks", {}).get(self.state_key, {}).get("loader_states", [])
        if len(by_rank) == trainer.world_size:
            loop["combined_loader"] = by_rank[trainer.global_rank]
        self._loader_states = loop.get("combined_loader", [])

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self._job:
            return
        loaded, self._loaded_state = self._loaded_state, {}
        if loaded.get("ends_epoch"):
            data.leave_saved_epoch(trainer, self._loader_states)
            if self._order and (position := _position_in(loaded, trainer)):
                self._order.go_past(position)
        if len(loaded.get("rng_states", [])) == self._job.ranks.size:
            restore_rng(loaded["rng_states"][self._job.ranks.rank], pl_module)
            self._job.generators_restored(pl_module)
        if loaded.get("ends_epoch"):
            data.begin_epoch(trainer)
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._step = trainer.global_step
        parts = (trainer.model, trainer.optimizers, schedulers, has_scaler)
        self._job.begin(Trainee(*parts, loaders=data.loaders_of(trainer)), self._step)
        self._mark_idle()

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._order:
            self._order.go_on()
        if self._job:
            self._job.batch(batch, trainer.current_epoch)
            if self._job.monitor:
                self._job.monitor.waited_for_data(self._idle_since)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._job and self._job.monitor:
            scaler, scale = getattr(trainer.precision_plugin, "scaler", None), None
            # Lightning leaves it to a fused optimizer to unscale its gradients.
            if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):
                scale = scaler.scale(torch.ones((), device=pl_module.device))
            self._job.monitor.before_update(optimizer, scale=scale)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._losses.append(loss.detach())  # Already divided by accumulate_grad_batches.
        if self._job and trainer.global_step != self._step:
            losses, self._losses, self._step = self._losses, [], trainer.global_step
            if self._job.end_step(self._step, sum(losses) if losses else None):
                trainer.save_checkpoint(f"{self._folder(trainer)}/step-{self._step:08d}.ckpt")
            self._on_signal.answer(self._job.ranks)
        self._mark_idle()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._job:
            self._validation.enter_context(self._job.phase("evaluating"))
            self._logged_earlier = dict(trainer._logger_connector._callback_metrics)

    def on_validation_batch_end(self, *arguments: Any, **options: Any) -> None:
        if self._job:
            self._job.progress()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._job and not trainer.sanity_checking:
            # Lightning keeps each name's last value for ever, and makes a new tensor for a new one.
            logged, earlier = trainer.callback_metrics.items(), self._logged_earlier
            scores = {name: value for name, value in logged if value is not earlier.get(name)}
            self._job.record_metrics(trainer.global_step, scores)
        self._validation.close()
        self._mark_idle()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._job:
            self._job.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # ModelCheckpoint(save_on_exception=True) comes later: what it saves stays unregistered.
        self._end(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._end(None)

    def _patch(self, holder: Any, name: str, around: Callable[..., Any], *context: Any) -> None:
        """Wrap a Lightning method where there is no hook.

        It has none after a save or a removal, nor one that can choose a checkpoint.
        """
        original = getattr(holder, name)
        setattr(holder, name, lambda *args, **kwargs: around(original, *context, *args, **kwargs))
        self._patches.callback(delattr, holder, name)

    def _resume(
        self,
        load: Callable[..., None],
        trainer: Any,
        checkpoint_path: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if self._job is None:
            is_told = is_users_choice(trainer, checkpoint_path)
            options = replace(self._options, resume=checkpoint_path) if is_told else self._options
            folder = self._folder(trainer)
            found = [] if is_s3(folder) else Path(folder).glob("*.ckpt")
            unknown = iter([checkpoint_path] if checkpoint_path else found)
            self._job = open_job(
                folder, options, lambda: next(map(str, unknown), None), insist=is_told
            )
            self._guard_rotation(self._job, trainer)
            checkpoint_path = self._job.checkpoint and str(self._job.checkpoint)
        load(checkpoint_path, *args, **kwargs)

    def _place_loaders(self, load_states: Callable[[], None], trainer: Any) -> None:
        """Lightning has new loaders, and is about to make their iterators."""
        loaded = self._loaded_state
        is_mid_epoch = bool(loaded) and not loaded.get("ends_epoch")
        saved_ranks = len(loaded.get("rng_states", []))
        if is_mid_epoch and saved_ranks not in (0, trainer.world_size):
            data.refuse_to_reshard(trainer, saved_ranks)
        load_states()
        self._ahead.states_before = self._loader_states if is_mid_epoch else []
        if self._order:
            self._order.close()
        self._order = data.ReplayedBatches.of(data.loaders_of(trainer))
        if is_mid_epoch and self._order and (position := _position_in(loaded, trainer)):
            data.announce_current_epoch(trainer)
            self._order.go_to(position)

    def _folder(self, trainer: Any) -> str:
        if self._directory is None:
            # Before its own setup, `dirpath` is set only if the user gave it. The default has a
            # new version number in it at each start, which would strand the spool.
            given = getattr(trainer.checkpoint_callback, "dirpath", None)
            self._directory = given or trainer.default_root_dir
        return normalize_uri(self._directory)

    def _signal_save_path(self, _: Callable[..., str], trainer: Any, root: Any) -> str:
        """Beside the other checkpoints: the Trainer's root may lie outside the storage roots."""
        return f"{self._folder(trainer)}/hpc_ckpt_{trainer.global_step}.ckpt"

    def _save(
        self,
        save: Callable[..., None],
        trainer: Any,
        filepath: Any,
        weights_only: bool | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        job = self._job
        if job is None or (saver := job.saver) is None:
            return
        began, uri = time.monotonic(), normalize_uri(filepath)
        if weights_only:  # `fit` cannot resume from it, so it must not become the resume point.
            with job.phase("saving"):
                saver.before_writing(uri)
                save(filepath, weights_only, *args, **kwargs)
            self._mark_idle()
            self._weights_only.add(uri)
            return
        with job.phase("saving"):
            job.catch_up()
            saver.before_writing(uri)
            generators = capture_rng(trainer.lightning_module)
            self._saved_state = {
                "rng_states": job.ranks.gather(generators),
                "ends_epoch": trainer.is_last_batch,
                "loader_states": job.ranks.gather(self._ahead.loader_states(trainer)),
            }
            if self._order:
                used = trainer.fit_loop.epoch_loop.batch_progress.current.ready
                self._saved_state["positions"] = job.ranks.gather(self._order.position(used))
            written: Future[None] = Future()
            is_async = type(trainer.strategy.checkpoint_io).__name__ == "AsyncCheckpointIO"
            if is_async and job.ranks.is_first:
                self._writes[uri] = written
            else:
                written.set_result(None)
            save(filepath, weights_only, *args, **kwargs)
            checkpoint = Checkpoint(saver.new_id(), trainer.global_step, uri)
            with rng_untouched():  # A hook may have drawn since, and the witness is of the file.
                restore_rng(generators, trainer.lightning_module)
                saver.commit(checkpoint, Draft(uri, written.result), time.monotonic() - began)
        self._mark_idle()

    def _write_in_background(
        self, write: Callable[..., None], checkpoint: Any, path: Any, *args: Any, **kwargs: Any
    ) -> None:
        written = self._writes.pop(normalize_uri(path), Future())
        try:
            write(checkpoint, path, *args, **kwargs)
        except BaseException as error:
            written.set_exception(error)
            raise
        written.set_result(None)

    def _remove(self, remove: Callable[[Any], None], filepath: Any) -> None:
        if self._job is None or (saver := self._job.saver) is None:
            return
        uri = normalize_uri(filepath)
        saver.committer.wait_for(uri)
        if self._guards_rotation and uri not in self._weights_only and not Path(uri).is_symlink():
            saver.discard([uri])
        else:
            self._weights_only.discard(uri)
            saver.rotated(uri)
            remove(filepath)

    def _guard_rotation(self, job: Job, trainer: Any) -> None:
        """As many safe checkpoints stay as `save_top_k` asks for, up to three."""
        counts = [getattr(each, "save_top_k", 1) for each in trainer.checkpoint_callbacks]
        remove = partial(type(trainer.strategy).remove_checkpoint, trainer.strategy)
        last_safe = min(max([1, *counts]), LAST_SAFE)
        self._guards_rotation = bool(
            job.saver and job.saver.guard_rotation(remove, last_safe=last_safe)
        )

    def _mark_idle(self) -> None:
        if self._job and self._job.monitor:
            self._idle_since = self._job.monitor.clock.mark()

    def _end(self, error: BaseException | None) -> None:
        job, self._job = self._job, None
        self._validation.close()
        self._patches.close()
        order, self._order = self._order, None
        if order:
            order.close()
        if job:
            job.close(error=error)


def _load_optimizers(load: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    with ExitStack() as stack:
        for optimizer in trainer.optimizers:
            stack.enter_context(casts_undone(optimizer))
        load(*args, **kwargs)


def _position_in(state: dict[str, Any], trainer: Any) -> dict[str, Any] | None:
    positions = state.get("positions", [])
    return positions[trainer.global_rank] if len(positions) == trainer.world_size else None
