"""Keep the registry in step with a trainer's output directory."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainkeep.api.client import Client, RequestRefused, parse_timestamp, route, timestamp
from trainkeep.api.clock import RESOLUTION_SECONDS, storage_offset
from trainkeep.discovery.candidates import Candidate, find_candidates
from trainkeep.discovery.hard_links import HardLinks
from trainkeep.discovery.lookalikes import find_lookalikes, is_named_like_a_save
from trainkeep.discovery.readiness import Readiness, examine
from trainkeep.formats.megatron import COMMON_FILE
from trainkeep.manifest import MANIFEST_NAME, hash_files
from trainkeep.storage import (
    Changed,
    Location,
    NotFound,
    StorageError,
    is_s3,
    normalize_uri,
    open_location,
)
from trainkeep.storage.uris import is_within

_SAME_MOMENT = 0.001
# The metadata key for the original file time of a checkpoint whose time was corrected. It is stored
# because no two scans measure the same offset.
_FILE_TIME = "trainkeep_file_time"


@dataclass
class _Known:
    """A checkpoint that the registry has. Its times are by the clock that dates the files."""

    id: str
    step: int
    saved_at: float
    registered_at: float
    saved_at_on_record: float  # By the server's clock.
    is_live: bool

    def was_saved_at(self, moment: float) -> bool:
        times = (self.saved_at, self.saved_at_on_record)
        return any(abs(each - moment) < _SAME_MOMENT for each in times)


class Registrar:
    """Each `sweep` is safe to repeat, so one that fails half way is simply run again."""

    def __init__(
        self,
        client: Client,
        uri: str,
        run: str,
        *,
        attempt: str | None,
        is_beside_trainer: bool,
        settle_seconds: float,
        links: HardLinks | None = None,
        say: Callable[[str], None],
    ) -> None:
        self._client = client
        self._uri = normalize_uri(uri)
        self._run = run
        self._attempt = attempt
        self._is_beside_trainer = is_beside_trainer
        self._settle_seconds = settle_seconds
        self._links = links
        self._say = say
        self._known: dict[str, list[_Known]] = {}
        self._seen: dict[Candidate, tuple[float, Readiness | None]] = {}
        self._done: set[Candidate] = set()
        self._said: dict[str, str] = {}
        self._last_found: list[Candidate] | None = None
        self._last_listed: set[str] = set()
        self._lookalikes: list[str] = []
        self._stepless: set[Candidate] = set()
        self._registered = 0
        self.refusals = 0

    def sweep(self) -> float:
        """Register and report what is in the directory.

        Returns the time until another save may be ready to register.
        """
        location = open_location(self._uri)
        if location.is_file:
            raise StorageError(f"{self._uri} is a file: name the directory that holds it")
        files = location.files()
        candidates = find_candidates(files, location.name)
        found = [candidate for candidate in candidates if self._is_real(candidate)]
        if (listed := {info.path for info in files}) != self._last_listed:
            self._note_lookalikes(find_lookalikes(location, files, candidates))
            self._last_listed = listed
        self._done.intersection_update(found)
        self._seen = {c: self._seen.get(c, (time.monotonic(), None)) for c in found}
        if found != self._last_found:
            self._known = self._fetch_known()
        waits = [0.0]
        for candidate in found:
            if candidate not in self._done:
                with suppress(NotFound, Changed):  # The trainer got there first.
                    waits.append(self._consider(location, candidate))
        self._report_gone(location, found)
        if self._links:
            self._links.update()
        self._last_found = found
        return max(waits)

    def unregistered_saves(self) -> list[str]:
        """What looks like checkpoints, where the registry would otherwise know of none here."""
        if any(self._known.values()):
            return []
        stepless = [c.label for c in self._last_found or () if c in self._stepless]
        return self._lookalikes + [label for label in stepless if is_named_like_a_save(label)]

    def summary(self) -> str:
        return f"{len(self._last_found or ())} found in {self._uri}, {self._registered} new"

    def _note_lookalikes(self, paths: list[str]) -> None:
        for path in sorted(set(paths) - set(self._lookalikes)):
            self._say(f"{path}: skipped, as it looks like a checkpoint in an unknown format")
        self._lookalikes = paths

    @cached_property
    def _offset(self) -> float:
        """What to add to a file's time to get the server's."""
        if is_s3(self._uri) or (to_server := self._client.measured_offset()) is None:
            return 0.0
        to_storage = storage_offset(self._uri)
        # Where files are dated by their writer's clock, this node's matters only if it wrote them.
        if to_storage is None or not (to_storage or self._is_beside_trainer):
            return 0.0
        offset = to_server - to_storage
        return offset if not to_storage or abs(offset) > 2 * RESOLUTION_SECONDS else 0.0

    def _place(self, candidate: Candidate) -> str:
        return f"{self._uri}/{candidate.path}".rstrip("/")

    def _is_real(self, candidate: Candidate) -> bool:
        """A link such as last.ckpt is another name for a checkpoint that is found anyway."""
        place = self._place(candidate)
        if is_s3(place) or not candidate.path or not Path(place).is_symlink():
            return True
        return not Path(place).resolve().is_relative_to(Path(self._uri).resolve())

    def _fetch_known(self) -> dict[str, list[_Known]]:
        known: dict[str, list[_Known]] = {}
        for row in self._client.results("checkpoints/", run=self._run):
            place = normalize_uri(row["uri"])
            if is_within(place, self._uri) and row["tier"] == "remote":
                on_record = parse_timestamp(row["saved_at"])
                saved_at = row["metadata"].get(_FILE_TIME, on_record - self._offset)
                times = (saved_at, parse_timestamp(row["registered_at"]) - self._offset, on_record)
                is_live = row["status"] not in ("deleted", "missing")
                known.setdefault(place, []).append(_Known(row["id"], row["step"], *times, is_live))
        return known

    def _consider(self, location: Location, candidate: Candidate) -> float:
        known = self._known.get(self._place(candidate), [])
        if same := [each for each in known if each.was_saved_at(candidate.saved_at)]:
            if not any(each.is_live for each in same):
                self._client.post(route("checkpoints", same[0].id, "verify"))
                self._tell(candidate, f"is back, and will be verified again as {same[0].id}")
            self._done.add(candidate)
            return 0.0
        if known and _is_half_overwritten(candidate, max(each.saved_at for each in known)):
            self._tell(candidate, "unfinished, waiting for a new .metadata")
            return 0.0
        first_seen, readiness = self._seen[candidate]
        if readiness is None or readiness.waiting_for:
            readiness = examine(location, candidate)
            self._seen[candidate] = first_seen, readiness
        if readiness.waiting_for:
            self._tell(candidate, f"unfinished, waiting for {readiness.waiting_for}")
            return 0.0
        if readiness.step is None:
            self._stepless.add(candidate)
            self._tell(candidate, "skipped, as neither it nor its name gives a step")
        elif not any(_is_same_save(each, candidate, readiness.step) for each in known):
            # By our own clock too, since the storage's may run ahead.
            age = time.time() - max(info.modified_at for info in candidate.files)
            wait = self._settle_seconds - max(age, time.monotonic() - first_seen)
            if wait > 0 and not readiness.is_committed:
                return wait
            self._register(candidate, readiness.step)
        self._done.add(candidate)
        return 0.0

    def _register(self, candidate: Candidate, step: int) -> None:
        place = self._place(candidate)
        body: dict[str, Any] = {"run": self._run, "step": step, "uri": place}
        on_record = candidate.saved_at + self._offset
        body["saved_at"] = timestamp(on_record)
        if self._offset:
            body["metadata"] = {_FILE_TIME: candidate.saved_at}
        if self._was_saved_by_our_attempt(candidate):
            body["attempt"] = self._attempt
        if candidate.shares_directory:
            names = [info.path.rpartition("/")[2] for info in candidate.files]
            body["files"] = [record.to_dict() for record in hash_files(place, names)]
        try:
            answer = self._client.post("checkpoints/", body)
        except RequestRefused as refusal:
            if refusal.status in (401, 403, 404):
                raise
            self.refusals += 1
            self._tell(candidate, f"refused: {refusal}")
            return
        known = _Known(answer["id"], step, candidate.saved_at, time.time(), on_record, is_live=True)
        self._known.setdefault(place, []).append(known)
        self._registered += 1
        self._tell(candidate, f"registered as step {step}, {answer['id']}")

    def _was_saved_by_our_attempt(self, candidate: Candidate) -> bool:
        """Whether this attempt saved the checkpoint.

        One that an earlier attempt saved must stay with that attempt, or it would escape that
        attempt's taint.
        """
        if not self._attempt:
            return False
        try:
            attempt = self._client.get(route("runs", self._run, "attempts", self._attempt))
        except RequestRefused:
            return False
        return parse_timestamp(attempt["started_at"]) <= candidate.saved_at + self._offset

    def _report_gone(self, location: Location, found: list[Candidate]) -> None:
        newest = max((candidate.saved_at for candidate in found), default=0.0)
        here: dict[str, list[Candidate]] = {}
        for candidate in found:
            here.setdefault(self._place(candidate), []).append(candidate)
        for place, records in self._known.items():
            sharing = [c.saved_at for c in here.get(place, []) if c.shares_directory]
            for known in records:
                if not known.is_live:
                    continue
                if sharing:
                    # Reporting one save of a shared directory also reports all before it.
                    if known.saved_at > min(sharing) - _SAME_MOMENT:
                        continue
                elif place in here or _exists(place):
                    continue
                name = place.removeprefix(location.uri + "/")
                if known.saved_at < newest:
                    is_kept = bool(self._links and self._links.take_over(known.id, place))
                    body = {"uri": place, "at": timestamp(known.saved_at_on_record + _SAME_MOMENT)}
                    if self._client.post(route("runs", self._run, "rotated"), body)["deleted"]:
                        kept = ", and is kept by hard link" if is_kept else ""
                        self._say(f"{name}: step {known.step} was rotated away{kept}")
                    known.is_live = False
                elif self._said.get(name) != "gone":
                    # A trainer never removes its newest checkpoint, so this may be a loss.
                    with suppress(RequestRefused):
                        self._client.post(route("checkpoints", known.id, "verify"))
                    self._say(f"{name}: step {known.step} is gone, and nothing newer is there")
                    self._said[name] = "gone"

    def _tell(self, candidate: Candidate, news: str) -> None:
        if self._said.get(candidate.label) != news:
            self._said[candidate.label] = news
            self._say(f"{candidate.label or self._uri}: {news}")


def _is_same_save(known: _Known, candidate: Candidate, step: int) -> bool:
    """Registered by the trainer or by hand, with a time that is not that of the files."""
    is_sealed = any(info.path.endswith(MANIFEST_NAME) for info in candidate.files)
    is_untouched = known.registered_at >= candidate.saved_at
    return known.is_live and known.step == step and (is_untouched or is_sealed)


def _is_half_overwritten(candidate: Candidate, earlier_save: float) -> bool:
    """After a rollback DCP saves over the old files, and old and new shards look whole together."""
    new = {info.path for info in candidate.files if info.modified_at > earlier_save + _SAME_MOMENT}
    marks = {info.path for info in candidate.files if info.path.endswith(".metadata")}
    return bool(marks - new) and any(path.endswith((".distcp", COMMON_FILE)) for path in new)


def _exists(place: str) -> bool:
    try:
        return bool(open_location(place).files())
    except NotFound:
        return False
