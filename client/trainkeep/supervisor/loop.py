"""The supervisor: it starts the job, sees how it ends, and decides what happens next."""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainkeep.api import clock
from trainkeep.api.errors import StartRefused
from trainkeep.api.run_context import RunContext
from trainkeep.api.run_name import RunName
from trainkeep.distributed import launch
from trainkeep.errors import TrainkeepError
from trainkeep.hostlist import compress
from trainkeep.launcher import watcher
from trainkeep.launcher.signals import Signals
from trainkeep.launcher.wrapper_start import open_attempt
from trainkeep.slurm import own_job
from trainkeep.supervisor.actions import Actions
from trainkeep.supervisor.decisions import Decision, Means, decide
from trainkeep.supervisor.faults import Outcome
from trainkeep.supervisor.hang_watch import HangWatch
from trainkeep.supervisor.journal import Journal
from trainkeep.supervisor.launchers import Launcher, Process
from trainkeep.supervisor.memory import Memory
from trainkeep.supervisor.one_attempt import OneAttempt
from trainkeep.supervisor.pool import Pool
from trainkeep.supervisor.standing import Standing
from trainkeep.supervisor.time_limit import TimeLimit
from trainkeep.supervisor.watching import Watch
from trainkeep.supervisor.wrappers import Wrappers
from trainkeep.training import restarts
from trainkeep.training.handover import Handover
from trainkeep.training.supervision import Board

_RETRY_SECONDS = 5.0


class Supervisor:
    def __init__(
        self, context: RunContext, name: RunName, args: argparse.Namespace, launcher: Launcher
    ) -> None:
        self._context, self._name, self._args, self._launcher = context, name, args, launcher
        nodes = launcher.nodes()
        if args.spares >= len(nodes):
            raise TrainkeepError(
                f"--spares {args.spares} leaves none of {len(nodes)} nodes to train."
            )
        size = len(nodes) - args.spares
        if args.min_nodes is not None and not 1 <= args.min_nodes <= size:
            raise TrainkeepError(f"--min-nodes must be from 1 to the {size} nodes that train.")
        self._signals = Signals(lambda: None)
        self._memory = Memory.load(context.home, own_job.job_id())
        os.environ.setdefault("TRAINKEEP_JOB_ID", self._memory.identity)
        self._standing = Standing(context, nodes[0])
        self._pool = Pool(
            launcher, self._standing, self._memory, size, args.selfcheck, args.min_nodes
        )
        self._journal = Journal(context, args.fleet, observes=args.observe)
        self._limit = TimeLimit(launcher, args.save_before)
        self._actions = Actions(
            *(context, launcher, self._signals, self._memory),
            *(self._pool, self._standing, self._journal, self._limit),
            hold=args.hold,
        )
        self._earlier_attempt: str | None = None
        self._uses_library = False
        self._deputy: Process | None = None

    def run(self) -> int:
        with self._signals:
            self._standing.refresh()
            self._standing.keep_asking()
            self._context.reporter.start()
            if obstacle := own_job.why_not_requeueable():
                print(f"trainkeep supervise: {obstacle}", file=sys.stderr, flush=True)
            try:
                self._watch_if_needed(has_trained=False)
                while (status := self._start_once()) is None:
                    pass
                return status
            finally:
                self._pool.stop_checks(self._pool.allocated)
                # A signal may mean that this node is going down. Slurm then ends the deputy.
                if self._deputy and not self._signals.was_told_to_stop:
                    self._deputy.terminate()
                self._context.reporter.close()

    def _start_once(self) -> int | None:
        """Returns the supervisor's exit status, or None to start again."""
        plan = self._plan_when_possible()
        if isinstance(plan, int | None):
            return plan
        outcome = self._run_attempt(plan)
        if outcome.fault is None and outcome.reason not in ("time_limit", "preempted"):
            return outcome.status
        self._pool.refresh(
            outcome.fault.nodes if outcome.fault and outcome.fault.is_down_in_slurm else []
        )
        if outcome.fault and self._signals.was_told_to_stop:
            self._journal.decided(f"{outcome.fault.title}. The job is being stopped from outside.")
            return outcome.status
        decision = decide(outcome, self._means(), self._memory)
        incident = outcome.fault.incident if outcome.fault else None
        status = self._actions.carry_out(decision, incident)
        return outcome.status if self._args.observe else status

    def _plan_when_possible(self) -> dict[str, Any] | int | None:
        """Open an attempt, however long the server or the storage is away."""
        refused_at = None
        while not self._signals.was_told_to_stop:
            if self._limit.is_near():
                text = "The time limit is near. Requeueing."
                return self._actions.carry_out(Decision("requeue", text))
            before = len(self._pool.training) or self._pool.size
            if not self._pool.arrange():
                unfit = (
                    compress(self._pool.unfit() & {*self._pool.allocated}) or "those that are gone"
                )
                text = f"Too few of the job's nodes are fit. Requeueing it without {unfit}."
                return self._actions.carry_out(Decision("requeue", text))
            if (count := len(self._pool.training)) != before:
                self._journal.decided(f"Training on {count} of {self._pool.size} nodes.")
            try:
                return self._open()
            except (TrainkeepError, OSError) as error:
                self._standing.refresh()
                unfit_now = self._pool.unfit() & {*self._pool.training}
                if isinstance(error, StartRefused) and unfit_now:
                    continue
                is_passing = self._standing.is_away or isinstance(error, OSError)
                refused_at = None if is_passing else refused_at or time.monotonic()
                if self._args.observe or (
                    refused_at and time.monotonic() - refused_at > self._args.hold
                ):
                    self._journal.decided(f"The job cannot start. {error}", page=True)
                    return 1
                text = f"The job cannot start yet, and keeps its nodes while it waits. {error}"
                self._journal.decided_once(f"wait {is_passing}", text, page=not is_passing)
            self._signals.sleep(_RETRY_SECONDS)
        return self._actions.after_a_stop_between_attempts()

    def _open(self) -> dict[str, Any]:
        args = argparse.Namespace(**vars(self._args))
        args.offline = args.verify_locally = True
        if self._standing.is_away or self._uses_library:
            # The library asks again when it starts. A verification has that long to finish.
            args.wait, args.verify_locally = 0.0, not self._uses_library
        facts = {"gpus": launch.visible_gpus(), "launchers": restarts.launchers()}
        wrappers = [{"node": node, **facts} for node in self._pool.training]
        plan = open_attempt(self._context, self._name, args, wrappers)
        address, port = self._launcher.meeting_place(self._pool.training[0])
        environment = plan["environment"]
        environment |= {
            "MASTER_ADDR": address,
            "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
        }
        environment["TRAINKEEP_NODES"] = ",".join(plan["nodes"])
        if self._standing.is_away:
            environment["TRAINKEEP_RESUME_WAIT"] = "0"
        if (client := self._context.client) and client.offset.seconds is not None:
            os.environ[clock.OFFSET_VARIABLE] = str(client.offset.seconds)
        return plan

    def _run_attempt(self, plan: dict[str, Any]) -> Outcome:
        context, args, attempt = self._context, self._args, plan["environment"]["TRAINKEEP_ATTEMPT"]
        handover = Handover.of(context.home, attempt)
        opening = {"plan": plan, "earlier_attempt": self._earlier_attempt}
        opening["save_signal"] = args.save_signal
        self._standing.follow(attempt)
        first_step = self._saved_step()
        wrappers = Wrappers(
            self._launcher, self._command(), Board.of(context.home, attempt), opening
        )
        self._earlier_attempt = attempt
        self._keep_a_deputy()

        def meanwhile() -> None:
            self._uses_library = self._uses_library or bool(handover.read().get("attempt"))
            self._standing.remembers_saves = args.watch and not self._uses_library
            if lost := self._pool.lost_spares():
                self._journal.decided(f"Slurm has taken the spare {compress(lost)} out of service.")
                self._keep_a_deputy()
            for news in self._pool.check_spares():
                self._journal.decided(news)

        watch = Watch(
            *(context, wrappers, self._standing, self._memory, self._journal),
            *(HangWatch(wrappers, args.hang_timeout), self._means, self._saved_step),
            limit=self._limit,
        )
        outcome = OneAttempt(
            *(context, self._launcher, self._signals, watch, handover, meanwhile),
            can_save=lambda: self._uses_library or bool(args.save_signal),
            saves_by_signal=bool(args.save_signal),
        ).run()
        self._uses_library |= bool(handover.read().get("attempt"))
        with suppress(OSError):
            handover.path.unlink()
        if self._limit.left() == float("inf"):
            self._limit.refresh()  # Slurm may only have failed to answer.
        if outcome.reason != "completed":
            self._watch_if_needed(has_trained=watch.hangs.first_step_at is not None)
        self._standing.refresh()
        return replace(outcome, has_saved=self._saved_step() > first_step)

    def _keep_a_deputy(self) -> None:
        here = os.environ.get("SLURMD_NODENAME")
        others = [node for node in self._pool.allocated if node != here]
        is_there = self._deputy and self._deputy.poll() is None
        if own_job.job_id() and here and others and not (is_there or self._args.observe):
            command = [sys.executable, "-m", "trainkeep.supervisor.deputy", here]
            command += [self._context.run, str(self._context.home)]
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            [self._deputy] = self._launcher.start(others[-1:], command, **quiet)

    def _watch_if_needed(self, *, has_trained: bool) -> None:
        """A trainer whose saves nobody registers would be restarted from step 0."""
        args, memory = self._args, self._memory
        if args.watch or not args.checkpoint_dir or args.observe or self._uses_library:
            return
        with suppress(OSError, TrainkeepError):
            is_unknown = has_trained or not self._context.offline_index.read()["lineage"]
            if memory.watches or (is_unknown and watcher.holds_saves(args.checkpoint_dir)):
                args.watch = memory.watches = True
                watcher.catch_up(args.checkpoint_dir, self._context.run, args.keep)

    def _command(self) -> list[str]:
        args = self._args
        options = [f"--run={self._context.run}", f"--keep={args.keep}", "--supervised"]
        options += [f"--checkpoint-dir={args.checkpoint_dir}"] if args.checkpoint_dir else []
        options += ["--watch"] if args.watch and not self._uses_library else []
        return [sys.executable, "-m", "trainkeep", "run", *options, "--", *args.command]

    def _means(self) -> Means:
        unreported = len(self._memory.put_aside) if self._standing.is_away else 0
        may_exclude = self._standing["may_exclude"] - unreported
        limits = (may_exclude, self._args.max_restarts, time.time())
        pool, can_requeue = self._pool, own_job.job_id() is not None
        count = len(pool.training)
        return Means(pool.spares(), *limits, can_requeue, count - pool.least, count < pool.size)

    def _saved_step(self) -> int:
        """The last step that the run is known to have saved, here or on the server."""
        noted = []
        with suppress(OSError, TrainkeepError):
            lineage = self._context.offline_index.read()["lineage"]
            noted = [entry["step"] for entry in lineage if not entry["suspect"]]
        return int(max([0, self._standing["saved_step"] or 0, *noted]))
