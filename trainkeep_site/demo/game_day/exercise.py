"""Plays the fault: it causes each one, waits until the job is back, and repairs the node.

It files no incident, picks no checkpoint and restarts nothing. Those are what the game day tests.
"""

import shutil
import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainkeep.api.client import Client, route
from trainkeep.errors import TrainkeepError
from trainkeep_site.demo.game_day.controls import Controls
from trainkeep_site.demo.game_day.job import Job, placement
from trainkeep_site.demo.polling import poll

FLEET = "game-day"
_START_SECONDS = 300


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
        self._options = [*placement(name), "--no-selfcheck", f"--hang-timeout={self._budget / 3}"]
        self.result: dict[str, Any] = {}

    def play(self, scenarios: Sequence[str]) -> Generator[dict[str, Any], None, None]:
        """Yields each scenario's score. Afterwards `result` is the finished game day."""
        body = {"run": self.run, "fleet": FLEET, "throwaway": True, "scenarios": list(scenarios)}
        budget = {"phase": "detect", "seconds": self._budget}
        self._client.post(route("fleets", FLEET, "budgets"), budget)
        self._id = self._client.post("game-days/", body)["id"]
        controls = Controls(self.checkpoints / ".controls")
        self._job = Job(controls, self.checkpoints)
        try:
            self._job.supervise(self._options, self._settings)
            for kind in scenarios:
                yield self._scenario(kind)
            match = self._ends_as_if_uninterrupted()
            self.result = self._client.post(self._route("finish"), {"weights_match": match})
        finally:
            self._job.stop()
            shutil.rmtree(controls.directory, ignore_errors=True)
            with suppress(TrainkeepError):
                self._repair()
                if not self.result:
                    self._client.post(self._route("cancel"), {})

    def _route(self, *parts: str) -> str:
        return route("game-days", self._id, *parts)

    def _scenario(self, kind: str) -> dict[str, Any]:
        # Two, so that going back too far is a mistake that can be made.
        self._wait_for("two verified checkpoints", lambda: self._verified_in_attempt() >= 2)
        broken, victim = self._attempt()["id"], self._job.controls.read("last-node")
        if kind == "inject_sdc":
            # A save between the record and the flip would be sound, and scored as corrupt.
            self._job.controls.write("fault", f"pause {victim}")
            self._wait_for("the job to pause", lambda: self._job.controls.read("paused"))
        self._client.post(self._route("scenarios", kind, "inject"), {"node": victim})
        self._job.controls.write("fault", f"{kind} {victim}")
        # Long past its budget the fault counts as missed, and the exercise goes on.
        if poll(lambda: self._job.ended or self._attempt()["id"] != broken, 4 * self._budget):
            self._wait_for("the job to train again", lambda: self._attempt()["training_at"])
        score = dict(self._client.post(self._route("scenarios", kind, "score"), {}))
        self._repair()
        return score

    def _repair(self) -> None:
        """Release the nodes from this run's incidents only, since they may be real ones."""
        with suppress(FileNotFoundError):
            self._job.controls.write("fault", "")
        for incident in self._client.results("incidents/", run=self.run):
            if incident["nodes"]:
                self._client.post(route("incidents", incident["id"], "clear"), {})

    def _ends_as_if_uninterrupted(self) -> bool:
        controls = self._job.controls
        self._wait_for("a checkpoint", self._verified_in_attempt)
        # Far enough ahead that every rank reads it before getting there.
        controls.write("last-step", int(controls.read("step")) + 20)
        digest = self._final_digest()
        self._job = Job(Controls(self._scratch / "controls"), self._scratch / "uninterrupted")
        self._job.controls.write("last-step", controls.read("step"))
        self._job.run_undisturbed()
        return self._final_digest() == digest

    def _final_digest(self) -> str:
        poll(lambda: self._job.ended, _START_SECONDS)
        if not (digest := self._job.controls.read("digest")):
            raise TrainkeepError(f"The job did not finish.\n{self._job.last_words()}")
        return digest

    def _wait_for(self, what: str, condition: Callable[[], Any]) -> None:
        if not poll(lambda: self._job.ended or condition(), _START_SECONDS):
            raise TrainkeepError(
                f"Waited {_START_SECONDS} s for {what}. Is a worker running, and is "
                f"{self.checkpoints} under one of the server's storage roots?"
            )
        if self._job.ended:
            raise TrainkeepError(f"The job ended by itself.\n{self._job.last_words()}")

    def _attempt(self) -> dict[str, Any]:
        attempts = self._client.get(route("runs", self.run, "attempts"), limit=1)["results"]
        return attempts[0] if attempts else {"id": None, "ended_at": None}

    def _verified_in_attempt(self) -> int:
        attempt = self._attempt()["id"]
        saved = self._client.get("checkpoints/", run=self.run)["results"]
        return sum(each["attempt"] == attempt and each["status"] == "verified" for each in saved)
