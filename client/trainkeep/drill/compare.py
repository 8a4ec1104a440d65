"""The exact checks of a replay against its witness. Float noise can trip none of them."""

import math
from collections.abc import Iterator

from trainkeep.drill.record import SPLIT, Record
from trainkeep.drill.verdict import Finding

# Far below the 1e-6 by which a lost scheduler can show, far above a libm's rounding.
_RATE_TOLERANCE = 1e-10


class Comparison:
    """Compares a replay with a witness, as far as their fingerprints allow."""

    def __init__(self, witness: Record, replay: Record) -> None:
        self.witness, self.replay = witness, replay
        self.pairs = list(zip(witness["steps"], replay["steps"], strict=False))
        self.start_step: int = witness["start"]["step"]
        self.same_layout = self._same("world_size", "layout")
        # A generator advances differently on another kind of device or release.
        self.same_draws = self.same_layout and self._same("device", "torch")

    def findings(self) -> list[Finding]:
        step, optimizer = list(self._step()), list(self._optimizer())
        # The rate is saved with the optimizer and may be computed from the step.
        rate_explained = bool(step or optimizer)
        return [
            *step,
            *self._weights(),
            *optimizer,
            *self._scheduler(rate_explained=rate_explained, step_is_wrong=bool(step)),
            *self._generators(),
            *self._batches(),
        ]

    def checked(self) -> list[str]:
        """The parts on which there was something to compare."""
        present = {
            "step": True,
            "weights": self._comparable("weights"),
            "optimizer": self._comparable("optimizer"),
            "scheduler": any(old["lr"] and new["lr"] for old, new in self.pairs),
            "rng": self.same_draws and self.pairs,
            "data": self.same_layout
            and any(old["batch"] and new["batch"] for old, new in self.pairs),
        }
        return [part for part, there in present.items() if there]

    def other_model(self) -> str | None:
        """Return a weight that shows that the recipe built a different model from the run's."""
        if not self.same_layout:
            return None
        old, new = self._tensors("weights")
        for name in sorted(old.keys() | new.keys()):
            was, now = (side.get(name, "absent").split()[0] for side in (old, new))
            if was != now:
                return f"{name} is {was} in the run and {now} in the recipe"
        return None

    def never_loaded(self) -> bool:
        """Whether the replay began from nothing: step 0, no optimizer state, other weights."""
        return (
            self.replay["start"]["step"] == 0 < self.start_step
            and not self._tensors("optimizer")[1]
            and bool(self._differing("weights"))
        )

    def ends_equal(self) -> bool:
        """Whether the weights after the last step are the same, bit for bit."""
        old, new = self.pairs[-1] if self.pairs else ({"tensors": {}}, {"tensors": {}})
        weights = old["tensors"].get("weights")
        return bool(weights) and weights == new["tensors"].get("weights")

    def first_other_loss(self, tolerance: float) -> int | None:
        """The first step whose loss is further from the witness's than `tolerance` allows."""
        for old, new in self.pairs:
            if None in (old["loss"], new["loss"]) or old["loss"] == new["loss"]:
                continue
            losses = float(old["loss"]), float(new["loss"])
            if not math.isclose(*losses, rel_tol=tolerance, abs_tol=tolerance / 1000):
                return int(old["step"])
        return None

    def diverged_generators(self) -> list[str]:
        """Return the generators in use whose states differ after the first step."""
        if not self.same_draws or not self.pairs or self.ends_equal():
            return []
        old, new = self.pairs[0]
        return [
            name
            for name in generators_in_use(self.witness)
            if name in new["rng"] and old["rng"][name] != new["rng"][name]
        ]

    def _same(self, *names: str) -> bool:
        old, new = self.witness["fingerprint"], self.replay["fingerprint"]
        return all(old.get(name) == new.get(name) for name in names)

    def _tensors(self, kind: str) -> tuple[dict[str, str], dict[str, str]]:
        old, new = (side["start"]["tensors"].get(kind, {}) for side in (self.witness, self.replay))
        return old, new

    def _comparable(self, kind: str) -> list[str]:
        old, new = self._tensors(kind)
        if self.same_layout:
            return list(old)
        return [
            name
            for name, entry in old.items()
            if name in new
            and SPLIT not in entry + new[name]
            and entry.split()[0] == new[name].split()[0]
        ]

    def _differing(self, kind: str) -> list[str]:
        old, new = self._tensors(kind)
        return [name for name in self._comparable(kind) if old[name] != new.get(name)]

    def _step(self) -> Iterator[Finding]:
        resumed = self.replay["start"]["step"]
        counts = [(self.start_step, resumed), *((a["step"], b["step"]) for a, b in self.pairs)]
        for old, new in counts:
            if old != new:
                yield Finding("step", old, f"The replay counts step {old} as step {new}.")
                return

    def _weights(self) -> Iterator[Finding]:
        loaded_buffers = self._tensors("buffers")[1]
        names = self._differing("weights")
        names += [name for name in self._differing("buffers") if name in loaded_buffers]
        if names:
            message = f"Just after loading, {listed(names)} not what the run held when it saved."
            yield Finding("weights", self.start_step, message, names[0])

    def _optimizer(self) -> Iterator[Finding]:
        old, new = self._tensors("optimizer")
        if old and not new:
            message = "Just after loading, the optimizer has no state: it starts afresh."
            yield Finding("optimizer", self.start_step, message)
        elif names := self._differing("optimizer"):
            message = f"Just after loading, {listed(names)} not what the optimizer held."
            yield Finding("optimizer", self.start_step, message, names[0])

    def _scheduler(self, *, rate_explained: bool, step_is_wrong: bool) -> Iterator[Finding]:
        # Accelerate steps a scheduler once for each process, so its count follows the layout.
        counts_agree = self.same_layout and not step_is_wrong
        for old, new in self.pairs:
            moved = counts_agree and old["scheduler"] != new["scheduler"]
            if same_rates(old["lr"], new["lr"]) or (rate_explained and not moved):
                continue
            message = f"The learning rate is {rates_text(new['lr'])}, not {rates_text(old['lr'])}."
            yield Finding("scheduler", old["step"], message)
            return
        # A schedule that is flat for now shows only in its position.
        for old, new in self.pairs[:1]:
            if counts_agree and new["scheduler"] and old["scheduler"] not in ([], new["scheduler"]):
                message = f"The scheduler is at {new['scheduler']}, not {old['scheduler']}."
                yield Finding("scheduler", old["step"], message)

    def _generators(self) -> Iterator[Finding]:
        old, new = self.witness["start"]["rng"], self.replay["start"]["rng"]
        if lost := [name for name in self.diverged_generators() if old.get(name) != new.get(name)]:
            message = f"The {' and '.join(lost)} generator does not continue from its saved state."
            yield Finding("rng", self.pairs[0][0]["step"], message)

    def _batches(self) -> Iterator[Finding]:
        if not self.same_layout or self.ends_equal():
            return
        for old, new in self.pairs:
            if old["batch"] and new["batch"] and old["batch"] != new["batch"]:
                yield Finding("data", old["step"], "The batch is not the one that the run took.")
                return


def generators_in_use(record: Record) -> list[str]:
    """Return the generators that steps draw from. Others need not be seeded or saved."""
    moments = [record["start"], *record["steps"]]
    return [
        name
        for name in record["start"]["rng"]
        if len({moment["rng"].get(name) for moment in moments}) == len(moments) > 1
    ]


def same_rates(old: list[float], new: list[float]) -> bool:
    return all(
        a == b or math.isclose(float(a), float(b), rel_tol=_RATE_TOLERANCE)
        for a, b in zip(old, new, strict=False)
    )


def rates_text(rates: list[float]) -> str:
    return " and ".join(f"{float(rate):.10g}" for rate in dict.fromkeys(rates))


def listed(names: list[str]) -> str:
    if len(names) == 1:
        return f"{names[0]} is"
    shown = names[:3] + ([f"{len(names) - 3} more"] if len(names) > 3 else [])
    return f"{', '.join(shown[:-1])} and {shown[-1]} are"
