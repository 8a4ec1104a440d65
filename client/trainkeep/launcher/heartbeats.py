"""Heartbeats for a wrapped trainer, from the progress lines in its output."""

import re
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainkeep.api.client import route, timestamp
from trainkeep.api.clock import now
from trainkeep.api.reporter import Reporter
from trainkeep.diagnose.progress import Figures, read_figures
from trainkeep.launcher.log_guards import LogGuards

# Of a flood of output, only this much is read, this often.
_CHUNKS_KEPT, _LINES_READ, _READ_SECONDS = 500, 2_000, 1.0
_EVALUATING = re.compile(r"(?i)\b(evaluating|evaluation|validating|validation)\b")
# Megatron's and torchtitan's, on the command line or among the settings that they print.
_EVALUATES_EVERY = re.compile(
    r"(?<![\w-])-{0,2}(?:eval[_-]interval|validation\.freq)[ .=]+(\d{1,12})\b"
)
# How far apart the lines may be, until that has been seen: Megatron's default.
_USUAL_STEPS_APART, _LONGEST_GUESS_SECONDS = 100, 3_600.0


class OutputHeartbeats:
    """A trainer that prints no progress gets no heartbeats, and so is never taken to hang."""

    def __init__(
        self,
        reporter: Reporter,
        first_step: int,
        is_wanted: Callable[[], bool],
        guards: LogGuards | None = None,
    ) -> None:
        """`is_wanted` is false once the trainer turns out to send heartbeats of its own."""
        self._reporter, self._first_step, self._is_wanted = reporter, first_step, is_wanted
        self._guards = guards
        self._evaluates_every = self._steps_apart = self._steps_seen = 0
        self._is_pause_expected = False
        self._chunks: deque[tuple[float, bytes]] = deque(maxlen=_CHUNKS_KEPT)
        self._beating = threading.Lock()
        self._began_at = now()
        # The time and the step of the first two steps that were seen, and of the last.
        self._firsts: list[tuple[float, int | None]] = []
        self._last: tuple[float, Figures] | None = None
        self._longest_gap = 0.0
        self._phase = "running"
        self._chunks_seen = self._firsts_told = 0
        self._told: tuple[object, str] = (None, self._phase)

    def see(self, output: bytes) -> None:
        self._chunks.append((now(), output))
        self._chunks_seen += 1

    def expect(self, settings: str) -> None:
        """Note how often the trainer evaluates, if this says so: it may do that in silence."""
        if found := _EVALUATES_EVERY.findall(settings):
            self._evaluates_every = int(found[-1])

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Read meanwhile: beats are rare while the server is away, and a guard cannot wait."""
        ended = threading.Event()

        def read() -> None:
            while not ended.wait(_READ_SECONDS):
                with self._beating:
                    self._read()

        threading.Thread(target=read, name="trainkeep-output", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def look(self) -> dict[str, object]:
        """For a supervisor: something that changes with progress, or before any, with output."""
        with self._beating:
            self._read()
            if self._last is None:
                return {"phase": "unknown", "step": None, "moves": self._chunks_seen}
            return {"phase": self._phase, "step": self._last[1].step, "moves": self._last[0]}

    def beat(self) -> None:
        with self._beating:
            self._read()
            losses = self._guards.take_curve() if self._guards else None
            is_old = self._told == (self._last, self._phase) and not losses
            if not self._last or is_old or not self._is_wanted():
                return
            self._told = (self._last, self._phase)
            if len(self._firsts) > self._firsts_told:
                self._firsts_told = len(self._firsts)
                self._reporter.update_attempt(training_at=timestamp(self._training_at()))
            self._reporter.send(
                "POST",
                route("runs", self._reporter.run, "telemetry"),
                id=str(uuid.uuid4()),
                attempt=self._reporter.attempt,
                sent_at=timestamp(self._last[0]),
                phase=self._phase,
                step=self._last[1].step,
                interval_seconds=round(self._interval(self._last[1]), 3),
                losses=losses or None,
            )
        if self._guards:
            self._guards.keep_up()

    def _read(self) -> None:
        lines: deque[tuple[float, str]] = deque(maxlen=_LINES_READ)
        for _ in range(len(self._chunks)):
            at, chunk = self._chunks.popleft()
            text = b"\n".join(chunk.rsplit(b"\n", _LINES_READ)[-_LINES_READ:])
            lines.extend((at, line) for line in text.decode(errors="replace").split("\n"))
        for at, line in lines:
            if (figures := read_figures(line)) and self._guards:
                self._guards.see(at, line, figures)
            if figures and self._is_progress(figures):
                self._note_progress(at, figures)
            elif not self._last:
                self.expect(line)
            elif _EVALUATING.search(line):
                self._phase = "evaluating"

    def _note_progress(self, at: float, figures: Figures) -> None:
        if self._last:
            self._steps_apart = max(
                self._steps_apart, (figures.step or 0) - (self._last[1].step or 0)
            )
            if not self._is_pause_expected:
                self._longest_gap = max(self._longest_gap, at - self._last[0])
        if len(self._firsts) < 2:
            self._firsts.append((at, figures.step))
        self._steps_seen += 1
        self._is_pause_expected = self._evaluates_after(figures)
        self._last, self._phase = (
            (at, figures),
            "evaluating" if self._is_pause_expected else "running",
        )

    def _evaluates_after(self, figures: Figures) -> bool:
        """Whether an evaluation comes before the next line, as it does after the last step."""
        step, every = figures.step, self._evaluates_every
        if not (step and every):
            return False
        return step == figures.total or -step % every < max(self._steps_apart, 1)

    def _interval(self, figures: Figures) -> float:
        """Trainers log their first step out of turn, so only the third line shows the interval."""
        is_unknown = self._steps_seen < 3 and not figures.from_bar
        guess = _USUAL_STEPS_APART * (figures.step_seconds or 0) if is_unknown else 0
        return max(self._longest_gap, min(guess, _LONGEST_GUESS_SECONDS))

    def _is_progress(self, figures: Figures) -> bool:
        """A bar that is drawn again, or a monitor that repeats the last step, shows none."""
        last = self._last and self._last[1]
        if figures.step is None:
            return figures.loss is not None and not (last and last.loss == figures.loss)
        return not (last and (last.step, last.epoch) == (figures.step, figures.epoch))

    def _training_at(self) -> float:
        """The first line comes some steps after training began. The second gives their speed."""
        (first_at, first), (second_at, second) = self._firsts[0], self._firsts[-1]
        if first is None or second is None or not self._first_step < first < second:
            return first_at
        # A trainer that counts from elsewhere would put the start far too early.
        steps = min(first - self._first_step, second - first)
        return max(self._began_at, first_at - steps * (second_at - first_at) / (second - first))
