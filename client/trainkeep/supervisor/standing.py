"""What the server last said about the run, its nodes and its running attempt."""

import threading
import time
from dataclasses import asdict
from itertools import count
from typing import Any

from trainkeep.api.client import route
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing.resume_point import ResumePoint
from trainkeep.errors import TrainkeepError

_POLL_SECONDS, _REQUEST_SECONDS = 3.0, 10.0
# For a supervisor that has never heard from the server: its default settings.
_UNHEARD: dict[str, Any] = {
    **{"quarantined": [], "barred": [], "suspect": [], "may_exclude": 2},
    "deadlines": {"training": 280, "startup": 1_800, "saving": 1_200, "evaluating": 3_600},
}
_OF_NO_ATTEMPT: dict[str, Any] = {"saved_step": None, "taint": None, "slow": []}


class Standing:
    def __init__(self, context: RunContext, node: str) -> None:
        assert context.client
        self._context, self._node = context, node
        self._client = context.client.with_timeout(_REQUEST_SECONDS)
        self._attempt: str | None = None
        self._answer = _UNHEARD | _OF_NO_ATTEMPT
        self._remembered_step: int | None = None
        # Two threads ask, and the answers may come in another order.
        self._requests, self._answered = count(1), 0
        self._lock = threading.Lock()
        self.is_away = False
        # When the last answer was asked for, if nothing of this run was then waiting to be sent.
        self.complete_at = 0.0
        # A trainer that uses the library notes its own saves in the offline index.
        self.remembers_saves = False

    def __getitem__(self, name: str) -> Any:
        return self._answer[name]

    def keep_asking(self) -> None:
        def ask() -> None:
            while True:
                time.sleep(_POLL_SECONDS)
                self.refresh()

        threading.Thread(target=ask, name="trainkeep-standing", daemon=True).start()

    def follow(self, attempt: str | None) -> None:
        with self._lock:
            if attempt != self._attempt:
                self._attempt, self._answer = attempt, self._answer | _OF_NO_ATTEMPT

    def refresh(self) -> None:
        attempt, run = self._attempt, self._context.run
        try:
            number, asked_at = next(self._requests), time.time()
            self._context.spool.deliver(self._client)
            answer = self._client.get(
                route("runs", run, "standing"), attempt=attempt, node=self._node
            )
            with self._lock:
                if attempt == self._attempt and number > self._answered:
                    self._answer, self._answered, self.complete_at = answer, number, asked_at
            if self.remembers_saves and answer["saved_step"] != self._remembered_step:
                self._remember_resume_point(answer["saved_step"])
            self.is_away = False
        except (TrainkeepError, OSError):
            self.is_away = True

    def _remember_resume_point(self, saved_step: int | None) -> None:
        """So that a restart while the server is away goes back no further than it must."""
        answer = self._client.get(route("runs", self._context.run, "resume"))
        if offered := answer["checkpoint"]:
            record = self._client.get(route("checkpoints", offered["id"])) | {"uri": offered["uri"]}
            self._context.offline_index.offered(asdict(ResumePoint.of(record, answer["bases"])))
        if not any(each["reason"] == "pending" for each in answer["skipped"]):
            self._remembered_step = saved_step
