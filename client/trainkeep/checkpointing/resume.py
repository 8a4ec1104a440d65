"""Decides where to resume. This is the only request for which a job waits."""

import json
import logging
import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from trainkeep.api.client import Client, RequestRefused, ServerUnavailable, route
from trainkeep.api.errors import NoSafeCheckpoint, ResumeUndecided
from trainkeep.api.offline_index import doubt_about
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing.resume_point import FAST_COPY, ResumePoint
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import FileRecord, read_manifest
from trainkeep.storage import normalize_uri

logger = logging.getLogger("trainkeep")

_SHORTEST_REQUEST_SECONDS = 10.0
_ACCEPT_VARIABLE = "TRAINKEEP_ACCEPT"


class Resolver:
    """Chooses the resume point. It returns None only when the run is known to have none."""

    def __init__(
        self,
        context: RunContext,
        nodes: Sequence[str],
        *,
        wait: float,
        offline: bool = False,
        verify_locally: bool = True,
    ) -> None:
        self._context = context
        self._nodes = list(nodes)
        self._wait = wait
        self._offline = offline
        self._verify_locally = verify_locally
        self._damaged: dict[tuple[str | None, str], str] = {}
        self.exclude_nodes: list[str] = []
        self.was_offline = False

    def choose(self) -> ResumePoint | None:
        client = self._context.client
        if client is None:
            if self._context.offline_index.read()["heard_at"] and not self._offline:
                raise ResumeUndecided(
                    f"Run {self._context.run} has used a registry, and TRAINKEEP_URL is not set. "
                    "Set it, or allow an offline resume."
                )
            return self._from_offline_index()
        try:
            return self._from_registry(client)
        except ServerUnavailable as error:
            if self._offline and self._context.offline_index.read()["heard_at"]:
                logger.warning("%s", error)
                return self._from_offline_index()
            raise ResumeUndecided(f"Cannot learn where to resume. {error}") from error
        except RequestRefused as error:
            raise ResumeUndecided(f"Cannot learn where to resume. {error}") from error

    def reject(self, point: ResumePoint, problem: str) -> None:
        """Ask the registry to verify a checkpoint again after it failed its check on load."""
        logger.warning("Not resuming from %s: %s", point.uri, problem)
        self._damaged[point.id, point.uri] = problem
        if not point.hosts and point.uri != point.fast_uri:  # The nodes' reports speak for those.
            for each in (point, *point.bases):
                self._context.reporter.send("POST", route("checkpoints", each.id, "verify"))

    def identify(self, uri: str) -> ResumePoint:
        """A checkpoint that the user chose, with what is known of it."""
        uri = normalize_uri(uri)
        known = {entry["id"]: entry for entry in self._context.offline_index.read()["lineage"]}
        record = next((entry for entry in known.values() if entry["uri"] == uri), None)
        if client := self._context.client:
            try:
                self._context.spool.deliver(client)
                record = self._look_up(client, uri)
                base = record and record["base"]
                while base:
                    known[base] = client.get(route("checkpoints", base))
                    base = known[base]["base"]
            except TrainkeepError as error:
                logger.warning("Cannot look up %s: %s", uri, error)
        if record is None:
            logger.warning("%s is not registered, so this attempt names no parent.", uri)
            return ResumePoint(uri)
        if doubt := doubt_about(record) or record.get("suspect"):
            logger.warning("Resuming from %s as requested, although it is %s.", uri, doubt)
        if (bases := _bases_of(record, known)) is None:
            raise ResumeUndecided(f"{uri} is differential, and its base cannot be looked up.")
        point = ResumePoint.of(record, bases)
        point.prefer(uri)
        return point

    def is_still_at(self, origin: str) -> bool:
        """Whether it is certain that the job has saved nothing since it was told to start there."""
        told = self._context.offline_index.read().get("told")
        if not told or told["origin"] != origin:
            return False
        # An offline index that the nodes do not share knows only its own node's saves.
        registered = self._latest_registered()
        return registered is not None and registered <= set(told.get("registered", ()))

    def note_told(self, origin: str) -> None:
        known = {entry["id"] for entry in self._context.offline_index.read()["lineage"]}
        self._context.offline_index.told(origin, self._latest_registered() or known)

    def _latest_registered(self) -> set[str] | None:
        """The ids of the run's latest checkpoints. None if the registry does not say."""
        if self._context.client is None:
            return set()
        client = self._context.client.with_timeout(_SHORTEST_REQUEST_SECONDS)
        try:
            self._context.spool.deliver(client)
            latest = client.get("checkpoints/", run=self._context.run)["results"]
        except TrainkeepError:
            return None
        return {each["id"] for each in latest}

    def _look_up(self, client: Client, uri: str) -> dict[str, Any] | None:
        for record in client.results("checkpoints/", run=self._context.run):
            if normalize_uri(record["uri"]) == uri and record["status"] != "deleted":
                return client.get(route("checkpoints", record["id"]))
        manifest = read_manifest(uri)  # Another run's checkpoint, or a copy.
        if manifest and "id" in manifest.metadata:
            return {**client.get(route("checkpoints", manifest.metadata["id"])), "uri": uri}
        return None

    def _from_registry(self, client: Client) -> ResumePoint | None:
        answer = self._settled_answer(client)
        self._context.offline_index.answered(answer["outcome"])
        self._context.offline_index.learn(
            {**each, "tainted": each["reason"] == "tainted", "status": each["reason"]}
            | {"drill": "failed" if each["reason"] == "drill_failed" else None}
            for each in answer["skipped"]
        )
        self._pass_on(answer)
        point = self._pending_but_sound(client, answer) or self._offered(client, answer)
        if point is None and answer["outcome"] != "empty":
            refusal = NoSafeCheckpoint if answer["outcome"] == "unsafe" else ResumeUndecided
            reason = _none_usable(self._context.run, answer["skipped"])
            raise refusal(" ".join([reason, *_ways_out(client, answer)]))
        if point:
            restore = answer.get("restore") or {}
            point.bytes_per_second = restore.get("bytes_per_second")
            point.delays = restore.get("delay_seconds") or {}
        return point

    def _settled_answer(self, client: Client) -> dict[str, Any]:
        """Ask the registry until no newer checkpoint awaits verification, or the wait times out."""
        deadline = time.monotonic() + self._wait
        pause = 0.1
        while True:
            left = deadline - time.monotonic()
            try:
                answer = self._ask(client.with_timeout(max(left, _SHORTEST_REQUEST_SECONDS)))
                if left <= 0 or not (_pending(answer) or self._damage_in(answer)):
                    return answer
            except ServerUnavailable:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(max(0.0, min(pause, deadline - time.monotonic())))
            pause = min(pause * 1.5, 2.0)

    def _ask(self, client: Client) -> dict[str, Any]:
        self._context.spool.deliver(client)
        path = route("runs", self._context.run, "resume")
        answer = client.post(path, {"nodes": self._nodes}) if self._nodes else client.get(path)
        if not isinstance(answer, dict) or not {"outcome", "checkpoint"} <= answer.keys():
            raise ServerUnavailable(f"{client.url} gave an answer that is not trainkeep's.")
        return answer

    def _pass_on(self, answer: dict[str, Any]) -> None:
        for each in answer["skipped"][:10]:
            logger.warning(
                "Skipping step %s: %s", each["step"], each.get("detail") or each["reason"]
            )
        for warning in answer.get("warnings") or []:
            logger.warning("%s", warning)
        self.exclude_nodes = answer["exclude_nodes"]
        if unfit := sorted(set(self.exclude_nodes) & set(self._nodes)):
            logger.warning("This job runs on nodes that it should avoid: %s", ", ".join(unfit))

    def _damage_in(self, answer: dict[str, Any]) -> str | None:
        if not answer["checkpoint"]:
            return None
        place = answer.get("copy") or answer["checkpoint"]
        return self._damaged.get((answer["checkpoint"]["id"], normalize_uri(place["uri"])))

    def _offered(self, client: Client, answer: dict[str, Any]) -> ResumePoint | None:
        if not answer["checkpoint"]:
            return None
        if damage := self._damage_in(answer):
            raise ResumeUndecided(
                f"The registry offers step {answer['checkpoint']['step']}, but here {damage}"
            )
        bases = [_in_full(client, base) for base in answer.get("bases") or []]
        point = ResumePoint.of(_in_full(client, answer["checkpoint"]), bases)
        point.check_on_load = bool(answer.get("check_on_load"))
        if copy := answer.get("copy"):
            point.prefer(normalize_uri(copy["uri"]))
            point.copy = copy["id"]
            point.hosts = set(copy["hosts"].values())
        return point

    def _pending_but_sound(self, client: Client, answer: dict[str, Any]) -> ResumePoint | None:
        """Verify a pending checkpoint locally, since no worker did so in time.

        Skipping it would throw away the newest work.
        """
        for skipped in _pending(answer) if self._verify_locally else []:
            record = _in_full(client, skipped)
            spread = record.get("base") or any(each.get("host") for each in record["files"])
            is_full = bool(answer["checkpoint"] and answer["checkpoint"].get("has_optimizer"))
            if not (
                doubt_about(record) or spread or self._flaw_in(record, needs_optimizer=is_full)
            ):
                logger.warning("Step %s is still pending; it was verified here.", record["step"])
                return ResumePoint.of(record)
        return None

    def _from_offline_index(self) -> ResumePoint | None:
        notes, self.was_offline = self._context.offline_index.read(), True
        if notes["heard_at"]:
            logger.warning(
                "Choosing without the registry, from what it said %s ago. "
                "A checkpoint that was tainted since then will be treated as safe.",
                _age(max(0.0, time.time() - notes["heard_at"])),
            )
        skipped, known = [], {entry["id"]: entry for entry in notes["lineage"]}
        flaw_in = cache(lambda name: known[name]["suspect"] or self._flaw_in(known[name]))
        for entry in notes["lineage"]:
            bases, reason = _bases_of(entry, known), flaw_in(entry["id"])
            if bases is None or any(flaw_in(base["id"]) for base in bases):
                reason = reason or "its base is not known to be sound"
            elif not reason:
                return ResumePoint.of(entry, bases)
            logger.warning("Skipping step %s: %s", entry["step"], reason)
            skipped.append({"step": entry["step"], "reason": reason})
        if skipped or notes["outcome"] != "empty":
            refusal = ResumeUndecided if notes["heard_at"] else NoSafeCheckpoint
            raise refusal(_none_usable(self._context.run, skipped))
        return None

    def _flaw_in(self, record: dict[str, Any], needs_optimizer: bool = False) -> str | None:
        from trainkeep.verify import verify_checkpoint
        from trainkeep.verify.basis import is_only_likely, likely_keys

        if damage := self._damaged.get((record["id"], normalize_uri(record["uri"]))):
            return damage
        if record["uri"] == (record.get("metadata") or {}).get(FAST_COPY):
            # Only its nodes can read it. They checked its values, and check its digests on load.
            return "pending" if record.get("status") == "pending" else None
        expected = [FileRecord.from_dict(each) for each in record.get("files") or []]
        accepted = _accepted_keys()
        report = verify_checkpoint(record["uri"], expected=expected or None, accepted=accepted)
        if report.status == "verified":
            is_weights_only = needs_optimizer and "optimizer" in report.resume_lacks
            return "weights_only" if is_weights_only else None
        errors = [each.to_dict() for each in report.findings if each.severity == "error"]
        if not errors:
            return "missing" if report.gone else report.status
        if not is_only_likely(errors):
            return str(errors[0]["message"])
        keys = shlex.quote(json.dumps([*accepted, *likely_keys(errors)]))
        return f"{errors[0]['message']} To accept it, set {_ACCEPT_VARIABLE}={keys}"


def _accepted_keys() -> list[str]:
    """The findings that count as harmless where the job verifies a checkpoint itself."""
    with suppress(ValueError):
        keys = json.loads(os.environ.get(_ACCEPT_VARIABLE) or "[]")
        if isinstance(keys, list) and all(isinstance(key, str) for key in keys):
            return keys
    raise ResumeUndecided(f"{_ACCEPT_VARIABLE} must be a JSON list of the keys of findings.")


def _ways_out(client: Client, answer: dict[str, Any]) -> Iterator[str]:
    """What a person can do about a checkpoint that is only likely to be damaged."""
    for doubted in [each for each in answer["skipped"] if each.get("only_likely")][:1]:
        yield (
            f"Step {doubted['step']}: {doubted['detail']} If it is sound, run `trainkeep accept "
            f"{doubted['id']}` with an on-call token, or accept it at "
            f"{client.url}/checkpoints/{doubted['id']}/ and start again."
        )
        if fallback := (answer.get("awaiting_confirmation") or {}).get("fallback"):
            yield f"If it is damaged, choose step {fallback['step']} on the run's page."


def _in_full(client: Client, checkpoint: dict[str, Any]) -> dict[str, Any]:
    return client.get(route("checkpoints", checkpoint["id"]))


def _bases_of(record: dict[str, Any], known: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return a checkpoint's bases, oldest first, or None if one of them is not known."""
    chain = [record]
    while base := chain[0]["base"]:
        if base not in known:
            return None
        chain.insert(0, known[base])
    return chain[:-1]


def _pending(answer: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in answer["skipped"] if each["reason"] == "pending"]


def _none_usable(run: str, skipped: list[dict[str, Any]]) -> str:
    reasons = "; ".join(f"step {each['step']}: {each['reason']}" for each in skipped[:5])
    return f"Run {run} has no checkpoint that is known to be safe" + (
        f" ({reasons})." if reasons else "."
    )


def _age(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
