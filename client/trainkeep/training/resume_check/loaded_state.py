"""Compares the state just after loading with the state at the save, both joined over the ranks."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from trainkeep.drill.compare import listed
from trainkeep.drill.record import SPLIT, Record, count_tensors, join_ranks
from trainkeep.training.resume_check.result import Result

Digests = dict[str, str]
_PARTS = {"weights": "weights", "buffers": "weights", "optimizer": "optimizer"}
_EMPTY = re.compile(r"[\[,]0[,\]]")


@dataclass
class SecondLook:
    """What the ranks add when the first comparison has found a difference."""

    # The digests of tensors of another type than was saved, after a cast back to that.
    recast: dict[str, Digests] = field(default_factory=dict)
    # The weights that an optimizer trains.
    optimized: Collection[str] = ()


class LoadedState:
    """`are_replicas` says that every rank is meant to hold the whole model."""

    def __init__(self, witness: Record, ranks: list[Record], *, are_replicas: bool) -> None:
        live, self._moments = join_ranks(ranks), count_tensors(ranks, "optimizer")
        self._saved, self._live = witness["start"], live["start"]
        self._prints = witness["fingerprint"], live["fingerprint"]
        self._are_replicas = are_replicas
        self.same_ranks = len({each.get("world_size") for each in self._prints}) == 1
        saved, loaded = (_split_shapes(each) for each in self._tensors("weights"))
        self._is_split = bool(saved or loaded)
        # The same ranks may split a model by hand in another way.
        is_split_anew = saved and loaded and saved != loaded
        self.same_layout = (
            self.same_ranks
            and len({each.get("layout") for each in self._prints}) == 1
            and not is_split_anew
        )

    def needs_second_look(self) -> bool:
        pairs = map(self._tensors, _PARTS)
        return any(new.get(name) != old[name] for old, new in pairs for name in old)

    def retyped(self) -> dict[str, dict[str, str]]:
        """The saved type of each tensor that now has another."""
        found = {}
        for kind in _PARTS:
            old, new = self._tensors(kind)
            types = {name: _dtype(entry) for name, entry in old.items() if name in new}
            found[kind] = {name: was for name, was in types.items() if was != _dtype(new[name])}
        return found

    def compare(self, result: Result, look: SecondLook) -> None:
        if not self.same_ranks:
            was, now = (each.get("world_size") for each in self._prints)
            result.differs("layout", f"It was saved on {was} ranks, and this job has {now}.")
        elif not self.same_layout:
            result.differs("layout", "The model is sharded in another way than at the save.")
        was, now = self._saved["step"], self._live["step"]
        if was == now:
            result.same("step")
        else:
            message = f"It was saved at step {was}, and the job counts step {now}."
            result.differs("step", message, proven=True)
        for kind in _PARTS:
            self._compare_tensors(result, kind, look)
        self._compare_absent_weights(result)
        self._compare_absent_moments(result, look.optimized)
        self._compare_schedulers(result)

    def _tensors(self, kind: str) -> tuple[Digests, Digests]:
        return self._saved["tensors"].get(kind, {}), self._live["tensors"].get(kind, {})

    def _compare_tensors(self, result: Result, kind: str, look: SecondLook) -> None:
        (old, new), part = self._tensors(kind), _PARTS[kind]
        wrong, retyped, drifted = [], [], []
        for name in (name for name in old if name in new):
            was, now = old[name], new[name]
            if _is_empty(was) or _is_empty(now):
                result.unchecked[part] = "Its framework keeps it in partitions of its own."
            elif was == now:
                if kind != "buffers":
                    result.same(part)
            elif not self.same_layout and (SPLIT in was + now or _shape(was) != _shape(now)):
                result.unchecked[part] = "Each rank holds its own part, and the parts are others."
            elif look.recast.get(kind, {}).get(name) == was:
                retyped.append(name)
            elif self._are_replicas and SPLIT in was and SPLIT not in now:
                drifted.append(name)
            else:
                wrong.append(name)
        if wrong:
            message = f"Just after loading, {listed(wrong)} not what the run held when it saved."
            was, now = (side[wrong[0]].split()[0] for side in (old, new))
            message += f" {wrong[0]} was {was}, and is {now}." if was != now else ""
            message += " The ranks disagree." if _only_now_split(old, new, wrong[0]) else ""
            result.differs(part, message, proven=self._can_prove(kind))
        if retyped:
            result.differs(part, f"{listed(retyped)} of another type, with the saved values.")
        if drifted:
            message = f"{listed(drifted)} now the same on all replicas, which differed at the save."
            result.differs(part, message)

    def _can_prove(self, kind: str) -> bool:
        if kind == "buffers":  # Each rank may keep its own, and a sharded save takes any rank's.
            is_whole = self._prints[0].get("layout") == "plain" and not self._is_split
            return self.same_layout and (is_whole or self._prints[0].get("world_size") == 1)
        # In a model that is split by hand, a name may mean another layer under another layout.
        return self.same_layout or not self._is_split

    def _compare_absent_weights(self, result: Result) -> None:
        old, new = self._tensors("weights")
        added = {name: entry for name, entry in new.items() if name not in old}
        gone = {name: entry for name, entry in old.items() if name not in new}
        renamed = set(added.values()) & set(gone.values())
        fresh = [name for name, entry in added.items() if entry not in renamed]
        lost = [name for name, entry in gone.items() if entry not in renamed]
        if renamed:
            result.same("weights")
        if self._is_split and not self.same_layout:
            return
        shapes = {_shape(added[name]) for name in fresh}
        if lost and all(_shape(gone[name]) in shapes for name in lost):
            message = (
                f"{listed(lost)} not in the model, and {listed(fresh)} of that shape with other "
                "values: weights whose names have changed were not loaded."
            )
            result.differs("weights", message, proven=True)
            return
        if lost:
            result.differs("weights", f"{listed(lost)} no longer in the model.")
        if fresh:
            result.differs("weights", f"{listed(fresh)} new in the model.")

    def _compare_absent_moments(self, result: Result, optimized: Collection[str]) -> None:
        old, new = self._tensors("optimizer")
        absent = [name for name in old if name not in new and not _is_empty(old[name])]
        lost = [name for name in absent if name.rpartition(".")[0] in optimized]
        if lost and not new:
            message = "Just after loading, the optimizer has no state: it starts afresh."
            result.differs("optimizer", message, proven=self._can_prove("optimizer"))
        elif lost:
            message = f"Just after loading, {listed(lost)} missing from the optimizer."
            result.differs("optimizer", message, proven=self.same_layout)
        elif absent:
            result.unchecked["optimizer"] = "No optimizer trains the weights that had state."
        elif self.same_layout and self._moments < self._saved.get("resume", {}).get("moments", 0):
            message = "Just after loading, some ranks lack optimizer state that others have."
            result.differs("optimizer", message, proven=True)

    def _compare_schedulers(self, result: Result) -> None:
        was, now = self._saved.get("resume", {}).get("scheduler"), self._live["scheduler"]
        if was and was == now:
            result.same("scheduler")
        elif was and len(was) != len(now):
            result.differs("scheduler", f"The job had {len(was)} schedulers, and has {len(now)}.")
        elif was:
            steps = [", ".join(map(str, each)) for each in (now, was)]
            message = "Just after loading, the scheduler is at step {}, not {}.".format(*steps)
            # Accelerate steps a scheduler once for each process, so a script may scale its count.
            result.differs("scheduler", message, proven=self.same_ranks or not any(now))


def _dtype(entry: str) -> str:
    return entry.partition("[")[0]


def _shape(entry: str) -> str:
    return entry.split()[0].partition("[")[2]


def _is_empty(entry: str) -> bool:
    return SPLIT not in entry and bool(_EMPTY.search(entry))


def _split_shapes(tensors: Digests) -> dict[str, str]:
    return {name: _shape(entry) for name, entry in tensors.items() if SPLIT in entry}


def _only_now_split(old: Digests, new: Digests, name: str) -> bool:
    return SPLIT in new[name] and SPLIT not in old[name]
