"""Judges a resume drill.

A false alarm costs as much as a miss, so an unclear result is never a failure.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from trainkeep.drill.compare import Comparison
from trainkeep.drill.mode import MINIMUM_STEPS
from trainkeep.drill.record import Record, side_by_side
from trainkeep.drill.verdict import FAILED, INCONCLUSIVE, PARTS, PASSED, Finding, Verdict, unlike

LOSS_TOLERANCE = 0.01
# How torch.nn.Module and torch.distributed.checkpoint say that a checkpoint lacks a tensor.
_MISSING_KEYS = re.compile(r"Missing key(?:\(s\) in| in checkpoint) state_dict: (.*)")


def judge_resume(
    witness: Record | None,
    replays: Sequence[Record],
    *,
    step: int,
    tolerance: float = LOSS_TOLERANCE,
    ignore: Collection[str] = (),
) -> Verdict | None:
    """Judge the replays of the checkpoint of `step`. None asks for one more replay.

    `ignore` names the parts that the operator knows the script not to restore.
    """
    replay = replays[0]
    if witness is None:
        verdict = _without_witness(replay, step)
        return replace(verdict, details={"witness": False, "steps": side_by_side(None, replay)})
    comparison = Comparison(witness, replay)
    differences = unlike(witness["fingerprint"], replay["fingerprint"])
    if not (witness["fingerprint"]["deterministic"] and replay["fingerprint"]["deterministic"]):
        differences.append("deterministic mode was off")
    judged = _against_witness(comparison, replays[1:], differences, tolerance, ignore)
    details = {
        "witness": True,
        "bitwise": comparison.ends_equal(),
        "not_bitwise_because": differences,
        "checked": [part for part in comparison.checked() if part not in ignore],
        "steps": side_by_side(witness, replay),
    }
    return judged and replace(judged, details=details)


def judge_crash(witness: Record | None, refusal: Record | None, log: str) -> Verdict | None:
    """Blame the checkpoint for a script that stopped, if the evidence allows it."""
    if refusal and refusal.get("part") in PARTS:
        return _not_restored([Finding(refusal["part"], None, str(refusal["message"]))])
    missing = _MISSING_KEYS.search(log)
    if not witness or not missing or "Unexpected key" in log:
        return None
    # Only a weight that the run had: a recipe with a larger model misses keys too.
    keys = [key.strip(' ".') for key in missing[1].split(",")]
    known = witness["start"]["tensors"].get("weights", {})
    lost = [name for name in known if any(key == name or key.endswith(f".{name}") for key in keys)]
    if not lost or len(lost) == len(known):
        return None
    message = f"The checkpoint lacks {', '.join(lost[:5])}, which the run had."
    return _not_restored([Finding("weights", witness["start"]["step"], message, lost[0])])


def _against_witness(
    comparison: Comparison,
    repeats: Sequence[Record],
    differences: list[str],
    tolerance: float,
    ignore: Collection[str],
) -> Verdict | None:
    if evidence := comparison.other_model():
        return Verdict(INCONCLUSIVE, "recipe", f"The recipe builds another model: {evidence}.")
    if comparison.never_loaded():
        summary = "The recipe started from step 0 and did not load the checkpoint."
        return Verdict(INCONCLUSIVE, "recipe", summary)

    every_finding = comparison.findings()
    findings = [finding for finding in every_finding if finding.part not in ignore]
    if any(finding.part != "data" for finding in findings):
        return _not_restored(findings)
    if len(comparison.replay["steps"]) < min(len(comparison.witness["steps"]), MINIMUM_STEPS):
        return _too_few_steps(comparison.replay)
    if comparison.ends_equal():
        summary = f"Resumed, and the next {len(comparison.pairs)} steps match the run bit for bit."
        return Verdict(PASSED, "bitwise", summary)
    if not every_finding and (drawn := comparison.diverged_generators()) and "rng" not in ignore:
        summary = (
            f"The {drawn[0]} generator was restored, but the run and the replay then drew from it "
            "differently: the run evaluated after saving, or the script builds its loader's "
            "iterator after restoring."
        )
        return Verdict(INCONCLUSIVE, "rng_diverged", summary)
    if findings:
        return _other_batches(comparison.replay, repeats, findings)
    if ignored := [PARTS[finding.part] for finding in every_finding]:
        summary = f"Resumed, without {' and '.join(ignored)}, which the recipe says to ignore."
        return Verdict(PASSED, "partial", summary)
    if not differences and len(comparison.pairs) >= MINIMUM_STEPS:
        return _unexplained(comparison, repeats)
    return _within_tolerance(comparison, differences, tolerance)


def _other_batches(
    replay: Record, repeats: Sequence[Record], findings: list[Finding]
) -> Verdict | None:
    if not repeats:
        return None
    if _column(replay, "batch") == _column(repeats[0], "batch"):
        return _not_restored(findings)
    summary = "Two replays took different batches, so the script's data order is not repeatable."
    return Verdict(INCONCLUSIVE, "nondeterministic", summary, findings)


def _unexplained(comparison: Comparison, repeats: Sequence[Record]) -> Verdict | None:
    """Judge a replay whose weights diverge although all known state was restored.

    Both sides claim to be deterministic.
    """
    if not repeats:
        return None
    if Comparison(comparison.witness, repeats[0]).ends_equal():
        summary = (
            "One replay matched the run bit for bit and one did not: the checkpoint is sound, "
            "but the recipe or this worker is not repeatable. A double-run can tell which."
        )
        return Verdict(INCONCLUSIVE, "nondeterministic", summary)
    if not Comparison(comparison.replay, repeats[0]).ends_equal():
        summary = "Two replays differ from each other, so the script or a device is not repeatable."
        return Verdict(INCONCLUSIVE, "nondeterministic", summary)
    step = comparison.first_other_loss(0) or comparison.pairs[-1][0]["step"]
    message = (
        "Two replays agree with each other and not with the run, though weights, optimizer, "
        "scheduler, RNG and batches were restored. Either some other state is not saved, the "
        "script has changed or resets something after loading, or the run itself computed these "
        "steps wrongly."
    )
    summary = f"Does not replay, from step {step}. {message}"
    return Verdict(FAILED, "diverged", summary, [Finding("other", step, message)])


def _within_tolerance(comparison: Comparison, differences: list[str], tolerance: float) -> Verdict:
    if not comparison.checked()[1:]:
        summary = f"Nothing could be compared under another layout ({'; '.join(differences)})."
        return Verdict(INCONCLUSIVE, "not_comparable", summary)
    exact = ", ".join(comparison.checked())
    if len(comparison.pairs) < MINIMUM_STEPS:
        summary = (
            f"Restored exactly: {exact}. The run stopped {len(comparison.pairs)} steps after "
            "saving, so this proves less than a full witness would."
        )
        return Verdict(PASSED, "partial", summary)
    why = "; ".join(differences)
    if (step := comparison.first_other_loss(tolerance)) is not None:
        summary = (
            f"Restored exactly: {exact}. The loss of step {step} is more than {tolerance:.2%} from "
            f"the run's, which may be explained by: {why}."
        )
        return Verdict(INCONCLUSIVE, "not_comparable", summary)
    has_loss = all(None not in (old["loss"], new["loss"]) for old, new in comparison.pairs)
    loss = f"The loss stays within {tolerance:.2%}" if has_loss else "No loss was recorded"
    summary = f"Restored exactly: {exact}. {loss}; a bit-for-bit match was not required ({why})."
    return Verdict(PASSED, "tolerance", summary)


def _without_witness(replay: Record, step: int) -> Verdict:
    start = replay["start"]
    if start["step"] == 0 < step:
        return Verdict(INCONCLUSIVE, "recipe", "The recipe started from step 0.")
    if len(replay["steps"]) < MINIMUM_STEPS:
        return _too_few_steps(replay)
    for moment in replay["steps"]:
        if moment["loss"] is not None and not math.isfinite(float(moment["loss"])):
            summary = f"The loss of step {moment['step']} is {moment['loss']}; with no witness, "
            return Verdict(INCONCLUSIVE, "no_witness", summary + "the cause cannot be told.")
    summary = (
        f"Resumed at step {start['step']} and ran {len(replay['steps'])} steps. With no witness "
        "to compare with, this proves less: it does not show that the original run would "
        "have taken the same steps."
    )
    if not start["tensors"]["optimizer"]:
        summary += " The optimizer had no state after loading."
    if start["step"] != step:
        summary += f" The checkpoint is registered as step {step}."
    return Verdict(PASSED, "no_witness", summary)


def _too_few_steps(replay: Record) -> Verdict:
    summary = f"The recipe stopped after {len(replay['steps'])} of {MINIMUM_STEPS} steps."
    return Verdict(INCONCLUSIVE, "recipe", summary)


def _not_restored(findings: list[Finding]) -> Verdict:
    lost = ", ".join(
        PARTS[finding.part] + ("" if finding.step is None else f" (step {finding.step})")
        for finding in findings
    )
    return Verdict(FAILED, "not_restored", f"Not restored: {lost}. {findings[0].message}", findings)


def _column(record: Record, name: str) -> list[object]:
    return [moment[name] for moment in record["steps"]]
