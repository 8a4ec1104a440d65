"""The record of a few steps, and how the ranks' records join into one.

A witness is the joined record of the steps after a save; a replay is that of a drill. A joined
tensor reads `dtype[shape] digest`, with `split:` before the digest where ranks hold different
plain tensors under one name, which then means nothing under another layout.
"""

import hashlib
import json
import math
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from trainkeep.drill.mode import FORMAT_VERSION

Record = dict[str, Any]
SPLIT = "split:"


def condense(rank: Record) -> Record:
    """A rank's record, in a form that is quick to gather and join from a thousand ranks."""
    steps = [_condense_moment(moment) for moment in rank["steps"]]
    return {**rank, "start": _condense_moment(rank["start"]), "steps": steps}


def join_ranks(ranks: Sequence[Record]) -> Record:
    """Condensed records as one, whose size does not grow with the number of ranks."""
    prints = [rank["fingerprint"] for rank in ranks]
    fingerprint = {**prints[0], "deterministic": all(each["deterministic"] for each in prints)}
    fingerprint["device"] = " + ".join(sorted({each["device"] for each in prints}))
    return {
        "version": FORMAT_VERSION,
        "fingerprint": fingerprint,
        "start": _join_moment([rank["start"] for rank in ranks]),
        "steps": [
            _join_moment(moments)
            for moments in zip(*(rank["steps"] for rank in ranks), strict=False)
        ],
    }


def count_tensors(ranks: Sequence[Record], kind: str) -> int:
    """How many the ranks hold at the start. A join does not show that one replica lacks some."""
    return sum(len(rank["start"]["tensors"][kind][1]) for rank in ranks)


def side_by_side(witness: Record | None, replay: Record) -> list[Record]:
    """Each step of a replay beside the one expected, for a person to read."""

    def shown(moment: Record) -> Record:
        return {name: moment[name] for name in ("step", "loss", "lr", "batch")}

    expected = [shown(moment) for moment in witness["steps"]] if witness else []
    rows = []
    for index, moment in enumerate(map(shown, replay["steps"])):
        old = expected[index] if index < len(expected) else None
        differs = [name for name in moment if old and old[name] != moment[name]]
        step = (old or moment)["step"]
        rows.append({"step": step, "expected": old, "replay": moment, "differs": differs})
    return rows


def json_number(value: Any) -> float | str:
    """JSON has no NaN or Inf; `float()` reads either form back."""
    number = float(value)
    return number if math.isfinite(number) else str(number)


def bytes_digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def text_digest(texts: Iterable[str]) -> str:
    return bytes_digest("\n".join(texts).encode())


def _join_moment(moments: Sequence[Record]) -> Record:
    joined = dict(moments[0])
    joined["rng"] = {
        name: text_digest(moment["rng"].get(name, "") for moment in moments)
        for name in joined["rng"]
    }
    if "loss" in joined:
        losses = [float(moment["loss"]) for moment in moments if moment["loss"] is not None]
        batches = [moment["batch"] for moment in moments if moment["batch"]]
        joined["loss"] = json_number(sum(losses) / len(losses)) if losses else None
        joined["batch"] = text_digest(batches) if batches else None
    if joined.pop("samples", None) and all(samples := [m.get("samples") for m in moments]):
        joined["samples"] = _join_samples(samples)
    joined["tensors"] = {
        kind: _join_tensors((m["tensors"][kind] for m in moments if kind in m["tensors"]), kind)
        for kind in joined["tensors"]
    }
    return joined


def _join_samples(ranks: Sequence[Any]) -> Record:
    return {
        "batches": sum(each["batches"] for each in ranks),
        "count": sum(each["count"] for each in ranks),
        "digest": f"{sum(int(each['digest'], 16) for each in ranks) % 2**64:016x}",
    }


def _condense_moment(moment: Record) -> Record:
    tensors = {}
    for kind, named in moment["tensors"].items():
        index = [(name, spec, sharded) for name, (spec, _, sharded) in named.items()]
        digests = array("Q", (int(digest, 16) for _, digest, _ in named.values()))
        tensors[kind] = (zlib.compress(json.dumps(index).encode(), 1), digests)
    return {**moment, "tensors": tensors}


def _join_tensors(ranks: Iterable[tuple[bytes, Sequence[int]]], kind: str) -> dict[str, str]:
    # Ranks of one pipeline stage hold the same names, so each index is read once.
    stages = defaultdict(list)
    for index, digests in ranks:
        stages[index].append(digests)
    holders: dict[str, tuple[str, bool, dict[int, None]]] = {}
    for index, rows in stages.items():
        entries = json.loads(zlib.decompress(index))
        for (name, spec, sharded), column in zip(entries, zip(*rows, strict=True), strict=True):
            holders.setdefault(name, (spec, sharded, {}))[2].update(dict.fromkeys(column))
    joined = {}
    for name, (spec, sharded, distinct) in holders.items():
        # A digest covers positions, so equal ones come from replicas of one shard.
        if sharded:
            digest = f"{sum(distinct) % 2**64:016x}"
        # Replicas keep their own running statistics, and only the first rank's are saved.
        elif len(distinct) == 1 or kind == "buffers":
            digest = f"{next(iter(distinct)):016x}"
        else:
            digest = SPLIT + text_digest(map(str, distinct))
        joined[name] = f"{spec} {digest}"
    return joined
