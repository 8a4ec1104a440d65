"""The job of a real attempt: it resumes, guards, saves and reports."""

import atexit
import logging
import os
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trainkeep.api.aliases import is_reference
from trainkeep.api.client import timestamp
from trainkeep.api.clock import now
from trainkeep.api.errors import StateMismatch
from trainkeep.api.start_check import StartCheck
from trainkeep.checkpointing.assembly import Assembly, comes_in_pieces
from trainkeep.checkpointing.commit import Checkpoint
from trainkeep.checkpointing.loading import local_path, problem_with
from trainkeep.checkpointing.post_save_sync import PostSaveSync
from trainkeep.checkpointing.resume_point import ResumePoint
from trainkeep.checkpointing.saver import Saver
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep.drill.record import json_number
from trainkeep.drill.recorder import Recorder
from trainkeep.drill.state import TrainingState
from trainkeep.guards.judging import Judge
from trainkeep.guards.monitor import Monitor
from trainkeep.guards.replicas import ReplicaCheck
from trainkeep.guards.setup_checks import unsaved_parameters
from trainkeep.guards.telemetry import Telemetry
from trainkeep.guards.violations import Responder, earlier_violations
from trainkeep.training.attempt import Attempt
from trainkeep.training.job import Job, Trainee
from trainkeep.training.options import ADVISED, Options
from trainkeep.training.resume_check.check import DATA_VERSION, ResumeCheck
from trainkeep.training.resume_check.epoch_start import EpochStart
from trainkeep.training.resume_check.samples import last_indices, watching_indices
from trainkeep.training.resume_check.witnesses import WitnessKeeper
from trainkeep.training.startup import find_resume_point, find_weights, make_context, start_marks
from trainkeep.training.step_metrics import StepMetrics
from trainkeep.training.supervision import Marks, own_board, own_marks

logger = logging.getLogger("trainkeep")

_COMMIT_SECONDS_AFTER_A_CRASH = 30.0


class RealJob(Job):
    drill = None
    assembly: Assembly | None = None
    _is_being_ended = False
    _progress_ended: threading.Event | None = None

    def __init__(
        self,
        directory: str,
        options: Options,
        find_unknown: Callable[[], str | None],
        *,
        rotate: bool,
        insist: bool,
        saves_there: bool,
    ) -> None:
        started_at = now()
        self.directory, self._options = directory, options
        self._marks = own_marks()
        self.ranks = ranks = Ranks()
        board = own_board() if ranks.is_first else None
        if board:
            board.post("progress-trainer", phase="startup", step=None)
        context, name = make_context(options, directory)
        self.context = context
        nodes = list(dict.fromkeys(ranks.nodes))
        check = StartCheck(
            context, name, nodes, fleet=options.fleet, directory=directory, saves_there=saves_there
        )
        self._violations = ranks.on_first(
            lambda: earlier_violations(context, options.guards, armed=options.armed)
        )
        # One for each node, since nodes may share their temporary directory.
        folder = ranks.on_first(lambda: f"trainkeep-{uuid.uuid4().hex}")
        self.scratch = Path(tempfile.gettempdir(), f"{folder}-{ranks.neighbours[0]}")
        marks = start_marks(ranks, options)
        self._loads_own_format = saves_there
        self.point = find_resume_point(
            context, ranks, options, check, self._problem_with, find_unknown, marks, insist=insist
        )
        self.weights_from = None if self.point else find_weights(context, ranks, options)
        self.checkpoint = None
        if self.point:
            assembled = self.assembly and self.assembly.path
            self.checkpoint = assembled or local_path(self.point, self.scratch)
        self.bases = (
            [local_path(each, self.scratch) for each in self.point.bases] if self.point else []
        )

        self.monitor: Monitor | None = None
        self.telemetry = Telemetry(context.reporter, ranks.nodes)
        self.post_save = PostSaveSync(
            context, directory, rotate=rotate, ask_interval=options.save_every == ADVISED
        )
        self.saver = Saver(context, ranks, self.post_save, self.scratch, self._note_save)
        self.committer = self.saver.committer
        self._witnesses = WitnessKeeper(context, ranks, self.committer)
        self._check = ResumeCheck(context, ranks, self.point, options) if self.point else None
        self.data_has_changed = bool(self._check and self._check.data_has_changed)
        self._metrics = StepMetrics(self.committer.send_metrics)
        self._attempt = Attempt(context, ranks, started_at, options.fleet, marks, self._finish_work)
        self.attempt_id = self._attempt.id
        self._process, self._closed = os.getpid(), False
        if ranks.is_first:
            context.reporter.start(options.heartbeat_seconds, self.telemetry.beat)
        if board:
            self._progress_ended = board.post_changes("progress-trainer", self.telemetry.state)
        # Before the load, in which a loader's workers may be asked for their first batches.
        self._while_open = ExitStack()
        self._while_open.enter_context(watching_indices())
        atexit.register(self._close_at_exit)

    def not_exact(self, mismatch: StateMismatch) -> None:
        if self._check is None:
            raise mismatch
        self._check.not_exact(mismatch)

    def note_change(self, part: str, message: str) -> None:
        if self._check:
            self._check.note_change(part, message)

    def generators_restored(self, model: torch.nn.Module) -> None:
        if self._check:
            self._check.generators_restored(model)

    def begin(self, trainee: Trainee, step: int) -> None:
        options, ranks = self._options, self.ranks
        self._trainee, self._epoch_start = trainee, EpochStart(trainee.loaders)
        if self._check:
            self._check.loaded(trainee, step, self._epoch_start)
        self._judge = Judge(options.guards, has_scaler=trainee.has_scaler)
        if self.point:
            self._judge.restore(self.point.metadata)
        self._responder = Responder(
            self.context, ranks, options.guards, self._violations, armed=options.armed
        )
        replicas = None
        if options.guards.replicas_every and ranks.size > 1:
            replicas = ReplicaCheck(ranks, trainee.model, options.replicas, step)
        self._recorder = Recorder(
            trainee.model,
            trainee.optimizers,
            trainee.schedulers,
            on_witness=self._witnesses.completed,
            gather=ranks.gather_first,
        )
        self._saved_at = time.monotonic()
        self.telemetry.progress(step=step)
        if ranks.is_first:
            self._announce(trainee, step)
        self.monitor = Monitor(
            ranks,
            trainee.model,
            options.guards,
            self._judge,
            self._responder,
            self.telemetry,
            replicas,
            self._is_time_to_save,
            step,
        )

    def batch(self, batch: Any, epoch: int | None = None) -> None:
        indices = last_indices(self._trainee.loaders)
        self._epoch_start.batch(batch, epoch, indices)
        self._recorder.batch(batch, indices)
        if self._check:
            self._check.batch(batch, indices)

    def end_step(self, step: int, loss: Any) -> bool:
        assert self.monitor
        while self._is_being_ended:  # Its end has been reported, and the process is about to exit.
            time.sleep(1)
        self._epoch_start.step()
        if self._check:
            self._check.step(step)
        self._recorder.step(step, loss)
        self.monitor.end_step(step, loss)
        every = self._options.save_every
        return self.monitor.save_is_due or (isinstance(every, int) and step % every == 0)

    def catch_up(self) -> None:
        if self._check:
            self._check.catch_up()
        super().catch_up()

    def record_metrics(self, step: int, metrics: Mapping[Any, Any]) -> None:
        if self.ranks.is_first:
            self._metrics.record(step, metrics)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        before = self.telemetry.phase
        self.telemetry.progress(name)
        try:
            with self.monitor.paused() if self.monitor else nullcontext():
                yield
        finally:
            self.telemetry.progress(before)

    def progress(self) -> None:
        self.telemetry.progress()

    def finish(self) -> None:
        if self.monitor and not self._closed:
            self.catch_up()
            self._recorder.finish()
        with self.phase("saving"):
            self.saver.wait()

    def close(self, reason: str | None = None, error: BaseException | None = None) -> None:
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        self._while_open.close()
        if self._check:
            self._check.close(error)
            error = error or self._check.failure
        if reason in (None, "failed"):
            self._attempt.tell_of_crash(error, self.telemetry.step)
        if self.monitor:
            self.monitor.close()
        self.saver.wait(_COMMIT_SECONDS_AFTER_A_CRASH if error else None)
        if self.ranks.is_first:
            self.telemetry.beat()
        self._attempt.end(reason, error)
        if self._progress_ended:
            self.telemetry.progress("evaluating")  # What a script does now may take as long.
            self._progress_ended.set()
        self.post_save.stop(0 if error else self.context.reporter.closing_wait)
        self.saver.stop()
        if self.ranks.is_first:
            self.context.reporter.close()
        if self.ranks.leads_node:
            shutil.rmtree(self.scratch / "fetched", ignore_errors=True)
        with suppress(OSError):
            self.scratch.rmdir()

    def _problem_with(self, point: ResumePoint) -> str | None:
        self.assembly = None
        if not (self._loads_own_format and comes_in_pieces(point)):
            return problem_with(point, self.ranks, self.context.reporter, self.scratch)
        self.assembly = Assembly(point, self.ranks, self.scratch)
        return self.assembly.prepare(self.context.reporter)

    def _announce(self, trainee: Trainee, step: int) -> None:
        point = self.point
        known = point if point and point.id else None
        origin = self._options.weights_from
        if origin and is_reference(str(origin)):
            origin = self.weights_from.id if self.weights_from else None
        parent = {"resumed_from": known.id} if known else {"weights_from": origin}
        self.context.offline_index.resumed(asdict(known) if known else None)
        if not known and os.environ.get("TRAINKEEP_ATTEMPT") == self.attempt_id:
            self.context.reporter.forget_parent()  # `trainkeep run` named one that was not loaded.
        self.context.reporter.update_attempt(training_at=timestamp(), **parent)
        if point:
            logger.info("Resumed run %s at step %d from %s.", self.context.run, step, point.uri)
        if places := unsaved_parameters(trainee.model, list(trainee.optimizers)):
            logger.warning(
                "Trainable parameters are missing from state_dict(), so no checkpoint will hold "
                "them: %s. Keep layers in an nn.ModuleList or nn.ModuleDict.",
                ", ".join(places),
            )
        if self._options.save_every == ADVISED:
            self.post_save.request()

    def _note_save(
        self,
        checkpoint: Checkpoint,
        *,
        is_durable: bool = True,
        digests: "Future[Any] | None" = None,
    ) -> dict[str, Any]:
        if is_durable:
            self._saved_at = time.monotonic()
            self.committer.in_order(lambda: self._marks.clear(Marks.SAVE))
        if not self.monitor:
            return {}
        self.monitor.save_is_due &= not is_durable
        # A drill knows nothing of skipped updates, and would take them for a bad restore.
        witnessed = range(checkpoint.step + 1, checkpoint.step + 1 + MINIMUM_STEPS)
        start = self._recorder.saved_apart(
            checkpoint.step,
            checkpoint.id,
            digests,
            self._notes_for_a_resume,
            with_steps=self._responder.skipped_steps.keys().isdisjoint(witnessed),
            with_weights=is_durable,  # Only a drill needs them, and none loads from a fast tier.
        )
        self._witnesses.started(checkpoint.id, start, is_durable=is_durable)
        version = self._options.data_version
        loss = self._judge.loss_at(checkpoint.step)
        return {
            "metadata": self.monitor.state() | ({} if version is None else {DATA_VERSION: version}),
            "metrics": self._metrics.for_save(checkpoint.step, checkpoint.id, loss) or None,
        }

    def _notes_for_a_resume(self) -> dict[str, Any]:
        trainee = self._trainee
        state = TrainingState(trainee.model, trainee.optimizers, trainee.schedulers)
        return {
            "scheduler": state.scheduler_positions(),
            "lr": [json_number(rate) for rate in state.learning_rates()],
            "epoch": self._epoch_start.notes(),
        }

    def _is_time_to_save(self) -> bool:
        interval = self._options.save_seconds(self.post_save.advised_seconds)
        is_due = interval is not None and time.monotonic() - self._saved_at >= interval
        return is_due or self._marks.has(Marks.SAVE)

    def _finish_work(self, seconds: float) -> None:
        """Finish pending work, because a signal is about to end the process."""
        self._is_being_ended = True
        deadline = time.monotonic() + seconds
        self.saver.wait(seconds * 2 / 3)
        if self.ranks.is_first:
            self.telemetry.beat()
            self.context.reporter.close(deadline - time.monotonic())

    def _close_at_exit(self) -> None:
        # The interpreter leaves an uncaught exception here before it runs exit handlers.
        self.close(error=None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
