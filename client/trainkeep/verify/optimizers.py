"""Detect an optimizer's state that is absent, impossible, or begun again."""

import math
import posixpath
import re
from collections.abc import Iterator, Sequence

from trainkeep.formats import deepspeed
from trainkeep.verify.file_result import FileResult, TensorStats
from trainkeep.verify.numbers import EXTREME
from trainkeep.verify.profiles import Profile, Summary
from trainkeep.verify.report import Finding, error
from trainkeep.verify.roles import MOMENTS, Role, role_of
from trainkeep.verify.steps import SCALER_WARM_UP, counters_of, declared_accumulation

NO_GRADIENT = 1e-25
VANISHING = 1e-30
WIDE_RANGE = ("float32", "bfloat16", "float64")
_SQUARE_SURVIVES = 1e-15  # A smaller gradient's square may round to zero.
_BOUND_MARGIN = 10  # For betas that follow a schedule, and for moments in bfloat16.
_IN_STATE = re.compile(r"(^|\.)state\.|exp_avg")


def judge_state(scans: Sequence[FileResult]) -> Iterator[Finding]:
    if all(scan.is_clean for scan in scans):
        yield from _judge_empty_state(scans)
        yield from _judge_adams_moments(scans)
        yield from _judge_moment_sizes(scans)


def _judge_empty_state(scans: Sequence[FileResult]) -> Iterator[Finding]:
    """An optimizer that keeps running averages has them from its first update on."""
    holder = next((scan for scan in scans if scan.facts.decay_rates), None)
    # Megatron then keeps the moments in other files, which may not have been given.
    if holder is None or any(s.facts.settings.get("has_distributed_optimizer") for s in scans):
        return
    counters = counters_of(scans)
    step = (counters.optimizer if counters.step is None else counters.step) or 0
    if step <= SCALER_WARM_UP * max(declared_accumulation(scans), default=1):
        return
    state = [
        tensor
        for scan in scans
        for tensor in scan.tensors
        if not tensor.name.endswith(".step")
        and (_IN_STATE.search(tensor.name) or role_of(tensor.name, 1) in MOMENTS)
    ]
    if not state:
        message = f"It has an optimizer's settings but none of its moments, at step {step}."
        yield error("missing_optimizer", holder.path, message)
    moments = [t for t in state if t.elements > 1 and role_of(t.name, 1) in MOMENTS]
    is_blank = moments and not any(t.magnitude or t.fingerprint or t.nan for t in moments)
    if is_blank and all(holder.facts.decay_rates.values()):
        message = f"All {len(moments):,} of the optimizer's moments are zeros, at step {step}."
        yield error("impossible_state", holder.path, message)


def _judge_adams_moments(scans: Sequence[FileResult]) -> Iterator[Finding]:
    """Both moments average the same gradients, so the second limits the first."""
    betas = {(first, second) for scan in scans for first, second in scan.facts.betas}
    if not betas or not all(first * first < second < 1 for first, second in betas):
        return
    # By the Cauchy-Schwarz inequality. Adam's relatives scale their moments in other ways.
    bound = max((1 - b1) / math.sqrt((1 - b2) * (1 - b1 * b1 / b2)) for b1, b2 in betas)
    is_adam = any("amsgrad" in scan.facts.settings for scan in scans)
    has_not_begun = is_adam and counters_of(scans).optimizer == 0
    for path, mean, squares in _moment_pairs(scans):
        if has_not_begun and squares.high:
            message = f"Its largest value is {squares.high:.3g}, though Adam counts no update."
            yield error("impossible_state", path, message, squares.name)
            return
        limit = _BOUND_MARGIN * bound * math.sqrt(squares.high) + _SQUARE_SURVIVES
        if mean.magnitude > limit and (is_adam or not squares.high):
            message = (
                f"Its largest value is {squares.high:.3g}, which no gradients could give beside "
                f"a first moment of {mean.magnitude:.3g}."
            )
            yield error("impossible_state", path, message, squares.name)


def _judge_moment_sizes(scans: Sequence[FileResult]) -> Iterator[Finding]:
    """Factored and layer-wise optimizers shrink the second moment, but Adam never the first."""
    for scan in scans:
        if "amsgrad" not in scan.facts.settings or scan.format == "dcp":
            continue
        whole = {t.name: t for t in scan.tensors if t.dtype in WIDE_RANGE and not t.shard}
        for name, mean in whole.items():
            squares = whole.get(f"{name}_sq") if name.endswith(".exp_avg") else None
            if squares and 1 < mean.elements < squares.elements:
                message = (
                    f"Its shape is {list(mean.shape)}, and that of its second moment "
                    f"{list(squares.shape)}."
                )
                yield error("impossible_state", scan.path, message, name)


def _moment_pairs(scans: Sequence[FileResult]) -> Iterator[tuple[str, TensorStats, TensorStats]]:
    def place(scan: FileResult, tensor: TensorStats) -> tuple[str, str, str]:
        # Two formats may put them in different files. Elsewhere each rank's file repeats the names.
        is_spread = scan.format == "dcp" or deepspeed.UNIVERSAL_STATE.fullmatch(scan.path)
        file = posixpath.dirname(scan.path) if is_spread else scan.path
        return file, tensor.name.rpartition(".")[0], repr((tensor.shape, tensor.shard))

    def named(leaf: str) -> Iterator[tuple[FileResult, TensorStats]]:
        for scan in scans:
            for tensor in scan.tensors:
                if tensor.name.endswith(leaf) and tensor.dtype in WIDE_RANGE:
                    yield scan, tensor

    means = {place(*found): found[1] for found in named(".exp_avg")}
    for scan, squares in named(".exp_avg_sq"):
        mean = means.get(place(scan, squares))
        # Values that are wrong on their own are reported as such.
        is_wrong = squares.nan or squares.positive_inf or squares.low
        if mean and mean.magnitude < EXTREME and not is_wrong:
            yield scan.path, mean, squares


def judge_collapsed(profile: Profile) -> Iterator[Finding]:
    """Detect a matrix that has all but vanished, unless its moments show that it lies idle."""
    rows = [(path, row) for path, file in profile["files"].items() for row in file["tensors"]]
    faint = [(path, Summary(*row)) for path, row in rows if 0 < row[3] < VANISHING]
    alive = {row[0] for _, row in rows if row[3] >= VANISHING} if faint else ()
    for path, weight in faint:
        is_matrix = len(weight.shape) > 1 and role_of(weight.name, 2) is Role.WEIGHT
        if not is_matrix or (weight.corner and weight.name in alive):  # A shard of idle rows.
            continue
        if (is_trained := gets_gradients(weight, profile)) is not False:
            reason = "though it gets gradients" if is_trained else "so it passes nothing on"
            message = f"Its largest value is {weight.magnitude:.3g}, {reason}."
            yield error("impossible_value", path, message, weight.name)


def gets_gradients(weight: Summary, profile: Profile) -> bool | None:
    """None if no moments tell. A weight without gradients may decay to nothing, as they do."""
    rows = (row for file in profile["files"].values() for row in file["tensors"])
    alike = (Summary(*row) for row in rows if row[2] == weight.shape)
    moments = [each for each in alike if is_moment(each)]
    return all(each.magnitude >= NO_GRADIENT for each in moments) if moments else None


def takes_long_strides(profile: Profile) -> bool:
    """Whether the optimizer can move a weight by far more than its learning rate.

    Rprop's steps grow to 50. A second moment in fp8 rounds to zero, and Adam then divides by eps.
    """
    return any(
        (name.endswith(".step_size") and shape)
        or (".exp_avg_sq" in name and dtype.startswith("float8"))
        for file in profile["files"].values()
        for name, dtype, shape, *_ in file["tensors"]
    )


def is_moment(tensor: Summary) -> bool:
    return role_of(tensor.name, len(tensor.shape)) in MOMENTS and math.prod(tensor.shape) > 1


def is_average(moment: Summary) -> bool:
    return moment.name.endswith((".momentum_buffer", ".exp_avg"))


def judge_restarts(profile: Profile, baseline: Profile, has_advanced: bool) -> Iterator[Finding]:
    """An optimizer counts from zero again, while the step or another optimizer has gone on."""
    now, before = profile.get("optimizers", {}), baseline.get("optimizers", {})
    counts = {key: (now[key], before[key]) for key in sorted(now.keys() & before.keys())}
    if has_advanced or any(count > earlier for count, earlier in counts.values()):
        for key, (count, earlier) in counts.items():
            if count < earlier:
                message = f"This optimizer went back from step {earlier} to {count}."
                yield error("step_mismatch", None, message, key)
