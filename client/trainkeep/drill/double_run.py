"""Decides where a double-run runs next, and when there is a verdict.

Hardware is accused only when several runs agree bit for bit, which shows the recipe to be
deterministic, and every run that disagrees was on one and the same device.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trainkeep.drill.compare import Comparison
from trainkeep.drill.mismatch import describe, first_difference, other_inputs, outcome
from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep.drill.record import Record, side_by_side
from trainkeep.drill.verdict import FAILED, INCONCLUSIVE, PASSED, Finding, Replay, Verdict, unlike
from trainkeep.hostlist import compress

# Equal results, the witness among them, before a recipe is believed to be deterministic.
AGREEING_RUNS = 5
MOST_RUNS = 10


class Slot(NamedTuple):
    """Somewhere a run can be sent."""

    worker: str
    device: str


def judge_double_run(
    replays: Sequence[Replay], slots: Sequence[Slot], witness: Record | None = None
) -> Verdict | Slot:
    """The verdict on the runs so far, or the slot for the next. `slots` are in order of choice."""
    return _Referee(replays, slots, witness).decide()


class _Referee:
    def __init__(self, replays: Sequence[Replay], slots: Sequence[Slot], witness: Record | None):
        self.everything = replays
        self.runs = [run for run in replays if _comparable(replays[0], run)]
        unusable = {_slot(run) for run in replays if not _comparable(replays[0], run)}
        self.slots = [slot for slot in slots if slot not in unusable] or [_slot(replays[0])]
        self.witness = witness
        camps = defaultdict(list)
        for run in self.runs:
            camps[outcome(run)].append(run)
        self.camps = list(camps.values())

    def decide(self) -> Verdict | Slot:
        decision = self._decide()
        if isinstance(decision, Slot):
            if len(self.everything) < MOST_RUNS:
                return decision
            summary = f"{MOST_RUNS} runs gave no verdict. No device is blamed."
            decision = Verdict(INCONCLUSIVE, "undecided", summary)
        return replace(decision, details={**self._details(), **decision.details})

    def _decide(self) -> Verdict | Slot:
        if (steps := len(self.runs[0].joined["steps"])) < MINIMUM_STEPS:
            summary = f"The recipe stopped after {steps} of {MINIMUM_STEPS} steps."
            return Verdict(INCONCLUSIVE, "recipe", summary)
        if len(self.runs) == 1:
            # After three runs in a row that cannot be compared, settle for running the first device
            # twice.
            return self._least_used(self.slots if len(self.everything) < 4 else self._used())
        if len(self.camps) == 1:
            return self._agreed()
        for camp in self.camps[1:]:
            if given := other_inputs(self.runs[0], camp[0]):
                return _nondeterministic(f"Two runs {given}")
        if len(self.runs) == 2 or self._uses(self._least_used(self._used()[:2])) < 2:
            return self._least_used(self._used()[:2])
        return self._break_the_tie()

    def _break_the_tie(self) -> Verdict | Slot:
        candidates = [camp for camp in self.camps if self._could_be_right(camp)]
        if not candidates:
            return _nondeterministic(f"{len(self.runs)} runs gave {len(self.camps)} results")
        candidates.sort(key=self._backers, reverse=True)
        right = candidates[0]
        if len(candidates) > 1 and self._backers(right) == self._backers(candidates[1]):
            if fresh := [slot for slot in self.slots if not self._uses(slot)]:
                return fresh[0]
            summary = (
                f"{' and '.join(_name(camp[0]) for camp in candidates)} each repeat their own "
                "result, and they disagree. One is faulty, but it takes a third device or a "
                "witness to say which: run `trainkeep selfcheck` on both."
            )
            return Verdict(INCONCLUSIVE, "undecided", summary)
        wrong = self._others(right)
        if len(right) + self._matches_witness(right[0]) < AGREEING_RUNS:
            sound = [slot for slot in self._used() if slot != _slot(wrong[0])]
            return self._least_used(sound or self._used())
        return self._accusation(right, wrong)

    def _could_be_right(self, camp: list[Replay]) -> bool:
        others = self._others(camp)
        places = {_place(run) for run in others}
        elsewhere = any(_place(run) not in places for run in camp)
        # On a lone device, a fault that comes back cannot be told from a random recipe.
        return len(camp) > 1 and len(places) == 1 and (elsewhere or len(others) == 1)

    def _accusation(self, right: list[Replay], wrong: list[Replay]) -> Verdict:
        culprit = wrong[0]
        difference = first_difference(right[0], culprit)
        ranks = difference["ranks"] or range(len(culprit.ranks))
        places = [culprit.ranks[rank]["place"] for rank in ranks]
        uuids = {place.get("uuid") for place in places}
        tried = sum(_place(run) == _place(culprit) for run in self.runs)
        code, fault = (
            ("transient", "A transient fault")
            if len(wrong) == 1
            else ("bad_device", "A bad device")
        )
        message = f"The first difference is in {describe(difference)}."
        summary = (
            f"{fault}: {_name(culprit)} was wrong in {len(wrong)} of {tried} runs, while "
            f"{len(right)} runs agree bit for bit. {message}"
        )
        details = {
            "difference": difference,
            "steps": side_by_side(right[0].joined, culprit.joined),
            "accused": {
                "worker": culprit.worker,
                "device": culprit.device,
                "uuid": uuids.pop() if len(uuids) == 1 else None,
                "nodes": sorted({place["node"] for place in places}),
            },
        }
        finding = Finding("hardware", difference["step"], message, difference["tensor"])
        return Verdict(FAILED, code, summary, [finding], details)

    def _agreed(self) -> Verdict:
        first, second = self.runs[:2]
        apart, confirmed = _place(first) != _place(second), self._matches_witness(first)
        where = f"{_name(first)} and {_name(second)}" if apart else _name(first)
        summary = f"Two runs of {len(first.joined['steps'])} steps agree bit for bit"
        summary += ", with each other and with the original run." if confirmed else "."
        summary += f" They ran on {where}."
        if not (apart or confirmed):
            summary += " With only one device, a fault that repeats identically cannot be detected."
        if strangers := [run for run in self.everything if not _comparable(first, run)]:
            summary += f" {_name(strangers[0])} was left out: {_strangeness(first, strangers[0])}."
        clean = sorted({*first.nodes, *second.nodes}) if apart or confirmed else []
        return Verdict(PASSED, "agreed", summary, details={"clean_nodes": clean})

    def _details(self) -> dict[str, Any]:
        letters = {id(run): chr(ord("A") + n) for n, camp in enumerate(self.camps) for run in camp}
        other = self.camps[1][0] if len(self.camps) > 1 else self.runs[-1]
        details: dict[str, Any] = {
            "outcomes": [letters.get(id(run)) for run in self.everything],
            "steps": side_by_side(self.runs[0].joined, other.joined),
        }
        if len(self.camps) > 1:
            details["difference"] = first_difference(self.runs[0], other)
        return details

    def _others(self, camp: list[Replay]) -> list[Replay]:
        return [run for other in self.camps if other is not camp for run in other]

    def _backers(self, camp: list[Replay]) -> int:
        return len({_place(run) for run in camp}) + self._matches_witness(camp[0])

    def _matches_witness(self, run: Replay) -> bool:
        # Equal bits cannot come by chance, so the witness's own mode does not matter.
        return self.witness is not None and Comparison(self.witness, run.joined).ends_equal()

    def _used(self) -> list[Slot]:
        """The slots that have run so far and are still there; failing those, any."""
        used = [slot for slot in dict.fromkeys(map(_slot, self.runs)) if slot in self.slots]
        return used or self.slots

    def _uses(self, slot: Slot) -> int:
        return sum(_slot(run) == slot for run in self.runs)

    def _least_used(self, slots: Sequence[Slot]) -> Slot:
        return min(slots, key=self._uses)


def _nondeterministic(evidence: str) -> Verdict:
    summary = f"{evidence}: the recipe is not deterministic, so the hardware cannot be judged."
    return Verdict(INCONCLUSIVE, "nondeterministic", summary)


def _comparable(first: Replay, second: Replay) -> bool:
    return not _strangeness(first, second)


def _strangeness(first: Replay, second: Replay) -> str:
    """Describe any difference, other than a fault, that could make two runs disagree."""
    reasons = unlike(second.joined["fingerprint"], first.joined["fingerprint"])
    if first.ranks[0]["software"] != second.ranks[0]["software"]:
        reasons.append("another command, script or library version")
    if len(first.joined["steps"]) != len(second.joined["steps"]):
        reasons.append("another number of steps")
    return "; ".join(reasons)


def _slot(run: Replay) -> Slot:
    return Slot(run.worker, run.device)


def _place(run: Replay) -> tuple[Any, ...]:
    """Identify the hardware of a run. Under a scheduler, a slot may get other nodes each time."""
    return tuple(
        rank["place"].get("uuid") or (rank["place"]["node"], run.worker) for rank in run.ranks
    )


def _name(run: Replay) -> str:
    name = f"{run.device} of {compress(run.nodes)}"
    return name if run.nodes == [run.worker] else f"{name} (worker {run.worker})"
