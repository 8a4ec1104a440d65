"""Finds where two runs of the same steps first differ."""

from collections.abc import Iterator
from typing import Any

from trainkeep.drill.compare import generators_in_use
from trainkeep.drill.record import Record, text_digest
from trainkeep.drill.sketches import differing_bits
from trainkeep.drill.verdict import Replay

# In the order in which a step makes them.
_KINDS = ("gradients", "weights", "optimizer", "buffers")


def outcome(replay: Replay) -> str:
    """One digest of all that a run computed."""
    return text_digest(
        repr((moment.get("loss"), sorted(_entries(moment))))
        for rank in replay.ranks
        for moment in _moments(rank)
    )


def other_inputs(first: Replay, second: Replay) -> str | None:
    """Describe how the inputs of two runs differed, if they did. Hardware is never the cause."""
    in_use = generators_in_use(first.joined)
    for old, new in zip(first.joined["steps"], second.joined["steps"], strict=False):
        if old["batch"] != new["batch"]:
            return f"took different batches at step {old['step']}"
        if old["lr"] != new["lr"]:
            return f"used different learning rates at step {old['step']}"
        if drawn := [name for name in in_use if old["rng"][name] != new["rng"].get(name)]:
            return f"drew different numbers from the {drawn[0]} generator at step {old['step']}"
        if (old["loss"], old["tensors"]) != (new["loss"], new["tensors"]):
            return None
    return None


def first_difference(good: Replay, bad: Replay) -> dict[str, Any]:
    """The first step and tensor that differ, the elements and bits, and the ranks that show it."""
    sides = list(zip(map(_moments, good.ranks), map(_moments, bad.ranks), strict=True))
    for index in range(min(len(moments) for side in sides for moments in side)):
        pairs = [(old[index], new[index]) for old, new in sides]
        other_loss = [rank for rank, (a, b) in enumerate(pairs) if a.get("loss") != b.get("loss")]
        step = pairs[0][0]["step"]
        for kind in _KINDS:
            names = {rank: _differing(*pair, kind) for rank, pair in enumerate(pairs)}
            if ranks := [rank for rank in names if names[rank]]:
                # A rank's loss comes before any exchange, so it points at the source.
                rank = next((rank for rank in other_loss if rank in ranks), ranks[0])
                name = names[rank][0]
                found = {"step": step, "kind": kind, "tensor": name, "ranks": other_loss or ranks}
                entries = [each.get("sketches", {}).get(kind, {}).get(name) for each in pairs[rank]]
                if all(entries):
                    old, new = good.sketches[rank], bad.sketches[rank]
                    found.update(differing_bits(old, entries[0], new, entries[1]))
                return found
        if other_loss:
            return {"step": step, "kind": "loss", "tensor": "loss", "ranks": other_loss}
    return {"step": None, "kind": "steps", "tensor": "the number of steps", "ranks": []}


def describe(difference: dict[str, Any]) -> str:
    what = {"gradients": "the gradient of ", "optimizer": "the optimizer's "}
    text = f"{what.get(difference['kind'], '')}{difference['tensor']}"
    if difference["step"] is not None:
        text += f" at step {difference['step']}"
    if difference.get("bits"):
        least = "" if difference["elements_exact"] else "at least "
        bits = difference["bits"]
        which = (
            f"bit {bits[0]}" if len(bits) == 1 else f"{len(bits)} bits from {bits[0]} to {bits[-1]}"
        )
        count = f"{least}{difference['elements']:,} of {difference['of_elements']:,} elements"
        text += f" ({count}, {which})"
    return text


def _moments(rank: Record) -> list[Record]:
    return [rank["start"], *rank["steps"]]


def _entries(moment: Record) -> Iterator[tuple[str, str, str]]:
    for kind, tensors in moment["tensors"].items():
        for name, (_, digest, _) in tensors.items():
            yield kind, name, digest


def _differing(old: Record, new: Record, kind: str) -> list[str]:
    first, second = old["tensors"].get(kind, {}), new["tensors"].get(kind, {})
    return [name for name in {**first, **second} if first.get(name) != second.get(name)]
