"""Checks that the step counters within one checkpoint are consistent.

They seldom match exactly: loops count from 0 or 1, gradients accumulate, loss scalers skip steps,
and schedulers tick by step, by epoch or by process. Only what none of these explains is an error.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainkeep.verify.file_result import FileResult
from trainkeep.verify.report import Finding, error

_RANK = re.compile(r"(?:rank|shard)\D?[\d_]+|__\d+_\d+\.distcp$")
_BEST_SO_FAR = re.compile(r"(?<![a-z])best(?![a-z])")  # Kept from an earlier step.
_SKIPPED_SHARE = 0.05  # Loops without a scaler also drop the odd bad batch.
SCALER_WARM_UP = 32  # A loss scale halves at each skipped step, from at most 2**32.


@dataclass
class Counters:
    step: int | None = None
    optimizer: int | None = None
    scheduler: int | None = None
    may_skip_steps: bool = False


def counters_of(scans: Sequence[FileResult]) -> Counters:
    facts = [scan.facts for scan in scans]
    trainer = [scan.facts for scan in scans if scan.name == "trainer_state.json"]
    return Counters(
        max((f.step for f in trainer or facts if f.step is not None), default=None),
        max((count for f in facts for count in f.optimizer_steps.values()), default=None),
        max((count for f in facts for count in f.scheduler_steps.values()), default=None),
        any(f.may_skip_steps for f in facts),
    )


def advance(now: int | None, then: int | None) -> int | None:
    return None if now is None or then is None else now - then


def judge_steps(scans: Sequence[FileResult]) -> Iterator[Finding]:
    saves: dict[tuple[str, bool], list[FileResult]] = defaultdict(list)
    for scan in scans:
        directory = re.sub(r"(^|/)mp_rank_[\d_]+$", "", posixpath.dirname(scan.path))
        saves[directory, bool(_BEST_SO_FAR.search(scan.name.lower()))].append(scan)
    for (directory, _), files in saves.items():
        for save in [[scan] for scan in files] if _holds_several_saves(files) else [files]:
            findings = [*_between_files(directory, save)] or [*_between_parts(save)]
            yield from findings[:1]


def _holds_several_saves(files: Sequence[FileResult]) -> bool:
    """Such as best.pt and last.pt: the same tensors twice, and not as the shards of ranks."""
    marks = [
        (scan.tensors[0].name, *_RANK.findall(scan.path))
        for scan in files
        if scan.tensors and (scan.facts.step is not None or scan.facts.optimizer_steps)
    ]
    return len(set(marks)) < len(marks)


def _between_files(directory: str, files: Sequence[FileResult]) -> Iterator[Finding]:
    stepped = [scan for scan in files if scan.facts.step is not None]
    for scan in stepped:
        first = next(other for other in stepped if other.facts.step_key == scan.facts.step_key)
        if scan.facts.step != first.facts.step:
            message = f"It is at step {scan.facts.step}, and {first.path} at {first.facts.step}."
            yield error("step_mismatch", scan.path, message, scan.facts.step_key)
        named = re.search(r"(?:^|/)iter_(\d{7})$", directory)
        if named and scan.facts.step_key == "iteration" and int(named[1]) != scan.facts.step:
            message = f"It is at iteration {scan.facts.step}, which does not match its directory."
            yield error("step_mismatch", scan.path, message, "iteration")

    leaders: dict[tuple[str, str], tuple[FileResult, int]] = {}
    for scan in files:
        if re.search("rank|shard", scan.path):
            for optimizer, count in scan.facts.optimizer_steps.items():
                series = (re.sub(r"\d+", "", scan.name), optimizer)
                first, expected = leaders.setdefault(series, (scan, count))
                if abs(count - expected) > _SKIPPED_SHARE * expected:
                    message = f"Its optimizer is at step {count}, and {first.path} at {expected}."
                    yield error("step_mismatch", scan.path, message, optimizer or None)


def _between_parts(files: Sequence[FileResult]) -> Iterator[Finding]:
    counters = counters_of(files)
    step = counters.step
    if step is None:
        return
    holder = next(scan for scan in files if scan.facts.step == step)
    is_exact = any(scan.name == "trainer_state.json" for scan in files)
    optimizers = [(s, k, n) for s in files for k, n in s.facts.optimizer_steps.items()]
    counts = [count for _, _, count in optimizers]
    factors = _accumulation_factors(files)

    def agrees(count: int) -> bool:
        if counters.may_skip_steps and step / 2 - SCALER_WARM_UP <= count <= step:
            return True
        return count == step if is_exact else _explained(step, count, factors, counters, holder)

    if counts and not any(map(agrees, [*counts, sum(counts)] if not is_exact else counts)):
        scan, optimizer, count = optimizers[0]
        message = f"The optimizer is at step {count}, but {_where(holder, scan)} is {step}."
        yield error("step_mismatch", scan.path, message, optimizer or None)
    for scan in files:
        for key, count in scan.facts.scheduler_steps.items():
            if not (agrees(count) if is_exact else _could_schedule(count, [step, *counts], holder)):
                message = f"The scheduler is at step {count}, but {_where(holder, scan)} is {step}."
                yield error("step_mismatch", scan.path, message, key)


def _where(holder: FileResult, scan: FileResult) -> str:
    return f"{holder.facts.step_key}" + ("" if holder is scan else f" in {holder.path}")


def declared_accumulation(files: Sequence[FileResult]) -> list[int]:
    """The numbers of steps to an update that the files' own settings give, where over one."""
    declared = [scan.facts.settings.get("accumulation") for scan in files]
    return [factor for factor in declared if isinstance(factor, int) and factor > 1]


def _accumulation_factors(files: Sequence[FileResult]) -> list[int]:
    usual = [*range(2, 65), 96, 128, 256, 512, 1024]
    return declared_accumulation(files) + usual


def _explained(
    step: int, updates: int, factors: list[int], counters: Counters, holder: FileResult
) -> bool:
    if -1 <= step - updates <= max(1, _SKIPPED_SHARE * step):
        return True
    has_epochs = bool(holder.facts.epoch)
    if updates > step:
        if holder.facts.step_key == "global_steps" and "deepspeed" in holder.facts.settings:
            return False  # The engine counts every update itself.
        # A step that restarts with each epoch, or several updates to a step (GANs, PPO).
        restarts = has_epochs and "global" not in (holder.facts.step_key or "")
        return restarts or any(updates in (step * k, (step + 1) * k) for k in range(2, 65))
    if has_epochs and 1.5 * updates <= step <= 64 * updates:
        return True  # Accumulation that flushes at each epoch's end has no whole ratio.
    skipped = SCALER_WARM_UP + updates if counters.may_skip_steps else 0
    return any(step // k - skipped <= updates <= (step + 1) // k for k in factors)


def _could_schedule(ticks: int, counts: list[int], holder: FileResult) -> bool:
    """Whether a scheduler's count is plausible for the step.

    It may be lower if it counts epochs, and higher if it ticks once per process (as under
    Accelerate) or a count was lost.
    """
    if ticks <= max(counts) + 1 or (len(counts) == 1 and holder.facts.epoch):
        return True
    factors = [ticks // count for count in counts if count and ticks % count == 0]
    return any(factor <= 8 or factor % 8 == 0 for factor in factors)
