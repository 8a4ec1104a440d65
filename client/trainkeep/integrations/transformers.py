"""The callback for the Transformers Trainer."""

import functools
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from trainkeep.api.errors import GuardTripped, StateMismatch
from trainkeep.checkpointing.commit import Checkpoint, Draft
from trainkeep.checkpointing.optimizer_state import casts_undone
from trainkeep.checkpointing.rng import capture_rng, restore_rng, rng_untouched
from trainkeep.checkpointing.rotation import LAST_SAFE
from trainkeep.checkpointing.saver import Saver
from trainkeep.errors import TrainkeepError
from trainkeep.integrations.transformers_data import (
    find_place_in_stream,
    other_place,
    refuse_to_reshard,
    unrestored_parts,
)
from trainkeep.integrations.transformers_preemption import (
    SaveOnSigterm,
    trainer_that_handles_sigterm,
)
from trainkeep.integrations.transformers_weights import load_as_saved
from trainkeep.storage import normalize_uri
from trainkeep.training.job import Job, Trainee
from trainkeep.training.opening import open_job
from trainkeep.training.options import Options

logger = logging.getLogger("trainkeep")

# What the Trainer adds to an evaluation's metrics, and says nothing of the weights.
_BOOKKEEPING = re.compile(r"epoch|num_input_tokens_seen|.*_(runtime|per_second|preparation_time)")


class TransformersCallback(TrainerCallback):
    """Registers the Trainer's checkpoints, guards its steps and tells it where to resume.

        keep = trainkeep.TransformersCallback()
        trainer = Trainer(..., callbacks=[keep])
        trainer.train(resume_from_checkpoint=keep.resume(trainer))

    The options are those of `trainkeep.start`.
    """

    def __init__(self, **options: Any) -> None:
        self._options = Options.of(options)
        self._job: Job | None = None
        self._trainer: Any = None
        self._losses: list[torch.Tensor] = []
        self._epoch = 0
        # As they were written, while a save is under way.
        self._saved_generators: dict[str, Any] | None = None
        # Oldest first.
        self._folders: list[Path] = []
        # The Trainer's `save_total_limit`, while this callback rotates in its place.
        self._limit: int | None = None
        self._while_training = ExitStack()
        self._between_steps = ExitStack()
        self._on_sigterm = SaveOnSigterm(None)
        self._idle_since: Any = None
        self._save_began = time.monotonic()

    def resume(self, trainer: Any) -> str | None:
        """The checkpoint to resume from, the same on all ranks; None for a run that has none."""
        if self._job:  # An earlier train() raised, and the script is trying again.
            self._job.close("failed")
            self._while_training.close()
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        if self._trainer is not trainer:
            self._trainer = trainer
            self._observe(trainer)
            self._observe_state(trainer)
            load_as_saved(trainer, self._not_exact)
            find_place_in_stream(trainer)
        self._job = self._open(trainer.args, self._options)
        return str(self._job.checkpoint) if self._job.checkpoint else None

    def expect_loss_change(self, reason: str = "", *, steps: int = 1) -> None:
        """While it trains: the loss is meant to change, over `steps` steps, as with new data."""
        if self._job and self._job.monitor:
            self._job.monitor.expect_loss_change(reason, steps)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = self._trainer or trainer_that_handles_sigterm()
        if self._job is None:
            self._job = self._open_unasked(args, state.global_step)
        elif self._job.checkpoint and not state.global_step and not self._job.drill:
            error = TrainkeepError("Pass what resume() returned to train(resume_from_checkpoint=).")
            self._end(error)
            raise error
        optimizer = given["optimizer"]
        model = self._trainer.model_wrapped if self._trainer else given["model"]
        self._folders = _folders_in(args.output_dir)
        self._take_over_rotation(args)
        self._on_sigterm = SaveOnSigterm(trainer)
        self._while_training.callback(self._on_sigterm.close)
        self._epoch = int(state.epoch or 0)
        checkpoint, loader = self._job.checkpoint, given["train_dataloader"]
        parts = (model, [optimizer], [given["lr_scheduler"]], args.fp16)
        trainee = Trainee(*parts, [loader], unrestored_parts(checkpoint, args))
        with self._ending_on_a_violation():
            if not self._job.drill:
                refuse_to_reshard(checkpoint, args, state, loader)
                may_differ = self._job.data_has_changed or "data" in trainee.unrestored
                moved = self._trainer and other_place(checkpoint, self._trainer, loader)
                if moved and not may_differ:
                    self._job.not_exact(moved)
            self._job.begin(trainee, state.global_step)
        self._mark_idle()

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._between_steps.close()
        # The Trainer fetches all of a step's batches between two steps.
        if self._job and self._job.monitor and self._idle_since is not None:
            self._job.monitor.waited_for_data(self._idle_since)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._job and self._job.monitor:
            self._job.monitor.before_update(given["optimizer"])

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not self._job:
            return
        losses, self._losses = self._losses, []
        # Each micro-batch's loss is already divided by their number.
        with self._ending_on_a_violation():
            is_due = self._job.end_step(state.global_step, sum(losses) if losses else None)
        if self._on_sigterm.is_due(self._job.ranks):
            is_due, control.should_training_stop, control.should_evaluate = True, True, False
        control.should_save = (control.should_save or is_due) and not self._job.drill
        self._expect(args, state, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._epoch += 1
        if self._job and self._job.drill:
            control.should_save = False
        if self._on_sigterm.has_come:
            control.should_save = control.should_evaluate = False
            # With room for one only, the Trainer would now remove all but the best.
            self._while_training.callback(setattr, args, "save_total_limit", args.save_total_limit)
            args.save_total_limit = None
        self._expect(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._mark_idle()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._job:
            self._job.progress()

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._job:
            logged = (given.get("metrics") or {}).items()
            scores = {name: value for name, value in logged if not _BOOKKEEPING.fullmatch(name)}
            self._job.record_metrics(state.global_step, scores)
        self._expect(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        job = self._job
        if job is None or (saver := job.saver) is None:
            return
        with self._ending_on_a_violation():
            job.catch_up()
        job.ranks.barrier()  # The Trainer has none between each rank's last write and this call.
        folder = _folder_of(args, state)
        checkpoint = Checkpoint(saver.new_id(), state.global_step, str(folder))
        draft = Draft(checkpoint.uri, on_nodes=args.save_on_each_node)
        tier = "local" if draft.on_nodes else "remote"
        generators, self._saved_generators = self._saved_generators, None
        with rng_untouched():  # A callback may have drawn since, and the witness is of the files.
            if generators:
                restore_rng(generators, given["model"])
            saver.commit(checkpoint, draft, time.monotonic() - self._save_began, tier=tier)
        self._folders = [*(each for each in self._folders if each != folder), folder]
        self._rotate(saver, state, spare_newest=True)
        self._between_steps.close()
        self._mark_idle()

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._job:
            self._between_steps.close()
            with self._ending_on_a_violation():
                self._job.finish()
            if self._job.saver:
                # With room for one only, the Trainer ends with the best and not the newest.
                has_only_best = self._limit == 1 and state.best_model_checkpoint
                spare_newest = self._on_sigterm.has_come or not has_only_best
                self._rotate(self._job.saver, state, spare_newest=spare_newest)
            self._end(None)
            self._on_sigterm.release_signal()

    def _open(self, args: Any, options: Options, *, insist: bool = False) -> Job:
        def any_checkpoint() -> str | None:
            # The Trainer writes this file last.
            whole = (
                each
                for each in _folders_in(args.output_dir)
                if (each / "trainer_state.json").exists()
            )
            return next(map(str, whole), None)

        if args.save_only_model:
            logger.warning(
                "With save_only_model, a resume starts its optimizer and scheduler anew."
            )
        saves_there = not args.save_on_each_node
        return open_job(
            args.output_dir, options, any_checkpoint, insist=insist, saves_there=saves_there
        )

    def _open_unasked(self, args: Any, step: int) -> Job:
        logger.warning(
            "TransformersCallback.resume(trainer) was not called, so the registry did not choose "
            "the checkpoint, and the loss is not guarded."
        )
        loaded = os.fspath(Path(args.output_dir, f"checkpoint-{step}"))
        resume = loaded if step and Path(loaded).exists() else False
        return self._open(args, replace(self._options, resume=resume), insist=True)

    def _observe(self, trainer: Any) -> None:
        """Wrap the Trainer's methods to see the batch, the loss and the unclipped norm.

        Callbacks receive none of them.
        """
        training_step, clip = trainer.training_step, trainer.accelerator.clip_grad_norm_

        @functools.wraps(training_step)
        def observed_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self._job:
                self._job.batch(inputs, self._epoch)
            loss = training_step(model, inputs, *args, **kwargs)
            self._losses.append(loss.detach())
            return loss

        @functools.wraps(clip)
        def observed_clip(*args: Any, **kwargs: Any) -> Any:
            norm = clip(*args, **kwargs)
            if self._job and self._job.monitor and norm is not None:
                self._job.monitor.note_grad_norm(norm)
            return norm

        trainer.training_step, trainer.accelerator.clip_grad_norm_ = observed_step, observed_clip

    def _observe_state(self, trainer: Any) -> None:
        """Wrap the Trainer's methods that save and load the generators and the optimizer."""
        save_rng, load_rng = trainer._save_rng_state, trainer._load_rng_state
        load_optimizer = trainer._load_optimizer_and_scheduler

        def observed_save(*args: Any, **kwargs: Any) -> None:
            self._saved_generators = capture_rng(trainer.model)
            save_rng(*args, **kwargs)

        def observed_load(*args: Any, **kwargs: Any) -> None:
            load_rng(*args, **kwargs)
            if self._job:
                self._job.generators_restored(trainer.model)

        def load_without_casts(*args: Any, **kwargs: Any) -> None:
            with casts_undone(trainer.optimizer):
                load_optimizer(*args, **kwargs)

        trainer._save_rng_state, trainer._load_rng_state = observed_save, observed_load
        trainer._load_optimizer_and_scheduler = load_without_casts

    def _not_exact(self, mismatch: StateMismatch) -> None:
        if self._job is None:
            raise mismatch
        with self._ending_on_a_violation():
            self._job.not_exact(mismatch)

    def _expect(self, args: Any, state: Any, control: Any) -> None:
        """Announce what the Trainer is about to do between two steps."""
        self._between_steps.close()
        if self._job and (saver := self._job.saver) and self._job.monitor:
            if control.should_save:
                with self._ending_on_a_violation():
                    self._job.catch_up()
                # The Trainer may rotate away the checkpoint that is still being hashed.
                saver.committer.wait()
                saver.before_writing(str(_folder_of(args, state)))
            if control.should_evaluate or control.should_save:
                phase = "evaluating" if control.should_evaluate else "saving"
                self._between_steps.enter_context(self._job.phase(phase))
                self._idle_since = None
        self._save_began = time.monotonic()
        if not (control.should_evaluate or control.should_save):
            self._mark_idle()

    def _mark_idle(self) -> None:
        if self._job and self._job.monitor:
            self._idle_since = self._job.monitor.clock.mark()

    def _take_over_rotation(self, args: Any) -> None:
        """Take over rotation: the Trainer would remove the oldest even if no other is sound."""
        self._while_training.close()
        saver, limit = self._job and self._job.saver, args.save_total_limit
        if not saver or not limit or limit < 0 or args.save_on_each_node:
            return
        if saver.guard_rotation(shutil.rmtree, last_safe=min(limit, LAST_SAFE)):
            self._limit, args.save_total_limit = limit, None
            self._while_training.callback(setattr, args, "save_total_limit", limit)
            self._while_training.callback(setattr, self, "_limit", None)

    def _rotate(self, saver: Saver, state: Any, *, spare_newest: bool) -> None:
        gone = [each for each in self._folders if not each.exists()]
        self._folders = [each for each in self._folders if each not in gone]
        if self._limit is None:
            for folder in gone:
                saver.rotated(str(folder))
            return
        best = state.best_model_checkpoint and Path(normalize_uri(state.best_model_checkpoint))
        protected = {best, *self._folders[-1:]} if spare_newest else {best}
        others = [each for each in self._folders if each not in protected]
        surplus = others[: max(len(self._folders) - self._limit, 0)]
        saver.discard(map(str, surplus), only_these=True)

    @contextmanager
    def _ending_on_a_violation(self) -> Iterator[None]:
        """End the attempt if a guard or a check raises: the Trainer tells callbacks of nothing.

        Other exceptions end the attempt at exit.
        """
        try:
            yield
        except (GuardTripped, StateMismatch) as violation:
            self._end(violation)
            raise

    def _end(self, error: BaseException | None) -> None:
        job, self._job = self._job, None
        self._while_training.close()
        if job:
            job.close(error=error)


def _folder_of(args: Any, state: Any) -> Path:
    return Path(normalize_uri(args.output_dir), f"checkpoint-{state.global_step}")


def _folders_in(output_dir: str) -> list[Path]:
    """Oldest first, as the Trainer orders them: by time, and by step where times are alike."""
    found = Path(normalize_uri(output_dir)).glob("checkpoint-*")
    numbered = [each for each in found if each.name[11:].isdigit() and each.is_dir()]
    return sorted(numbered, key=lambda each: (int(each.stat().st_mtime), int(each.name[11:])))
