"""Heartbeats with the loss and the ranks' step times, sent in batches by rank 0."""

import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from trainkeep.api.client import route, timestamp
from trainkeep.api.reporter import Reporter
from trainkeep.guards.judging import StepNumbers
from trainkeep.guards.timed_ranks import RankTimes

# Rows (steps times ranks) in one request.
_LARGEST_BATCH = 20_000
_MOST_STEPS = 1_000

_Window = tuple[list[StepNumbers], list[RankTimes]]


class Telemetry:
    """A heartbeat is sent only after progress: a live thread in a hung job proves nothing."""

    def __init__(self, reporter: Reporter, nodes: Sequence[str]) -> None:
        self._reporter = reporter
        self._nodes = nodes
        self._lock = threading.Lock()
        self._windows: list[_Window] = []
        # Called on the reporter's thread at each heartbeat.
        self.on_beat: Callable[[], None] = lambda: None
        self._moved = True
        self.phase = "startup"
        self.step = 0
        self._moves = 0

    def state(self) -> dict[str, object]:
        """For a supervisor: something that changes with every sign of progress."""
        return {"phase": self.phase, "step": self.step, "moves": self._moves}

    def progress(self, phase: str | None = None, step: int | None = None) -> None:
        self.phase = phase or self.phase
        self.step = self.step if step is None else step
        self._moves += 1
        self._moved = True

    def add(self, steps: list[StepNumbers], ranks: list[RankTimes]) -> None:
        if self._reporter.client:
            with self._lock:
                self._windows.append((steps, ranks))
                self._moved = True

    def beat(self) -> None:
        with self._lock:
            moved, self._moved = self._moved, False
            windows, self._windows = self._windows, []
        if not moved:
            return
        batch: list[_Window] = []
        count = 0
        for steps, ranks in windows:
            if count >= min(_MOST_STEPS, _LARGEST_BATCH // len(ranks)):
                self._send(batch)
                batch, count = [], 0
            batch.append((steps, ranks))
            count += len(steps)
        self._send(batch)
        self.on_beat()

    def _send(self, windows: list[_Window]) -> None:
        entries: dict[int, dict[str, Any]] = {}
        for steps, ranks in windows:
            for rank, role, times in ranks:
                new = {"rank": rank, "node": self._nodes[rank], "steps": []}
                entry = entries.setdefault(rank, new | ({"role": role} if role else {}))
                entry["steps"] += ([one.step, *two] for one, two in zip(steps, times, strict=True))
        losses = [
            one.for_the_curve()
            for steps, _ in windows
            for one in steps
            if (one.loss, one.grad_norm) != (None, None)
        ]
        self._reporter.send(
            "POST",
            route("runs", self._reporter.run, "telemetry"),
            id=str(uuid.uuid4()),
            attempt=self._reporter.attempt,
            sent_at=timestamp(),
            phase=self.phase,
            step=self.step,
            ranks=list(entries.values()),
            losses=losses or None,
        )
