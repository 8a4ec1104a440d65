"""Takes one drill from its job to its verdict, or to the worker whose turn is next."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from datetime import timedelta
from typing import Unpack

from django.db import transaction
from django.utils import timezone

from registry.drills import routing
from registry.drills.finishing import finish_drill
from registry.drills.runs import RunFacts, store_run, stored_replays
from registry.drills.starting import soundest_copy
from registry.drills.witnesses import witness_of
from registry.models.checkpoint import Copy, Status
from registry.models.drill import Drill, DrillStatus
from registry.verification.criteria import expected_files
from registry.verification.queue import request_verification
from trainkeep.drill.double_run import Slot, judge_double_run
from trainkeep.drill.files import WrongBytes
from trainkeep.drill.mode import MINIMUM_STEPS, Injection
from trainkeep.drill.resume import judge_crash, judge_resume
from trainkeep.drill.verdict import FAILED, INCONCLUSIVE, Replay, Verdict
from trainkeep.manifest import FileRecord
from trainkeep.storage import Changed, NotFound, StorageError
from trainkeep_site.core import installation
from trainkeep_site.core.config import ConfigError
from trainkeep_site.core.jobs import Lease, Retry
from trainkeep_site.core.locks import lock_history
from workers.drills import devices, staging
from workers.drills.errors import Obstacle
from workers.drills.loading import run_loader
from workers.drills.recipes import Recipe, read_recipes
from workers.drills.replaying import Order, run_recipe
from workers.drills.scratch import Scratch, new_scratch

_WAIT_FOR_DIGESTS = timedelta(hours=1)


def conduct(drill: Drill, lease: Lease) -> None:
    try:
        with new_scratch() as scratch:
            outcome = _Conductor(drill, lease, scratch).proceed()
    except Obstacle as obstacle:
        outcome = obstacle.verdict
    except (ConfigError, OSError) as error:
        outcome = Verdict(INCONCLUSIVE, "worker", f"The worker could not run the drill: {error}")
    with transaction.atomic():
        lock_history()
        with lease.commit():
            if isinstance(outcome, Slot):
                routing.send(drill, outcome.worker)
                return
            if outcome.code in ("bytes", "gone"):
                request_verification(drill.checkpoint)
            finish_drill(drill, outcome)


class _Conductor:
    def __init__(self, drill: Drill, lease: Lease, scratch: Scratch) -> None:
        self.drill, self.lease, self.scratch = drill, lease, scratch
        self.worker = lease.job.worker
        self.copy = self._choose_copy()
        self.files = expected_files(drill.checkpoint) or []
        self.witness = witness_of(drill.checkpoint)
        self.staged = ""
        self.staged_bases: list[str] = []

    def proceed(self) -> Verdict | Slot:
        waited = timezone.now() - self.drill.created_at
        if not self.files and self.copy.status == Status.PENDING and waited < _WAIT_FOR_DIGESTS:
            raise Retry("Waiting for the first verification.", timedelta(seconds=2))
        try:
            return self._load() if self.drill.kind == Drill.Kind.LOAD else self._replay()
        except WrongBytes as error:
            self.copy.refresh_from_db()
            if self.copy.status == Status.DELETED:
                return Verdict(INCONCLUSIVE, "gone", f"The copy is gone. {self.copy.detail}")
            return Verdict(FAILED, "bytes", f"The bytes are not the registered ones. {error}")
        except (NotFound, Changed) as error:
            summary = f"The copy may have been rotated or overwritten: {error}."
            return Verdict(INCONCLUSIVE, "gone", f"{summary} It is being verified again.")
        except StorageError as error:
            return Verdict(INCONCLUSIVE, "storage", f"The checkpoint could not be read: {error}")

    def _choose_copy(self) -> Copy:
        copy = self.drill.copy
        if copy is None or copy.status in (Status.DELETED, Status.MISSING):
            copy = self.drill.copy = soundest_copy(self.drill.checkpoint)
        if copy is None:
            raise Obstacle("gone", "No copy of the checkpoint is left that a worker can read.")
        return copy

    def _load(self) -> Verdict:
        with self._on_devices(1) as held:
            ending, found = run_loader(
                self.copy.uri,
                self.files,
                scratch=self.scratch,
                held=held,
                progress=lambda share: self.lease.progress(share, "Loading each tensor."),
            )
        device = held[0]["device"]
        ran = found.pop("run") if found else {}
        self._store(None, device=device, log=ending.log, **ran)
        if found is None:
            raise ending.obstacle("The loader")
        if found["code"] in _LOADER_ERRORS:
            raise _LOADER_ERRORS[found["code"]](found["summary"])
        if accused := found["details"].get("accused"):
            accused.update(worker=self.worker, device=device)
        return Verdict(found["status"], found["code"], found["summary"], details=found["details"])

    def _replay(self) -> Verdict | Slot:
        if not installation.is_active():
            raise Obstacle("inactive", f"The recipe was not run. {installation.INACTIVE}")
        recipes, problems = read_recipes()
        if (recipe := recipes.get(self.drill.recipe)) is None:
            gone = f"{self.worker} no longer has the recipe {self.drill.recipe}."
            raise Obstacle("recipe", problems.get(self.drill.recipe, gone))
        replays = stored_replays(self.drill)
        while True:
            outcome = self._judge(recipe, replays) if replays else self._first_slot()
            if isinstance(outcome, Verdict) or outcome.worker != self.worker:
                return outcome
            ran = self._run_once(recipe, outcome.device, len(replays) + 1)
            if isinstance(ran, Verdict):
                return ran
            replays.append(ran)

    def _first_slot(self) -> Slot:
        return Slot(self.worker, (self.drill.injection or {}).get("device", ""))

    def _judge(self, recipe: Recipe, replays: list[Replay]) -> Verdict | Slot:
        # The steps of a fresh checkpoint's witness may have come while the recipe ran.
        self.witness = witness_of(self.drill.checkpoint) or self.witness
        slots = self._slots(recipe, replays[0])
        if self.drill.kind == Drill.Kind.DOUBLE_RUN:
            return judge_double_run(replays, slots, self.witness)
        verdict = judge_resume(
            self.witness,
            [replay.joined for replay in replays],
            step=self.drill.checkpoint.step,
            tolerance=recipe.loss_tolerance,
            ignore=recipe.ignore,
        )
        # A second opinion comes from another device, or a bad one would fail sound checkpoints.
        return verdict or (slots[1:] or slots or [Slot(self.worker, "")])[0]

    def _slots(self, recipe: Recipe, first: Replay) -> list[Slot]:
        """Devices like the first run's: on its worker first, which needs no second fetch."""
        own = Slot(first.worker, first.device)
        announced = {worker.name: worker.devices for worker in routing.drill_workers(recipe.name)}
        announced[self.worker] = devices.devices()
        if not recipe.gpus:
            # A scheduler picks the hardware, so one worker is as good as another.
            return [Slot(self.worker, first.device)]
        models = {
            d["model"] for d in announced.get(first.worker, ()) if d["device"] == first.device
        }
        slots = [
            Slot(worker, device["device"])
            for worker, listed in announced.items()
            for device in listed[:: recipe.gpus]
            if not models or device["model"] in models
        ]
        slots += [own] if first.worker in announced and own not in slots else []
        return sorted(slots, key=lambda slot: (slot != own, slot.worker != own.worker, slot))

    def _run_once(self, recipe: Recipe, wanted: str, number: int) -> Replay | Verdict:
        note = f"Run {number} of the recipe."
        with self._on_devices(recipe.gpus, wanted) as held:
            timings = self._fetch(recipe)
            device = held[0]["device"]
            harvest = run_recipe(
                self._order(recipe),
                checkpoint=self.staged,
                bases=self.staged_bases,
                scratch=self.scratch,
                held=held,
                injection=self._injection(device, number),
                keep_going=lambda: self.lease.progress(None, note),
            )
        if harvest.ranks and (not recipe.gpus or "uuid" not in harvest.ranks[0]["place"]):
            # The script's own record decides which device it ran on.
            device = harvest.ranks[0]["place"]["device"]
        replay = (
            Replay(harvest.ranks, harvest.sketches, self.worker, device) if harvest.ranks else None
        )
        self._store(
            replay, device=device, log=harvest.ending.log, timings=timings | harvest.timings()
        )
        if replay:
            return replay
        verdict = judge_crash(self.witness, harvest.refusal, harvest.ending.log)
        if verdict and self.drill.kind == Drill.Kind.RESUME:
            return verdict
        if harvest.refusal:
            raise Obstacle("recipe", f"The script did not resume: {harvest.refusal['message']}")
        raise harvest.ending.obstacle("The recipe")

    def _order(self, recipe: Recipe) -> Order:
        witnessed = len(self.witness["steps"]) if self.witness else 0
        double_run = self.drill.kind == Drill.Kind.DOUBLE_RUN
        return Order(
            recipe=recipe,
            run=self.drill.run.name,
            step=self.drill.checkpoint.step,
            double_run=double_run,
            # A witness has the weights of its last step only, so a replay must end there too.
            steps=max(witnessed, recipe.steps if double_run or not witnessed else MINIMUM_STEPS),
            threads=self.witness["fingerprint"].get("threads") if self.witness else None,
            # Only a GPU's fingerprint has the TF32 switches.
            trained_on_gpus="tf32" in self.witness["fingerprint"]
            if self.witness
            else bool(self.drill.checkpoint.attempt.gpus),
        )

    def _fetch(self, recipe: Recipe) -> dict[str, float]:
        if self.staged:
            return {}
        began = time.monotonic()

        def fetch(copy: Copy, files: list[FileRecord], folder: str) -> str:
            if recipe.in_place:
                return staging.use_in_place(copy, files)
            return staging.stage(
                copy,
                files,
                self.scratch.path / folder,
                lambda share: self.lease.progress(share, "Fetching the checkpoint."),
            )

        self.staged = fetch(self.copy, self.files, "checkpoint")
        self.staged_bases = staging.fetch_bases(self.drill.checkpoint, fetch)
        return {"fetch_seconds": round(time.monotonic() - began, 3)}

    def _injection(self, device: str, number: int) -> Injection | None:
        asked = self.drill.injection
        if asked is None:
            return None
        here = (
            asked.get("worker", self.worker) == self.worker
            and asked.get("device", device) == device
        )
        tied = "worker" in asked or "device" in asked
        if not here or asked.get("run", number if tied else 1) != number:
            return None
        return Injection(**{f.name: asked[f.name] for f in fields(Injection) if f.name in asked})

    @contextmanager
    def _on_devices(self, count: int, first: str = "") -> Iterator[list[devices.Device]]:
        with devices.reserve(count, first) as held:
            drill = self.drill
            drill.status, drill.started_at = DrillStatus.RUNNING, drill.started_at or timezone.now()
            if not drill.worker:
                drill.worker, drill.device = self.worker, held[0]["device"]
            with self.lease.held():
                drill.save(update_fields=["status", "started_at", "worker", "device", "copy"])
            yield held

    def _store(self, replay: Replay | None, **run: Unpack[RunFacts]) -> None:
        with self.lease.held():
            store_run(self.drill, replay, worker=self.worker, **run)


_LOADER_ERRORS: dict[str, type[Exception]] = {
    "bytes": WrongBytes,
    "gone": NotFound,
    "storage": StorageError,
}
