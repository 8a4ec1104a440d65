"""Heartbeats with each rank's step times, sent in batches by rank 0."""

import threading
import uuid
from collections.abc import Sequence

import numpy as np

from trainkeep.api.client import route, timestamp
from trainkeep.api.reporter import Reporter

# Rows (steps times ranks) in one request.
_LARGEST_BATCH = 20_000


class Telemetry:
    """A heartbeat is sent only after progress: a live thread in a hung job proves nothing."""

    def __init__(self, reporter: Reporter, nodes: Sequence[str]) -> None:
        self._reporter = reporter
        self._nodes = nodes
        self._lock = threading.Lock()
        self._steps: list[int] = []
        self._times: list[np.ndarray] = []
        self._moved = True
        self.phase = "startup"
        self.step = 0

    def progress(self, phase: str | None = None, step: int | None = None) -> None:
        self.phase = phase or self.phase
        self.step = self.step if step is None else step
        self._moved = True

    def add(self, steps: list[int], times: np.ndarray) -> None:
        """`times` is [rank, step, (compute, data wait)]."""
        if self._reporter.client:
            with self._lock:
                self._steps += steps
                self._times.append(times)
                self._moved = True

    def beat(self) -> None:
        with self._lock:
            moved, self._moved = self._moved, False
            steps, self._steps = self._steps, []
            windows, self._times = self._times, []
        if not moved:
            return
        times = np.concatenate(windows, axis=1).round(6) if windows else np.zeros((0, 0, 2))
        length = max(1, min(1000, _LARGEST_BATCH // len(self._nodes)))
        for start in range(0, len(steps) or 1, length):
            some = steps[start : start + length]
            ranks = [
                {
                    "rank": rank,
                    "node": self._nodes[rank],
                    "steps": [[step, *pair] for step, pair in zip(some, pairs, strict=True)],
                }
                for rank, pairs in enumerate(times[:, start : start + length].tolist())
            ]
            self._reporter.send(
                "POST",
                route("runs", self._reporter.run, "telemetry"),
                id=str(uuid.uuid4()),
                attempt=self._reporter.attempt,
                sent_at=timestamp(),
                phase=self.phase,
                step=self.step,
                ranks=ranks,
            )
