"""Says what a supervisor decides: in the job's output, and on record."""

import sys
import uuid
from typing import Any

from trainkeep.api.client import route, timestamp
from trainkeep.api.run_context import RunContext


class Journal:
    def __init__(self, context: RunContext, fleet: str | None, *, observes: bool) -> None:
        self._context, self._fleet, self.observes = context, fleet, observes
        self._said: set[tuple[str | None, str]] = set()

    def decided(self, text: str, *, incident: str | None = None, **effects: Any) -> None:
        """`effects` are the decision's other fields. One that is only observed has none."""
        if self.observes:
            text, effects = f"Observed, and not done: {text}", {}
        print(f"trainkeep supervise: {text}", file=sys.stderr, flush=True)
        reporter = self._context.reporter
        reporter.send(
            "POST",
            route("runs", reporter.run, "decisions"),
            id=str(uuid.uuid4()),
            text=text,
            at=timestamp(),
            attempt=reporter.attempt,
            incident=incident,
            fleet=self._fleet,
            **effects,
        )

    def decided_once(self, key: str, text: str, **fields: Any) -> None:
        """For a state of things that is seen again and again during one attempt."""
        if (said := (self._context.reporter.attempt, key)) not in self._said:
            self._said.add(said)
            self.decided(text, **fields)
