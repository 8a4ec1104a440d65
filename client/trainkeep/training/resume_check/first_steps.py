"""Compares the first steps after a resume with the witness, both joined over the ranks."""

from trainkeep.drill.compare import generators_in_use, rates_text, same_rates
from trainkeep.drill.record import Record
from trainkeep.training.resume_check.result import Difference, Result

# Libraries draw from Python's and NumPy's too, so a draw does not show that training uses them.
_DRAWN_ONLY_BY_TRAINING = ("torch", "cuda")


class FirstSteps:
    """It is shown each step in turn. The witness may have fewer, or none."""

    def __init__(self, witness: Record, result: Result, *, same_ranks: bool) -> None:
        self._witness, self._result, self._same_ranks = witness, result, same_ranks
        self._saved = witness["start"].get("resume", {})
        self._count = 0
        # Whether each step so far took as many samples as in the witness, and the same ones.
        self._is_aligned = self._has_same_data = True
        # What more batches could still clear, and what stands if a save comes first.
        self.suspicion: Difference | None = None

    def compare(self, live: Record) -> None:
        """Beside a step's usual notes, `live` has `restored`, `drawn` and `epoch`."""
        steps = self._witness["steps"]
        old = steps[self._count] if self._count < len(steps) else None
        self._count += 1
        self._compare_rates(old, live)
        self._compare_generators(old, live)
        if old:
            self._compare_data(old, live)
        elif self._count == 1:
            self._has_same_data = False
            why = "The run stopped at this save, so its next batches are not known."
            self._result.unchecked["data"] = why
        self._look_for_a_repeat(live["epoch"])

    def _compare_rates(self, old: Record | None, live: Record) -> None:
        was = old["lr"] if old else self._saved.get("lr") if self._count == 1 else None
        # Without the step's own rate, only that before the scheduler's next move is known.
        now = live["lr"] if old else live["lr_before"]
        if was and now and same_rates(was, now):
            self._result.same("lr")
        elif was and now:
            rates = f"{rates_text(now)}, and was {rates_text(was)}"
            self._result.differs_first(
                "lr", f"The learning rate of step {live['step']} is {rates}."
            )

    def _compare_generators(self, old: Record | None, live: Record) -> None:
        saved, restored = self._witness["start"]["rng"], live["restored"]
        if not (self._same_ranks and restored):
            why = "They are other ranks'." if restored else "The trainer restored none."
            self._result.unchecked["rng"] = why
            return
        lost = [name for name in saved if saved[name] != restored.get(name, saved[name])]
        if old:  # A script that seeds anew at each step needs none restored.
            lost = [name for name in lost if old["rng"].get(name) != live["rng"].get(name)]
        in_use = generators_in_use(self._witness) if len(self._witness["steps"]) > 1 else []
        drawn = [name for name in live["drawn"] if name in _DRAWN_ONLY_BY_TRAINING]
        if needed := [name for name in lost if (old and name in in_use) or name in drawn]:
            message = f"The {' and '.join(needed)} generator does not go on from its saved state."
            self._result.differs_first("rng", message, proven=True)
        elif lost and self._count == 1:
            message = (
                f"The {' and '.join(lost)} generator is not in its saved state, but the steps "
                "are not known to draw from it."
            )
            self._result.differs_first("rng", message)
        elif old and any(old["rng"].get(n) != live["rng"].get(n) for n in _DRAWN_ONLY_BY_TRAINING):
            message = (
                f"By step {live['step']} the script has drawn other random numbers than after the "
                "save, as an evaluation does. Dropout and later shuffles will differ."
            )
            self._result.differs_first("rng", message)
        elif not lost:
            self._result.same("rng")

    def _compare_data(self, old: Record, live: Record) -> None:
        result, step = self._result, live["step"]
        was, now = old.get("samples"), live.get("samples")
        is_known = bool(old["batch"] and live["batch"])
        same_batch = is_known and old["batch"] == live["batch"]
        same_samples = bool(was and now and was["digest"] == now["digest"])
        same_sizes = was and now and all(was[key] == now[key] for key in ("batches", "count"))
        self._has_same_data &= same_batch or same_samples
        if same_batch or (same_samples and not (is_known and same_sizes and self._same_ranks)):
            result.same("data")
        elif same_samples:
            message = f"Step {step} has the same samples with other contents, as under random "
            result.differs_first("data", message + "augmentation.")
        elif not self._same_ranks:
            result.unchecked["data"] = "The batches are those of other ranks."
        elif was and now and not (same_sizes and self._is_aligned):
            self._is_aligned = False
            sizes = [f"{each['count']} samples in {each['batches']} batches" for each in (now, was)]
            result.differs_first("data", "Step {} took {}, not {}.".format(step, *sizes))
        elif was and now and self._is_shuffled_after_other_draws(old, live):
            message = (
                f"Step {step} is in a new epoch with another shuffle: after the save the script "
                "drew other random numbers than after this resume, as an evaluation does."
            )
            result.differs_first("data", message)
        elif was and now:
            message = f"Step {step} took other samples than it did after the save."
            result.differs_first("data", message, proven=True)
        elif is_known:
            message = (
                f"The batch of step {step} has other contents. Without sample indices, that "
                "cannot be told from random augmentation."
            )
            result.differs_first("data", message)
        else:
            result.unchecked["data"] = "The batches were not shown to trainkeep."

    def _is_shuffled_after_other_draws(self, old: Record, live: Record) -> bool:
        """No sample is then lost or repeated, and the generators were restored as saved."""
        was, now, restored = self._saved.get("epoch"), live["epoch"], live["restored"] or {}
        return bool(was and now and now["epoch"] == was["epoch"] + 1) and any(
            saved == restored.get(name) and old["rng"].get(name) != live["rng"].get(name)
            for name, saved in self._witness["start"]["rng"].items()
        )

    def _look_for_a_repeat(self, now: Record | None) -> None:
        was, self.suspicion = self._saved.get("epoch"), None
        if not (was and now and self._same_ranks and was["epoch"] == now["epoch"]):
            return
        first, again = was["first"], now["first"]
        is_telling = len(set(first)) == len(first) > 1 and not (was["is_over"] or was["has_cycled"])
        if self._has_same_data or not (is_telling and again):
            return
        if first[: len(again)] != again[: len(first)]:
            return
        message = (
            f"The loader gives the first batches of epoch {was['epoch']} again, though "
            f"{was['batches']:,} had been taken from it: its position was not restored."
        )
        if len(again) < len(first):
            self.suspicion = Difference("data", message, proven=True)
        else:
            self._result.differs_first("data", message, proven=True)
