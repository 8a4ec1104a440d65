"""Plays the operator: causes each fault, waits for trainkeep to notice, and restarts the job.

It files no incident and picks no checkpoint. Those are what the game day tests.
"""

import itertools
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeep.api.client import Client, route
from trainkeep.errors import TrainkeepError
from trainkeep_site.demo.game_day.job import RANKS, Job
from trainkeep_site.polling import poll

FLEET = "game-day"
_VICTIM = RANKS - 1
# Stands in for a real model's step, so that the ranks' times are not all noise.
_STEP_SECONDS = 0.05
_START_SECONDS = 300
_WANTED_CAUSE = {"slow_node": "fail_slow", "inject_sdc": "sdc"}


class Exercise:
    def __init__(
        self, url: str, token: str, *, storage: Path, scratch: Path, detection_budget: float
    ) -> None:
        self._client = Client(url, token)
        name = uuid.uuid4().hex[:8]
        self.run = f"game-day-{name}"
        self.checkpoints = storage / self.run
        self._scratch, self._budget = scratch, detection_budget
        self._settings = {"TRAINKEEP_URL": url, "TRAINKEEP_TOKEN": token, "TRAINKEEP_RUN": self.run}
        self._fresh_nodes = (f"game-{name}-{number}" for number in itertools.count())
        self.result: dict[str, Any] = {}

    def play(self, scenarios: Sequence[str]) -> Generator[dict[str, Any], None, None]:
        """Yields each scenario's score. Afterwards `result` is the finished game day."""
        body = {"run": self.run, "fleet": FLEET, "throwaway": True, "scenarios": list(scenarios)}
        budget = {"phase": "detect", "seconds": self._budget}
        self._client.post(route("fleets", FLEET, "budgets"), budget)
        self._id = self._client.post("game-days/", body)["id"]
        self._job = self._start(list(itertools.islice(self._fresh_nodes, RANKS)))
        try:
            for kind in scenarios:
                yield self._scenario(kind)
            match = self._ends_as_if_uninterrupted()
            self.result = self._client.post(self._route("finish"), {"weights_match": match})
        finally:
            self._job.stop()
            if not self.result:
                with suppress(TrainkeepError):
                    self._end_attempt("cancelled")
                    self._client.post(self._route("cancel"), {})

    def _route(self, *parts: str) -> str:
        return route("game-days", self._id, *parts)

    def _start(self, nodes: list[str]) -> Job:
        return Job(
            nodes,
            directory=self._scratch,
            checkpoints=self.checkpoints,
            settings=self._settings,
            pause=_STEP_SECONDS,
        )

    def _scenario(self, kind: str) -> dict[str, Any]:
        # Two, so that going back too far is a mistake that can be made.
        self._wait_for("two verified checkpoints", lambda: self._verified_in_attempt() >= 2)
        broken, known = self._attempt()["id"], {each["id"] for each in self._incidents()}
        nodes = self._job.nodes
        self._client.post(self._route("scenarios", kind, "inject"), {"node": nodes[_VICTIM]})
        self._job.inject(kind, _VICTIM)

        def noticed() -> list[dict[str, Any]]:
            new = [each for each in self._incidents() if each["id"] not in known]
            if cause := _WANTED_CAUSE.get(kind):
                return [i for i in new if i["cause"] == cause and nodes[_VICTIM] in i["nodes"]]
            return [each for each in new if each["source"] != "telemetry"]

        # Long past its budget the fault counts as missed, and the exercise goes on.
        if not poll(noticed, 4 * self._budget):
            self._score(kind)
        self._job.stop(patience=5 if kind in ("kill_node", "inject_sdc") else 0)
        self._end_attempt("cancelled" if kind == "slow_node" else "failed")
        self._job = self._start([*nodes[:_VICTIM], next(self._fresh_nodes)])
        self._wait_for(
            "the job to train again",
            lambda: (latest := self._attempt())["id"] != broken and latest["training_at"],
        )
        for incident in noticed():
            closed = incident["recovered_at"] or self._attempt()["training_at"]
            self._client.patch(
                route("incidents", incident["id"]), {"remedy": "swap", "recovered_at": closed}
            )
        return self._score(kind)

    def _score(self, kind: str) -> dict[str, Any]:
        """Only the first call for a scenario scores it."""
        return dict(self._client.post(self._route("scenarios", kind, "score"), {}))

    def _ends_as_if_uninterrupted(self) -> bool:
        controls = self._job.controls
        self._wait_for("a step", lambda: controls.step.value)
        # Far enough ahead that every rank reads it before getting there.
        last_step = controls.last_step.value = controls.step.value + 10
        digest = self._final_digest()
        self._job = Job(
            self._job.nodes,
            directory=self._scratch,
            checkpoints=self._scratch / "uninterrupted",
            settings={},
            last_step=last_step,
        )
        return self._final_digest() == digest

    def _final_digest(self) -> str:
        written = self._job.controls.digest_file
        if not (poll(lambda: self._job.ended, _START_SECONDS) and written.exists()):
            raise TrainkeepError(f"The job did not finish.\n{self._job.last_words()}")
        return written.read_text()

    def _wait_for(self, what: str, condition: Callable[[], Any]) -> None:
        if not poll(lambda: not self._job.running or condition(), _START_SECONDS):
            raise TrainkeepError(
                f"Waited {_START_SECONDS} s for {what}. Is a worker running, and is "
                f"{self.checkpoints} under one of the server's storage roots?"
            )
        if not self._job.running:
            raise TrainkeepError(f"The job ended by itself.\n{self._job.last_words()}")

    def _attempt(self) -> dict[str, Any]:
        attempts = self._client.get(route("runs", self.run, "attempts"), limit=1)["results"]
        return attempts[0] if attempts else {"id": None, "ended_at": None}

    def _end_attempt(self, reason: str) -> None:
        if (attempt := self._attempt())["id"] and not attempt["ended_at"]:
            path = route("runs", self.run, "attempts", attempt["id"])
            self._client.patch(path, {"reason": reason})

    def _verified_in_attempt(self) -> int:
        attempt = self._attempt()["id"]
        saved = self._client.get("checkpoints/", run=self.run)["results"]
        return sum(each["attempt"] == attempt and each["status"] == "verified" for each in saved)

    def _incidents(self) -> list[dict[str, Any]]:
        return list(self._client.results("incidents/", run=self.run))
