"""A client that trains through the faults, and keeps its own account of what is true."""

import random
import threading
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import botocore.exceptions
import requests

from tests.registry.story import describe, flip_bit, write_weights

PATIENCE = 300


def now():
    return datetime.now(UTC)


@dataclass
class Saved:
    id: str
    step: int
    attempt: str
    # By the node's clock, which may be wrong.
    stamp: datetime
    path: Path
    on_s3: bool
    born_damaged: bool
    rotted: bool = False
    # Its attempt had a spike, and a clock so wrong that the spike could seem to cover all of it.
    may_be_tainted: bool = False
    # When the service first told us, or acknowledged, that it must not be used.
    unsafe_since: datetime | None = None


class Trainer(threading.Thread):
    def __init__(self, run, server, s3, seed):
        super().__init__(daemon=True)
        self.name, self.server, self.s3 = run, server, s3
        self.random = random.Random(f"{seed} {run}")
        self.stopping = threading.Event()
        self.attempts, self.incidents, self.saved = set(), set(), {}
        self.violations, self.retries, self.resumes = [], 0, 0
        self.skewed = self.late = 0
        self._skew = timedelta()
        # The requests that are held back, as in a spool. None while they are sent at once.
        self._spool = None

    def run(self):
        try:
            while not self.stopping.is_set():
                self.train_once()
        except Exception as error:
            self.violations.append(f"{self.name} could not go on: {error!r}")

    def call(self, method, path, body=None):
        """Send until it is acknowledged, as the real client's spool does."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            try:
                response = self.server.request(method, path, body, timeout=20)
            except requests.RequestException:
                pass
            else:
                if response.status_code < 500:
                    assert response.ok, f"{method} {path}: {response.text}"
                    return response.json()
            self.retries += 1
            time.sleep(0.2)
        raise TimeoutError(f"{method} {path}")

    def create(self, path, body):
        key = str(uuid.UUID(int=self.random.getrandbits(128), version=4))
        if self._spool is None or path == "incidents/":
            self._deliver(key, path, body)
        else:
            self._spool.append((key, path, body))
        return key

    def _deliver(self, key, path, body):
        assert self.call("POST", path, {"id": key, **body})["id"] == key

    def _drain_spool(self):
        """The attempt has to come first. Its checkpoints follow in any order."""
        held, self._spool = self._spool or [], None
        for request in held[:1] + self.random.sample(held[1:], len(held[1:])):
            self._deliver(*request)

    def train_once(self):
        parent = self.resume_point()
        self._skew = timedelta(seconds=self.random.choice([0, 0, 120, -120]))
        self._spool = [] if parent and self.random.random() < 0.3 else None
        self.skewed += bool(self._skew)
        self.late += self._spool is not None
        body = {"nodes": [f"{self.name}-node"], "resumed_from": parent and parent.id}
        body["started_at"] = str(now() + self._skew)
        attempt = self.create(f"runs/{self.name}/attempts/", body)
        self.attempts.add(attempt)
        policy = {"delete_enabled": True, "grace_seconds": 0}
        self.call("PATCH", f"runs/{self.name}/policy/", policy)

        first = parent.step + 1 if parent else 0
        steps = range(first, first + self.random.randint(4, 9))
        saved = [self.save(attempt, step) for step in steps]
        fate = self.random.random()
        if parent and fate < 0.4:
            self.report_spike(attempt, saved[self.random.randrange(len(saved)) :])
            for each in saved:
                each.may_be_tainted = bool(self._skew)
        elif parent and fate < 0.7:
            self._drain_spool()
            self.rot(saved[-3:])
        else:
            self.incidents.add(self.create("incidents/", {"title": "Crash", "run": self.name}))
        self._drain_spool()

    def save(self, attempt, step):
        serial = self.random.getrandbits(60)
        place = f"{self.name}/{step}-{serial}"
        path = write_weights(self.server.storage_root / place / "model.safetensors", serial)
        files, uri = [describe(path)], str(path.parent)
        if damaged := step > 2 and self.random.random() < 0.15:
            flip_bit(path)
        if self.random.random() < 0.3:
            uri = self.upload(path, place) or uri
        stamp = now() + self._skew
        body = {"run": self.name, "step": step, "uri": uri, "attempt": attempt, "files": files}
        key = self.create("checkpoints/", body | {"saved_at": str(stamp)})
        self.saved[key] = Saved(key, step, attempt, stamp, path, uri.startswith("s3:"), damaged)
        time.sleep(self.random.uniform(0.1, 0.5))
        return self.saved[key]

    def upload(self, path, place):
        failures = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError)
        try:
            key = f"{place}/{path.name}"
            self.s3.client.put_object(Bucket=self.s3.bucket, Key=key, Body=path.read_bytes())
        except failures:
            return None
        return f"s3://{self.s3.bucket}/{place}"

    def report_spike(self, attempt, spoiled):
        body = {"title": "Spike", "cause": "numerics", "run": self.name, "attempt": attempt}
        # As a guard does, on the node's own clock.
        body |= {"source": "guard", "suspect_since": str(spoiled[0].stamp)}
        self.incidents.add(self.create("incidents/", body))
        for each in spoiled:
            each.unsafe_since = now()

    def rot(self, newest):
        """Damage the newest checkpoints on disk while retention is counting on them."""
        victims = [each for each in newest if not (each.on_s3 or each.born_damaged)]
        for each in victims:
            each.rotted = True
            flip_bit(each.path)
            self.call("POST", f"checkpoints/{each.id}/verify/")
        for each in victims:
            deadline = time.monotonic() + PATIENCE
            while self.call("GET", f"checkpoints/{each.id}/")["status"] != "corrupt":
                assert time.monotonic() < deadline, f"the damage to {each.id} was never found"
                time.sleep(0.3)
            each.unsafe_since = now()

    def resume_point(self):
        while (answer := self.call("GET", f"runs/{self.name}/resume/"))["outcome"] == "undecided":
            time.sleep(0.3)
        self.resumes += 1
        if answer["checkpoint"] is None:
            assert not self.saved, f"resume says {answer['outcome']}, though safe ones were saved"
            return None
        chosen = self.saved[answer["checkpoint"]["id"]]
        if chosen.born_damaged or chosen.unsafe_since:
            self.violations.append(f"resume gave a corrupt or tainted checkpoint: {chosen}")
        if not (chosen.on_s3 or chosen.path.exists()):
            self.violations.append(f"resume gave a checkpoint whose files are gone: {chosen}")
        return chosen
