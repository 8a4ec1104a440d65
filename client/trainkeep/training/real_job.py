"""The job of a real attempt: it resumes, guards, saves and reports."""

import atexit
import logging
import os
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainkeep.api.client import timestamp
from trainkeep.api.clock import now
from trainkeep.api.start_check import StartCheck
from trainkeep.checkpointing.commit import Checkpoint
from trainkeep.checkpointing.loading import local_path
from trainkeep.checkpointing.post_save_sync import PostSaveSync
from trainkeep.checkpointing.saver import Saver
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep.drill.recorder import Recorder
from trainkeep.guards.judging import Judge
from trainkeep.guards.monitor import Monitor
from trainkeep.guards.replicas import ReplicaCheck
from trainkeep.guards.setup_checks import unsaved_parameters
from trainkeep.guards.telemetry import Telemetry
from trainkeep.guards.violations import Responder, earlier_violations
from trainkeep.training.attempt import Attempt
from trainkeep.training.job import Job, Trainee
from trainkeep.training.options import ADVISED, Options
from trainkeep.training.startup import find_resume_point, make_context

logger = logging.getLogger("trainkeep")

_COMMIT_SECONDS_AFTER_A_CRASH = 30.0


class RealJob(Job):
    drill = None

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
        self.ranks = ranks = Ranks()
        context, name = make_context(options, directory)
        self.context = context
        nodes = list(dict.fromkeys(ranks.nodes))
        check = StartCheck(
            context, name, nodes, fleet=options.fleet, directory=directory, saves_there=saves_there
        )
        self._violations = ranks.on_first(
            lambda: earlier_violations(context, options.guards, armed=options.armed)
        )
        self.scratch = Path(
            tempfile.gettempdir(), ranks.on_first(lambda: f"trainkeep-{uuid.uuid4().hex}")
        )
        self._point = find_resume_point(
            context, ranks, options, check, self.scratch, find_unknown, insist=insist
        )
        self.checkpoint = local_path(self._point, self.scratch) if self._point else None
        self.bases = (
            [local_path(each, self.scratch) for each in self._point.bases] if self._point else []
        )

        self.monitor: Monitor | None = None
        self.telemetry = Telemetry(context.reporter, ranks.nodes)
        self.post_save = PostSaveSync(
            context, directory, rotate=rotate, ask_interval=options.save_every == ADVISED
        )
        self.saver = Saver(context, ranks, self.post_save, self.scratch, self._note_save)
        self.committer = self.saver.committer
        self._attempt = Attempt(
            context.reporter, ranks, started_at, options.fleet, self._finish_work
        )
        self.attempt_id = self._attempt.id
        self._process, self._closed = os.getpid(), False
        if ranks.is_first:
            context.reporter.start(options.heartbeat_seconds, self.telemetry.beat)
        atexit.register(self._close_at_exit)

    def begin(self, trainee: Trainee, step: int) -> None:
        options, ranks = self._options, self.ranks
        self._judge = Judge(options.guards, has_scaler=trainee.has_scaler)
        if self._point:
            self._judge.recall(self._point.metadata.get("recent_losses", []))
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
            on_witness=self.committer.send_witness,
            group=ranks.group,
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

    def batch(self, batch: Any) -> None:
        self._recorder.batch(batch)

    def end_step(self, step: int, loss: Any) -> bool:
        assert self.monitor
        self._recorder.step(step, loss)
        self.monitor.end_step(step, loss)
        every = self._options.save_every
        return step % every == 0 if isinstance(every, int) else self.monitor.save_is_due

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
            self.monitor.catch_up()
            self._recorder.finish()
        with self.phase("saving"):
            self.committer.wait()

    def close(self, reason: str | None = None, error: BaseException | None = None) -> None:
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        if self.monitor:
            self.monitor.close()
        self.committer.wait(_COMMIT_SECONDS_AFTER_A_CRASH if error else None)
        if self.ranks.is_first:
            self.telemetry.beat()
        self._attempt.end(reason, error, self.telemetry.step)
        self.post_save.stop(0 if error else self.context.reporter.closing_wait)
        self.committer.stop()
        if self.ranks.is_first:
            self.context.reporter.close()
        if self.ranks.leads_node:
            shutil.rmtree(self.scratch / "fetched", ignore_errors=True)
        with suppress(OSError):
            self.scratch.rmdir()

    def _announce(self, trainee: Trainee, step: int) -> None:
        point = self._point
        known = point if point and point.id else None
        parent = (
            {"resumed_from": known.id} if known else {"weights_from": self._options.weights_from}
        )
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

    def _note_save(self, checkpoint: Checkpoint) -> dict[str, Any]:
        self._saved_at = time.monotonic()
        if not self.monitor:
            return {}
        self.monitor.save_is_due = False
        # A drill knows nothing of skipped updates, and would take them for a bad restore.
        witnessed = range(checkpoint.step + 1, checkpoint.step + 1 + MINIMUM_STEPS)
        if self._responder.skipped_steps.keys().isdisjoint(witnessed):
            self._recorder.saved(checkpoint.step, key=checkpoint.id)
        return {"metadata": {"recent_losses": self._judge.recent_losses()}}

    def _is_time_to_save(self) -> bool:
        interval = self._options.save_seconds(self.post_save.advised_seconds)
        return interval is not None and time.monotonic() - self._saved_at >= interval

    def _finish_work(self, seconds: float) -> None:
        """Finish pending work, because a signal is about to end the process."""
        self.committer.wait(seconds * 2 / 3)
        if self.ranks.is_first:
            self.telemetry.beat()
            self.context.reporter.close(seconds / 3)

    def _close_at_exit(self) -> None:
        # The interpreter leaves an uncaught exception here before it runs exit handlers.
        self.close(error=None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
