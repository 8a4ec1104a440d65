"""Saving through a fast tier: to host memory, to each node's own directory, then onwards.

The job waits only for the first of these. A copy counts once it is registered, which is after every
rank has said that its files are whole, so a kill at any moment leaves no half copy on record.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from trainkeep.api.disk import read_record, sync, write_record
from trainkeep.api.errors import SaveFailed
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing import uploads
from trainkeep.checkpointing.commit import Checkpoint, publish
from trainkeep.checkpointing.copying import copy_file
from trainkeep.checkpointing.fast_directory import FastDirectory, Space, make_room
from trainkeep.checkpointing.loading import owner_of
from trainkeep.checkpointing.pending_saves import drop_pending_save, note_pending_save, register
from trainkeep.checkpointing.resume_point import FAST_COPY, ResumePoint
from trainkeep.checkpointing.saver import Saver
from trainkeep.checkpointing.snapshot import Snapshot, make_stager
from trainkeep.checkpointing.state import State
from trainkeep.distributed.ranks import Ranks
from trainkeep.drill.tape import start_digests
from trainkeep.errors import TrainkeepError
from trainkeep.manifest import FileRecord, hash_files, write_manifest
from trainkeep.storage import is_s3, open_location

logger = logging.getLogger("trainkeep")


@dataclass
class _Save:
    checkpoint: Checkpoint
    folder: Path  # In the fast tier.
    has_room: bool
    registration: dict[str, Any] = field(default_factory=dict)
    durable_uri: str | None = None
    # This rank's files, each with the directory that it lies in.
    own: dict[FileRecord, Path] = field(default_factory=dict)
    failure: Exception | None = None
    # Known on rank 0 only: every rank's files with their hosts, if the fast copy is whole.
    fast_files: list[dict[str, Any]] | None = None
    is_registered: bool = False
    is_durable: bool = False

    @property
    def is_draining(self) -> bool:
        return self.durable_uri is not None and not self.checkpoint._done.done()

    def is_worth_remembering(self, evicted: list[str]) -> bool:
        return self.is_draining or (self.has_room and self.folder.name not in evicted)


class _Outlook(TypedDict):
    """What one rank tells rank 0 before a save."""

    needed: int
    space: dict[str, Any] | None  # The fields of a `Space`, from each node's first rank.
    draining: list[str]


class Tiers:
    """Every rank makes the same calls in the same order."""

    def __init__(
        self,
        context: RunContext,
        ranks: Ranks,
        saver: Saver,
        state: State,
        directory: str,
        fast: FastDirectory,
        keep: int,
        resumed: ResumePoint | None,
    ) -> None:
        self._context, self._ranks, self._saver, self._state = context, ranks, saver, state
        self._committer = saver.committer
        self._directory, self._fast, self._keep = directory, fast, keep
        self._stager = make_stager()
        self._saves: list[_Save] = []
        self._last_durable: _Save | None = None
        inherited = resumed and resumed.fast_uri
        self._inherited = [Path(inherited).name] if inherited else []
        self._began_durable = bool(resumed and resumed.shared)
        self._began_anew = resumed is None
        self._ledger = context.home / "fast-copies.json"
        self._on_record: list[str] = []
        with suppress(OSError, TrainkeepError):
            notes = read_record(self._ledger) if ranks.is_first else None
            self._on_record = (notes or {}).get(str(fast.path), [])

    def save(self, step: int, *, durable: bool, began: float) -> Checkpoint:
        """Copy the state to host memory. Unless it is `durable`, it goes to the fast tier only."""
        self._committer.wait()  # The stager's buffers hold the last save until it is written.
        if durable:  # One may be on its way and one may wait. More would fill the fast tier.
            wait([each.checkpoint._done for each in self._saves if each.is_draining][:-1])
        name = self._saver.new_id()
        snapshot = self._state.snapshot(step, name, self._stager)
        outlooks = self._ranks.gather_first(self._outlook(snapshot))
        evicted, has_room, owes_durable = self._ranks.on_first(
            lambda: (*self._plan(outlooks), self._owes_durable())
        )
        folder = self._fast.path / f"step-{step:08d}-{name[:8]}"
        save = _Save(Checkpoint(name, step, str(folder)), folder, has_room)
        digests: Future[Any] | None = None
        if durable or owes_durable:
            self._choose_durable_place(save)
        if witnessed := snapshot.witnessed:
            digests = self._committer.in_order(lambda: start_digests(witnessed))
        fields = self._saver.on_save(
            save.checkpoint, is_durable=save.durable_uri is not None, digests=digests
        )
        fields["blocking_seconds"] = time.monotonic() - began
        save.registration = self._committer.registration(save.checkpoint, fields)
        # A run whose only checkpoint was lost with a node could not even start from step 0.
        durable_first, self._began_anew = self._began_anew, False
        self._saves = [
            *(each for each in self._saves if each.is_worth_remembering(evicted)),
            save,
        ]
        written = self._committer.in_order(
            lambda: self._write(save, snapshot, evicted, durable_first=durable_first)
        )
        save.checkpoint._done = written
        if save.durable_uri:
            self._drain_soon(save)
        return save.checkpoint

    def make_durable(self, *, is_current: bool) -> bool:
        """Send the last save on to the durable tier, if it was meant for the fast one only.

        `is_current` says that training has not gone on since, so that it can have a witness.
        Returns False if there is none to send, because it did not reach the fast tier.
        """
        if not self._saves or (save := self._saves[-1]).durable_uri:
            return bool(self._saves)
        self._committer.wait()
        if not self._ranks.on_first(lambda: save.is_registered):
            return False
        self._choose_durable_place(save)
        if is_current:
            self._saver.on_save(save.checkpoint)
        self._drain_soon(save)
        return True

    def last_durable(self) -> Checkpoint | None:
        return self._last_durable.checkpoint if self._last_durable else None

    def free_memory(self) -> None:
        """At the end of a job: nothing else would give the nodes their memory back."""
        if not self._ranks.on_first(self._owes_durable) and self._fast.tier == "memory":
            names = {*self._on_record, *self._fast.space().held}
            self._evict(sorted(names))
            with suppress(OSError):
                self._fast.path.rmdir()

    def _owes_durable(self) -> bool:
        """Whether the run has no durable checkpoint of this attempt's to fall back on."""
        if (last := self._last_durable) is None:
            return not self._began_durable
        return not (last.is_durable or last.is_draining)

    def _outlook(self, snapshot: Snapshot) -> _Outlook:
        return {
            "needed": snapshot.size(),
            "space": asdict(self._fast.space()) if self._ranks.leads_node else None,
            "draining": [each.folder.name for each in self._saves if each.is_draining],
        }

    def _plan(self, outlooks: list[_Outlook]) -> tuple[list[str], bool]:
        """On rank 0: the folders that go before this save, and whether it then fits everywhere."""
        needed: Counter[str] = Counter()
        spaces = {}
        for node, outlook in zip(self._ranks.nodes, outlooks, strict=True):
            needed[node] += outlook["needed"]
            if outlook["space"]:
                spaces[node] = Space(**outlook["space"])
        needs = [(space, needed[node]) for node, space in spaces.items()]
        present = {*self._on_record, *(name for space in spaces.values() for name in space.held)}
        draining = {name for outlook in outlooks for name in outlook["draining"]}
        saved = (each.folder.name for each in self._saves if each.fast_files)
        whole = [name for name in (*self._inherited, *saved) if name in present]  # Oldest first.
        # What a kill left half written, or a rollback left behind.
        useless = sorted(present - draining - set(whole))
        newest = whole[max(len(whole) - self._keep + 1, 0) :]
        gone = make_room(
            needs,
            [*useless, *(name for name in whole if name not in draining)],
            leave=len(set(newest) - draining),
        )
        if gone is None:
            space, size = max(needs, key=lambda each: each[1])
            cap = "no cap" if space.cap is None else f"a cap of {space.cap:,} (fast_max_bytes)"
            logger.warning(
                "%s has no room for a save: a node needs %s bytes, with %s free and %s.",
                self._fast.path,
                f"{size:,}",
                f"{space.free:,}",
                cap,
            )
        return (useless, False) if gone is None else (gone, True)

    def _choose_durable_place(self, save: _Save) -> None:
        checkpoint = save.checkpoint
        checkpoint.uri = self._saver.free_uri(self._directory, checkpoint.step, checkpoint.id)
        save.durable_uri, self._last_durable = checkpoint.uri, save

    def _drain_soon(self, save: _Save) -> None:
        written, copy = save.checkpoint._done, self._saver.new_id()

        def drain() -> None:
            wait([written])
            self._drain(save, copy)

        save.checkpoint._done = drained = self._saver.drain.submit(drain)
        # Its witness, and later saves, must not reach the registry before it does.
        self._committer.in_order(
            lambda: self._ranks.is_first and not save.is_registered and wait([drained])
        )

    def _evict(self, names: list[str]) -> None:
        if self._ranks.is_first:
            for name in set(names).intersection(self._on_record):
                self._context.reporter.rotated(str(self._fast.path / name))
                self._context.offline_index.rotated(str(self._fast.path / name))
            self._note_on_record([name for name in self._on_record if name not in names])
        # On every rank, so that none writes before the room is there.
        self._fast.remove(names)

    def _note_on_record(self, names: list[str]) -> None:
        """The next attempt may have other nodes, and must still tell the registry what is gone."""
        if names != self._on_record:
            self._on_record = names
            with suppress(OSError):
                write_record(self._ledger, {str(self._fast.path): names})

    def _write(
        self, save: _Save, snapshot: Snapshot, evicted: list[str], *, durable_first: bool
    ) -> None:
        self._evict(evicted)
        try:
            files = self._committer.receipts(
                f"{save.checkpoint.id}/fast", lambda: self._write_own(save, snapshot)
            )
            if self._ranks.is_first:
                facts = {"id": save.checkpoint.id, "step": save.checkpoint.step}
                write_manifest(save.folder, map(FileRecord.from_dict, files), facts)
                save.fast_files = sorted(files, key=lambda each: each["path"])
                if not durable_first:
                    self._register(save, self._note(save))
        except Exception as error:
            message = f"Step {save.checkpoint.step} is not in the fast tier: {error}"
            if self._ranks.is_first and save.has_room:
                logger.warning("%s", message)
            raise SaveFailed(message) from error

    def _write_own(self, save: _Save, snapshot: Snapshot) -> list[FileRecord]:
        """Write this rank's files. What the fast tier cannot take goes straight to the durable."""
        problem = None if save.has_room else "there is no room"
        # DCP comes first: it is a collective, which a rank that has failed alone would miss.
        parts: list[tuple[Callable[[Snapshot, Path], None], bool]] = [
            (self._state.write_shards, True),
            (self._state.write_files, False),
        ]
        places: dict[str, Path] = {}
        try:
            for write, is_shards in parts:
                place = save.folder
                try:
                    if not save.has_room:
                        raise SaveFailed(problem)
                    write(snapshot, place)
                except Exception as error:
                    problem = str(error)
                    if save.durable_uri is None:
                        raise
                    write(snapshot, place := self._staging(save))
                places |= dict.fromkeys(self._own_paths(place, is_shards), place)
            for path, place in places.items():
                save.own[hash_files(place, [path], threads=1)[0]] = place
                sync(place / path)
        except Exception as error:
            save.failure = error
            raise
        # No worker can read this copy, and a resume must not load what one would have refused.
        if problem is None and (name := snapshot.first_not_finite()):
            problem = f"{name} holds NaN or Inf"
        if problem:
            raise SaveFailed(problem)
        return list(save.own)

    def _own_paths(self, place: Path, is_shards: bool) -> list[str]:
        return [
            each.name
            for each in place.glob("*")
            if each.suffix in ((".distcp",) if is_shards else (".pt", ".json"))
            or (is_shards and each.name == ".metadata")
            if (owner_of(each.name, self._ranks.size) or 0) == self._ranks.rank
        ]

    def _staging(self, save: _Save) -> Path:
        return self._saver.staging(self._directory, save.checkpoint.id)

    def _note(self, save: _Save, **more: Any) -> dict[str, Any]:
        """Note the registration of the fast copy, so that a kill cannot leave it half sent."""
        body = save.registration | {
            "uri": str(save.folder),
            "tier": self._fast.tier,
            "files": save.fast_files,
            "metadata": {**save.registration.get("metadata", {}), FAST_COPY: str(save.folder)},
        }
        if not save.is_registered:
            self._note_on_record(list(dict.fromkeys([*self._on_record, save.folder.name])))
        return note_pending_save(self._context, body, save.checkpoint._saved_at, **more)

    def _register(self, save: _Save, pending: dict[str, Any]) -> None:
        register(self._context, pending)
        save.is_registered = True
        self._committer.note_registered(save.checkpoint.id)

    def _drain(self, save: _Save, copy: str) -> None:
        checkpoint, staging, is_first = save.checkpoint, self._staging(save), self._ranks.is_first
        on_s3 = is_s3(checkpoint.uri)
        try:
            if is_first and on_s3:
                uploads.note_upload(self._context, checkpoint.id, checkpoint.uri, checkpoint.step)
            files = self._committer.receipts(copy, lambda: self._copy_own(save, staging))
            if is_first:
                self._complete(save, copy, staging, [FileRecord.from_dict(each) for each in files])
        except Exception as error:
            if is_first:
                drop_pending_save(self._context, copy if save.fast_files else checkpoint.id)
                self._committer.report_failure(checkpoint, error)
                if save.fast_files and not save.is_registered:
                    self._register(save, self._note(save))
            self._committer.clear_staging(staging, checkpoint.uri, error)
            raise SaveFailed(
                f"Step {checkpoint.step} did not reach {self._directory}: {error}"
            ) from error
        self._committer.clear_staging(staging, checkpoint.uri, None)

    def _copy_own(self, save: _Save, staging: Path) -> list[FileRecord]:
        if save.failure:
            raise save.failure
        uri = save.checkpoint.uri
        for record, place in save.own.items():
            if is_s3(uri):
                uploads.again_if_aborted(
                    lambda record=record, place=place: copy_file(  # type: ignore[misc]
                        open_location(place), record, uri, patience=uploads.patience()
                    )
                )
            elif place != staging:
                copy_file(open_location(place), record, staging)
        return list(save.own)

    def _complete(self, save: _Save, copy: str, staging: Path, records: list[FileRecord]) -> None:
        checkpoint = save.checkpoint
        if save.fast_files:
            durable = {"id": copy, "uri": checkpoint.uri, "tier": "remote", "primary": True}
            pending = self._note(save, copy=durable, is_registered=save.is_registered)
        else:
            files = [each.to_dict() for each in sorted(records, key=lambda each: each.path)]
            body = save.registration | {"uri": checkpoint.uri, "files": files}
            pending = note_pending_save(self._context, body, checkpoint._saved_at)
        staging.mkdir(parents=True, exist_ok=True)
        publish(checkpoint, staging, records)
        self._register(save, pending)
        save.is_durable = True
        uploads.drop_note(self._context, checkpoint.id)
