"""One wrapper's part in an attempt that has been opened: from the command's start to its end."""

import argparse
import logging
import os
import uuid
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from trainkeep.api import clock
from trainkeep.api.errors import GuardTripped
from trainkeep.api.run_context import RunContext
from trainkeep.distributed import launch
from trainkeep.launcher import leftovers, log_guards, watcher
from trainkeep.launcher.heartbeats import OutputHeartbeats
from trainkeep.launcher.logged_losses import LoggedLosses
from trainkeep.launcher.orders import Orders
from trainkeep.launcher.signals import Signals
from trainkeep.launcher.wrapper import run_command
from trainkeep.launcher.wrapper_end import EndReport
from trainkeep.launcher.wrapper_start import Plan
from trainkeep.node_health import Fault, NodeHealth
from trainkeep.training import handover
from trainkeep.training.supervision import Marks

logger = logging.getLogger("trainkeep")

_GRACE_AFTER_A_TRIP_SECONDS = 10.0


class WrappedAttempt:
    """`orders` are those of a supervisor, if one started this wrapper."""

    def __init__(self, context: RunContext, plan: Plan, orders: Orders | None = None) -> None:
        self._context, self._plan, self._orders = context, plan, orders
        context.reporter.attempt = attempt = plan.environment["TRAINKEEP_ATTEMPT"]
        self._notes = handover.Handover.of(context.home, attempt)
        self._report = EndReport(context, plan, self._notes)
        self._signals = Signals(self._on_stop)
        self._command_name = leftovers.name_of(attempt, plan.index)
        self._has_tripped = False
        first_step = int(plan.environment["TRAINKEEP_RESUME_STEP"] or 0)
        mode = plan.environment[log_guards.VARIABLE]
        losses = LoggedLosses(self._report.claim_guarding)
        self._guards = log_guards.LogGuards(context, mode, first_step, losses, self._on_trip)
        self._heartbeats = OutputHeartbeats(
            context.reporter,
            first_step,
            is_wanted=lambda: not self._notes.read().get("attempt"),
            guards=self._guards,
        )

    def run(self, args: argparse.Namespace, command: list[str]) -> int:
        """Returns the command's exit status."""
        reporter, plan, orders = self._context.reporter, self._plan, self._orders
        environment = self._environment(args)
        with self._signals:
            reporter.start(beat=self._beat)
            with ExitStack() as stack:
                if args.watch and plan.is_first:
                    # The watcher names the attempt, so the server must know it.
                    reporter.flush(10.0)
                    own = environment | (orders.environment_of_watcher() if orders else {})
                    place = (args.checkpoint_dir, self._context.run, args.keep)
                    stack.enter_context(watcher.watching(*place, own, self._signals))
                environment.setdefault(leftovers.VARIABLE, self._command_name)
                if orders:
                    environment |= orders.environment(environment)
                    orders.follow(self._signals)
                if orders and (plan.is_first or plan.is_last):
                    name = f"progress-{plan.index}"
                    stack.callback(orders.board.post_changes(name, self._heartbeats.look).set)
                status = self._run_command(command, environment)
            # A supervisor delivers what is left, and the next start should not wait for that.
            if not orders or orders.stopped_for == "orphaned" or self._signals.was_told_to_stop:
                reporter.close()
        if plan.is_first and not orders:
            self._notes.path.unlink(missing_ok=True)
        return status

    def _environment(self, args: argparse.Namespace) -> dict[str, str]:
        context = self._context
        environment = {**os.environ, **self._plan.environment}
        environment[handover.VARIABLE] = str(self._notes.path)
        if context.client and context.client.offset.seconds is not None:
            environment[clock.OFFSET_VARIABLE] = str(context.client.offset.seconds)
        if args.checkpoint_dir:
            environment["TRAINKEEP_SPOOL_DIR"] = str(context.home.parent)
        return environment

    def _run_command(self, command: list[str], environment: dict[str, str]) -> int:
        plan, orders, signals = self._plan, self._orders, self._signals
        # Most trainers print their progress on the first rank, and Megatron on the last.
        on_output = self._heartbeats.see if plan.is_first or plan.is_last else lambda _: None
        self._heartbeats.expect(" ".join(command))
        with NodeHealth(self._on_fault), self._heartbeats.reading():
            signals.sleep(plan.delays.get(launch.node_name(), 0))
            ending = run_command(command, environment, signals, on_output)
        signals.settle()
        self._heartbeats.beat()
        self._guards.finish()
        stopped_for = orders.stopped_for if orders else None
        if self._has_tripped:
            leftovers.kill_all(self._command_name)
            self._context.reporter.end_attempt("failed")
            ending, stopped_for = replace(ending, status=1), None
        elif stopped_for:
            self._report.on_ordered_stop(ending, command, stopped_for)
        else:
            self._report.on_end(ending, command)
        if orders:
            orders.close(
                status=ending.status,
                was_ordered=bool(stopped_for),
                was_signalled=ending.was_told_to_stop,
                was_warned=ending.was_warned,
            )
        return ending.status

    def _beat(self) -> None:
        self._heartbeats.beat()
        # A supervisor stops the other nodes by itself.
        is_among_others = self._plan.count > 1 and not self._orders
        if is_among_others and not self._has_tripped and (trip := self._report.trip_elsewhere()):
            self._on_trip(trip)

    def _on_trip(self, trip: GuardTripped) -> None:
        self._has_tripped = True
        logger.error("%s", trip)
        self._report.on_trip(trip)
        self._signals.end_child(self._command_name, _GRACE_AFTER_A_TRIP_SECONDS)

    def _on_stop(self) -> None:
        if self._orders:
            self._orders.marks.put(Marks.SAVE)
        self._report.on_stop(frozenset(self._signals.received))

    def _on_fault(self, fault: Fault) -> None:
        """The node's own watchers have seen something, perhaps long before the job will."""
        node, reporter = launch.node_name(), self._context.reporter
        facts: dict[str, Any] = {"cause": fault.cause, "nodes": [node], "log": fault.log or None}
        title = f"{fault.title} on {node}" if node not in fault.title else fault.title
        if fault.is_fatal and self._orders:
            incident = reporter.file_incident(title, source="crash", **facts)
            alarm = {"title": title, "cause": fault.cause, "nodes": [node], "incident": incident}
            self._orders.board.post(f"alarm-{self._plan.index}", **alarm)
        else:
            # Like an alert: it names no run, and joins the job's incident if the job then fails.
            reporter.send(
                "POST", "incidents/", id=str(uuid.uuid4()), title=title, source="alert", **facts
            )
