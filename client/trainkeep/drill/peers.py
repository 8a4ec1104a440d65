"""Judges a device's self-check against those of other devices with the same fingerprint."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Judgement(NamedTuple):
    """`passed` is None where there is nothing, or too little, to compare with."""

    passed: bool | None
    summary: str
    cause: str = ""


def judge_device(report: Mapping[str, Any], peers: Sequence[Mapping[str, str]]) -> Judgement:
    """Judge a device against `peers`, the other devices' digests.

    It fails only if at least two peers agree on another result and form a majority.
    """
    if report["faults"]:
        return Judgement(False, f"Failed: {'; '.join(report['faults'])}.", "sdc")
    if uncorrected := (report["ecc"] or {}).get("uncorrected"):
        return Judgement(False, f"Failed: {uncorrected} uncorrected ECC errors.", "gpu_memory")
    own = tuple(sorted(report["digests"].items()))
    camps = Counter(tuple(sorted(peer.items())) for peer in peers)
    same = camps.pop(own, 0)
    rival, rivals = camps.most_common(1)[0] if camps else ((), 0)
    if same and same + 1 > rivals:
        return Judgement(True, f"Agrees with {same} of {len(peers)} like devices.")
    if rivals >= 2 and rivals > len(peers) + 1 - rivals and not same:
        names = ", ".join(name for name, _ in sorted(set(own) - set(rival)))
        return Judgement(
            False,
            f"Failed: {rivals} similar devices agree on different results for {names}.",
            "sdc",
        )
    if not peers:
        return Judgement(
            None,
            "No fault found on the device itself; no similar device has reported for comparison.",
        )
    if same:
        # Two faults do not give the same bits: something that the fingerprint misses differs.
        return Judgement(
            None, f"Agrees with {same} similar devices, but {rivals} agree on a different result."
        )
    return Judgement(None, "Differs from its peers, but too few agree to say which is right.")
