"""Checks one resume: takes each rank's notes, has rank 0 judge them, and stops all or none."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch

from trainkeep.api.client import route
from trainkeep.api.errors import StateMismatch
from trainkeep.api.run_context import RunContext
from trainkeep.checkpointing.resume_point import ResumePoint
from trainkeep.distributed.ranks import Ranks
from trainkeep.distributed.sharding import data_parallel_group
from trainkeep.drill.digests import start_digest
from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep.drill.record import Record, condense, join_ranks, json_number, text_digest
from trainkeep.drill.state import TrainingState
from trainkeep.drill.tape import Tape, resolve, start_digests, witnessed_tensors
from trainkeep.training.job import Trainee
from trainkeep.training.options import Options
from trainkeep.training.resume_check.epoch_start import EpochStart, join_epoch_starts
from trainkeep.training.resume_check.first_steps import FirstSteps
from trainkeep.training.resume_check.loaded_state import LoadedState, SecondLook
from trainkeep.training.resume_check.result import ANY_PART, Difference, Result
from trainkeep.training.resume_check.witnesses import NoWitness, find_witness

logger = logging.getLogger("trainkeep")

DATA_VERSION = "data_version"
# By kind of tensor and by name, the type that it was saved in.
_Types = dict[str, dict[str, str]]
_DIGEST_THREADS = 4
_WAY_OUT = "Pass exact=False to resume with the parts of the state that match."
_WAY_OUT_FOR_DATA = (
    "If you changed the data on purpose, give data_version a new value. To go on regardless, pass "
    "exact=False."
)


class ResumeCheck:
    """Every rank makes the same calls. A failure of the check itself stops no job."""

    def __init__(
        self, context: RunContext, ranks: Ranks, point: ResumePoint, options: Options
    ) -> None:
        self._context, self._ranks, self._point = context, ranks, point
        self._exact = options.exact
        self.failure: StateMismatch | None = None
        self.seconds = 0.0
        self._while_loading: list[Difference] = []
        self._restored: dict[str, str] | None = None
        self._seed = 0
        # Set while the first steps are being compared.
        self._tape: Tape | None = None
        self._steps = 0
        self._step_began: dict[str, str] | None = None
        self._step_ended: dict[str, str] | None = None
        self._changed_last: set[str] = set()
        self._rates_before: list[Any] = []
        self._has_suspicion = False
        # These are of use on rank 0 only.
        self._result, self._told = Result(), 0
        self._witness: Record | None = None
        self._loaded: LoadedState | None = None
        self._first_steps: FirstSteps | None = None
        self._reported: Any = None
        was, now = point.metadata.get(DATA_VERSION), options.data_version
        self.data_has_changed = was != now
        if self.data_has_changed:
            self._result.excuses["data"] = "The script has a new data_version."
            self._result.differs("data", f"data_version was {was!r}, and is {now!r}.")

    def not_exact(self, mismatch: StateMismatch) -> None:
        if self._exact:
            raise self._error(mismatch.part, str(mismatch))
        self._while_loading.append(Difference(mismatch.part or "other", str(mismatch), True))

    def note_change(self, part: str, message: str) -> None:
        self._while_loading.append(Difference(part, message))

    def generators_restored(self, model: torch.nn.Module) -> None:
        if not self._steps:
            self._restored, self._seed = TrainingState(model).generators(), torch.initial_seed()

    def loaded(self, trainee: Trainee, step: int, epoch_start: EpochStart) -> None:
        began, ranks = time.perf_counter(), self._ranks
        self._epoch_start = epoch_start
        state = TrainingState(trainee.model, trainee.optimizers, trainee.schedulers)
        self._result.excuses |= trainee.unrestored
        has_witness = ranks.on_first(lambda: _safely(self._find_witness))
        own = _safely(lambda: self._loaded_notes(state, step)) if has_witness else None
        gathered = ranks.gather_first([own, [astuple(each) for each in self._while_loading]])
        for _, differences in gathered:
            for part, message, proven in differences:
                self._result.differs(part, message, proven=proven)
        if has_witness:
            saved_epoch = self._compare_state(state, [record for record, _ in gathered])
            if saved_epoch and not self.data_has_changed:
                epoch_start.continue_from(saved_epoch)
        self.seconds += time.perf_counter() - began
        if self._conclude(lambda: None):
            self._tape = Tape(state)
            self._tape.attach()
            self._rates_before = state.learning_rates()

    def batch(self, batch: Any, indices: list[Any] | None) -> None:
        if tape := self._tape:
            if self._step_began is None:
                self._step_began = tape.state.generators()
                self._rates_before = tape.state.learning_rates()
            _safely(lambda: tape.add_batch(batch, indices))

    def step(self, step: int) -> None:
        if self.failure:
            raise self.failure
        if (tape := self._tape) is None:
            return
        began = time.perf_counter()
        self._steps += 1
        records = self._ranks.gather_first(_safely(lambda: self._step_notes(tape, step)))
        if self._steps == MINIMUM_STEPS:
            self._stop_comparing()
        self.seconds += time.perf_counter() - began
        self._conclude(lambda: self._compare_step(records))

    def catch_up(self) -> None:
        """Before a save: what is suspect so far must count now."""
        if self.failure:
            raise self.failure

        def give_up_waiting() -> None:
            if self._first_steps and (suspicion := self._first_steps.suspicion):
                self._result.differs_first(suspicion.part, suspicion.message, proven=True)
                self._first_steps.suspicion = None

        if self._has_suspicion:
            self._conclude(give_up_waiting)

    def close(self, error: BaseException | None) -> None:
        """Not a collective. A refusal while loading goes on the record too."""
        self._stop_comparing()
        if isinstance(error, StateMismatch) and not self.failure and self._ranks.is_first:
            self._result.differs(error.part or "other", str(error), proven=True)
            self._report(has_stopped=True)

    def _find_witness(self) -> bool:
        try:
            self._witness = find_witness(self._context, self._point)
        except NoWitness as error:
            logger.info("This resume cannot be checked. %s", error)
            self._result.unchecked["other"] = str(error)
        return self._witness is not None

    def _loaded_notes(self, state: TrainingState, step: int) -> Record:
        threads = min(_DIGEST_THREADS, os.cpu_count() or 1)
        tensors = start_digests(witnessed_tensors(state), threads=threads)
        start = {"step": step, "tensors": tensors, "scheduler": state.scheduler_positions()}
        layout = {"world_size": self._ranks.size, "layout": state.layout()}
        return _as_record(resolve({**start, "rng": {}}), layout)

    def _compare_state(self, state: TrainingState, records: list[Any]) -> Record | None:
        """Returns the notes on the saved epoch, if this job can go on with them."""
        ranks, answers = self._ranks, []
        types = ranks.on_first(lambda: _safely(lambda: self._first_look(state, records)))
        if types is not None:
            answers = ranks.gather_first(_safely(lambda: _second_look(state, types)))
        return ranks.on_first(lambda: _safely(lambda: self._judge_state(answers)))

    def _first_look(self, state: TrainingState, records: list[Any]) -> _Types | None:
        """What to ask the ranks, if any tensor differs."""
        self._result.unchecked["other"] = "The check itself failed: see the job's log."
        if not (self._witness and all(records)):
            return None
        replicas, ignored = data_parallel_group(state.model)
        are_replicas = len(replicas) == self._ranks.size and not ignored
        self._loaded = LoadedState(self._witness, records, are_replicas=are_replicas)
        return self._loaded.retyped() if self._loaded.needs_second_look() else None

    def _judge_state(self, answers: list[Any]) -> Record | None:
        witness, loaded, look = self._witness, self._loaded, SecondLook()
        if not (witness and loaded and all(answers)):
            return None
        if answers:
            look.recast = join_ranks([record for record, _ in answers])["start"]["tensors"]
            look.optimized = {name for _, names in answers for name in names}
        if (notes := witness["start"].get("resume")) is None:
            self._result.excuses[ANY_PART] = "A checkpoint of release 1.0 stops no job."
        loaded.compare(self._result, look)
        del self._result.unchecked["other"]
        self._first_steps = FirstSteps(witness, self._result, same_ranks=loaded.same_ranks)
        return notes.get("epoch") if notes and loaded.same_ranks else None

    def _step_notes(self, tape: Tape, step: int) -> Record:
        moment = resolve(tape.end_step(step, None, with_weights=False))
        began, self._step_began = self._step_began, None
        before = began or self._step_ended or self._restored or {}
        changed = {name for name, now in moment["rng"].items() if before.get(name, now) != now}
        # Where the batches are not shown, one change may be no more than a loader's seed.
        drawn = changed if began else changed & self._changed_last
        self._changed_last, self._step_ended = changed, moment["rng"]
        moment["drawn"] = sorted(drawn) if torch.initial_seed() == self._seed else []
        moment["restored"] = self._restored
        moment["lr_before"] = [json_number(rate) for rate in self._rates_before]
        moment["epoch"] = self._epoch_start.notes()
        return _as_record(moment, {})

    def _compare_step(self, records: list[Any]) -> None:
        if not (self._first_steps and all(records)):
            self._first_steps = None
            return
        live, moments = join_ranks(records)["start"], [each["start"] for each in records]
        live["drawn"] = {name for each in moments for name in each["drawn"]}
        live["epoch"] = join_epoch_starts([each["epoch"] for each in moments])
        restored = [each["restored"] for each in moments]
        live["restored"] = all(restored) and {
            name: text_digest(each.get(name, "") for each in restored) for name in restored[0]
        }
        self._first_steps.compare(live)

    def _conclude(self, compare: Callable[[], None]) -> bool:
        """Raises on all ranks if the job must stop. Otherwise says whether to go on comparing."""

        def judge() -> tuple[Difference | None, bool, bool]:
            _safely(compare)
            proof = self._tell_new_differences()
            # Before any rank raises: a launcher ends them all at the first exit.
            _safely(lambda: self._report(has_stopped=proof is not None))
            steps = self._first_steps
            return proof, steps is not None, bool(steps and steps.suspicion)

        proof, goes_on, self._has_suspicion = self._ranks.on_first(judge)
        if proof or not goes_on:
            self._stop_comparing()
        if proof:
            self.failure = self._error(proof.part, proof.message)
            raise self.failure
        return goes_on

    def _tell_new_differences(self) -> Difference | None:
        """Log them, and return the first that must stop the job."""
        new, self._told = self._result.differences[self._told :], len(self._result.differences)
        for each in new:
            if each.proven or ANY_PART in self._result.excuses:
                logger.warning("This resume is not exact. %s", each.message)
            else:
                logger.info("This resume differs from the saved run. %s", each.message)
        return next((each for each in new if each.proven and self._exact), None)

    def _report(self, *, has_stopped: bool) -> None:
        reporter = self._context.reporter
        fields = {**self._result.to_fields(), "steps": self._steps, "has_stopped": has_stopped}
        if self._point.id and fields != self._reported:
            self._reported = fields
            path = route("runs", reporter.run, "attempts", reporter.attempt, "resume-check")
            reporter.send("PUT", path, checkpoint=self._point.id, seconds=self.seconds, **fields)

    def _error(self, part: str | None, message: str) -> StateMismatch:
        way_out = _WAY_OUT_FOR_DATA if part == "data" else _WAY_OUT
        about = f" ({part})" if part else ""
        text = f"Cannot resume exactly from {self._point.uri}{about}. {message} {way_out}"
        return StateMismatch(text, part)

    def _stop_comparing(self) -> None:
        if self._tape:
            self._tape.detach()
        self._tape = None


def _second_look(state: TrainingState, types: _Types) -> list[Any]:
    tensors = witnessed_tensors(state)
    recast = {
        kind: {
            name: start_digest(tensor.to(getattr(torch, types[kind][name])))
            for name, tensor in named.items()
            if name in types[kind]
        }
        for kind, named in tensors.items()
    }
    return [_as_record(resolve({"rng": {}, "tensors": recast}), {}), state.optimized_names()]


def _as_record(moment: Record, layout: dict[str, Any]) -> Record:
    """One moment in the form in which ranks are joined."""
    fingerprint = {"device": "", "deterministic": False, **layout}
    return condense({"fingerprint": fingerprint, "start": moment, "steps": []})


def _safely(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except Exception:
        logger.warning("could not check the resume", exc_info=True)
        return None
