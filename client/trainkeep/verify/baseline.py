"""Judge a checkpoint against its last good ancestor: what vanished, and what did not move."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from trainkeep.formats.dtypes import is_float
from trainkeep.verify.optimizers import (
    NO_GRADIENT,
    WIDE_RANGE,
    is_average,
    judge_restarts,
)
from trainkeep.verify.profiles import (
    Part,
    Profile,
    Summary,
    check_version,
    differs,
    optimizer_key,
    paired_parts,
)
from trainkeep.verify.report import Finding, error, note, warning
from trainkeep.verify.roles import MOMENTS, TRAINED, Role, is_in_optimizer, optimizer_of, role_of
from trainkeep.verify.steps import SCALER_WARM_UP, Counters, advance
from trainkeep.verify.value_changes import ValueChanges

_LAYOUT_CODES = ("tensor_vanished", "file_vanished", "shape_changed")


def judge_against(profile: Profile, baseline: Profile, same_layout: bool) -> Iterator[Finding]:
    check_version(profile)
    check_version(baseline)
    if "counters" not in profile or "counters" not in baseline:
        return
    same_layout = same_layout and profile["parallelism"] == baseline["parallelism"]
    for finding in _Comparison(profile, baseline, same_layout).findings():
        is_expected = finding.code in _LAYOUT_CODES and not same_layout
        yield finding.as_note("the layout may change between attempts") if is_expected else finding


class _Comparison:
    def __init__(self, profile: Profile, baseline: Profile, same_layout: bool) -> None:
        self._same_layout = same_layout
        self._values = ValueChanges(profile, baseline, same_layout)
        self._profile, self._baseline = profile, baseline
        self._now, self._then = Counters(**profile["counters"]), Counters(**baseline["counters"])
        self._weights: Counter[bool] = Counter()  # By whether they changed.
        self._first_weight: tuple[str, str] | None = None
        self._changed_files: set[str] = set()
        self._files_with_moments: dict[str, str] = {}
        self._files_with_weights: set[str] = set()
        self._changed_optimizers: set[str] = set()
        self._live_moments: dict[str, tuple[str, str]] = {}  # One of each optimizer, and its file.
        # A full save beside one of the weights alone, which may be laid out quite differently.
        self._differs_in_kind = _is_weights_only(profile, baseline) or _is_weights_only(
            baseline, profile
        )

    def findings(self) -> Iterator[Finding]:
        needs_all_files = not self._differs_in_kind or _lost_a_file(self._profile, self._baseline)
        for part, before in paired_parts(self._profile, self._baseline):
            if part is None:
                report = error if before.is_state and needs_all_files else note
                yield report("file_vanished", before.paths[0], "The baseline had this file.")
            else:
                yield from self._compare_part(part, before)
        yield from self._progress()
        has_advanced = (advance(self._now.step, self._then.step) or 0) > 0
        yield from judge_restarts(self._profile, self._baseline, has_advanced)

    def _compare_part(self, part: Part, before: Part) -> Iterator[Finding]:
        names = {row[0] for _, row in part.tensors.values()}
        is_whole = all(self._profile["files"][path]["is_whole"] for path in part.paths)
        holders = {name.partition(".")[0] for name in names}
        vanished: dict[str, str] = {}
        reshaped: list[tuple[str, Summary, Summary]] = []
        for key, (old_path, row) in before.tensors.items():
            old = Summary(*row)
            role = role_of(old.name, len(old.shape))
            if key not in part.tensors:
                is_expected = _may_vanish(old, role) or (
                    self._differs_in_kind and not _is_weight_of(holders, old, role)
                )
                if old.name not in names and is_whole and not is_expected:
                    vanished[old.name] = old_path if old_path in part.paths else part.paths[0]
                continue
            path, new = part.tensors[key][0], Summary(*part.tensors[key][1])
            is_changed = differs(new, old)
            if is_changed:
                self._changed_files.add(path)
            if role in TRAINED and is_float(new.dtype) and math.prod(new.shape):
                self._weights[is_changed] += 1
                self._files_with_weights.add(path)
                self._first_weight = self._first_weight or (path, new.name)
            elif role is Role.SQUARES and new.magnitude:
                self._files_with_moments.setdefault(path, new.name)
            if role in MOMENTS and math.prod(new.shape) > 1:
                self._note_moment(path, new, is_changed)
            if list(new.shape) != list(old.shape):
                if _has_fixed_shape(new, role):
                    reshaped.append((path, new, old))
            elif new.dtype != old.dtype:
                yield note(
                    "dtype_changed", path, f"It was {old.dtype}; it is {new.dtype}.", new.name
                )
            elif is_changed or new.holes != old.holes:
                yield from self._values.findings(path, new, old, role)
        if vanished:
            name, path = next(iter(vanished.items()))
            message = f"The baseline had this tensor{_and_others(list(vanished))}."
            yield error("tensor_vanished", path, message, name)
        if reshaped:
            path, new, old = reshaped[0]
            others = _and_others([tensor.name for _, tensor, _ in reshaped])
            message = f"The shape of this tensor{others} changed: {old.shape} became {new.shape}."
            yield error("shape_changed", path, message, new.name)

    def _note_moment(self, path: str, moment: Summary, is_changed: bool) -> None:
        optimizer = optimizer_key(path, optimizer_of(moment.name))
        if is_changed:
            self._changed_optimizers.add(optimizer)
        elif is_average(moment) and moment.dtype in WIDE_RANGE and moment.magnitude > NO_GRADIENT:
            self._live_moments.setdefault(optimizer, (path, moment.name))

    def _progress(self) -> Iterator[Finding]:
        now, then = self._now, self._then
        steps = advance(now.step, then.step)
        updates = advance(now.optimizer, then.optimizer)
        # Under gradient accumulation several steps make one update.
        steps_per_update = max(1, round((then.step or 0) / (then.optimizer or 1)))
        least = steps_per_update + (SCALER_WARM_UP if now.may_skip_steps else 0)
        has_trained = (updates or 0) > 1 or (steps or 0) > least
        claimed = advance(self._profile["registered_step"], self._baseline["registered_step"])
        if self._first_weight and not self._weights[True]:
            path, name = self._first_weight
            message = f"None of the {self._weights[False]:,} weights differs from the baseline"
            if self._had_no_learning_rate():
                yield note("weights_unchanged", path, message + ": the learning rate was 0.", name)
            elif has_trained:
                report = error if self._profile["has_optimizer"] else warning
                message += f", {steps or updates} steps earlier."
                yield report("weights_unchanged", path, message, name)
            else:
                report = warning if steps is None and (claimed or 0) > least else note
                yield report("weights_unchanged", path, message + ".", name)
        elif self._same_layout and (has_trained or (steps is None and (claimed or 0) > least)):
            unchanged = self._files_with_moments.keys() - self._changed_files
            for path in sorted(unchanged - self._resting_models()):
                message = (
                    "Other files changed, but this file's tensors are still those of the baseline."
                )
                yield error("stale_file", path, message, self._files_with_moments[path])
            parted = list(self._counters_parted())
            yield from parted if unchanged or parted else self._stale_moments()

    def _had_no_learning_rate(self) -> bool:
        """A saved rate is that of the next update, so a warm-up's first update moves nothing.

        Nor does its second under ASGD, which applies each rate one update late.
        """
        if self._baseline.get("learning_rate") != 0:
            return False
        updates = advance(self._now.optimizer, self._then.optimizer or 0)
        ticks = advance(self._now.scheduler, self._then.scheduler)
        return self._profile.get("learning_rate") == 0 or (updates or ticks) in (1, 2)

    def _stale_moments(self) -> Iterator[Finding]:
        """Each update changes an optimizer's moments, and only an update changes every weight."""
        now, before = self._profile.get("optimizers", {}), self._baseline.get("optimizers", {})
        all_moved = self._weights[True] and not (self._weights[False] or self._changed_optimizers)
        for optimizer in sorted(self._live_moments.keys() - self._changed_optimizers):
            updates = advance(now.get(optimizer), before.get(optimizer)) or 0
            if updates > 1:
                reason = f"The optimizer made {updates} updates"
            elif all_moved:
                reason = f"All {self._weights[True]:,} weights changed"
            else:
                continue
            path, name = self._live_moments[optimizer]
            yield error("stale_file", path, f"{reason}, but the moments are the baseline's.", name)

    def _resting_models(self) -> set[str]:
        """Files that hold the optimizer of an unchanged model, while another optimizer has trained.

        The files of one model's ranks differ only in their numbers, and must all change.
        """
        if not self._files_with_moments.keys() & self._changed_files:
            return set()
        changed = {re.sub(r"\d+", "", path) for path in self._changed_files}
        still = {p for p in self._profile["files"] if re.sub(r"\d+", "", p) not in changed}
        optimizers = still & self._files_with_moments.keys()
        has_trained = (self._files_with_weights & self._files_with_moments.keys()) - still
        resting = optimizers & self._files_with_weights if has_trained else set()
        # An optimizer in a file of its own needs an unchanged model that its moments fit.
        models = sorted((still & self._files_with_weights) - optimizers)
        for path in sorted(optimizers - self._files_with_weights):
            moments = self._shapes(path, (Role.SQUARES,))
            if model := next((m for m in models if moments <= self._shapes(m, TRAINED)), None):
                models.remove(model)
                resting.add(path)
        return resting

    def _shapes(self, path: str, roles: tuple[Role, ...]) -> set[tuple[int, ...]]:
        tensors = (Summary(*row) for row in self._profile["files"][path]["tensors"])
        return {tuple(t.shape) for t in tensors if role_of(t.name, len(t.shape)) in roles}

    def _counters_parted(self) -> Iterator[Finding]:
        """Detect a counter that kept pace with the step until the baseline, then stopped."""
        now, then = self._now, self._then
        steps = advance(now.step, then.step) or 0
        for name in ("optimizer", "scheduler"):
            count, earlier = getattr(now, name), getattr(then, name)
            kept_pace = earlier is not None and earlier > 2 and abs(earlier - (then.step or 0)) <= 1
            if kept_pace and count == earlier and steps > SCALER_WARM_UP * now.may_skip_steps:
                path = self._first_weight[0] if self._first_weight else None
                message = f"The {name} is still at step {count}, {steps} steps after the baseline."
                yield error("step_mismatch", path, message, name)


def _and_others(names: list[str]) -> str:
    if len(names) == 1:
        return ""
    return f" and {len(names) - 1:,} more ({', '.join(names[1:4])}{', ...' * (len(names) > 4)})"


def _is_weights_only(profile: Profile, full: Profile) -> bool:
    """A save that kept its scheduler or its RNG has lost its optimizer, and not left it out."""
    has_more = profile["counters"]["scheduler"] is not None or profile.get("has_rng")
    return bool(full["has_optimizer"] and not profile["has_optimizer"] and not has_more)


def _lost_a_file(profile: Profile, full: Profile) -> bool:
    """Whether a periodic save is the one before it less its optimizer, with no sign of intent.

    A save of the weights alone has another name, another layout, or a list of its files.
    """
    series = profile.get("series", "")
    is_periodic = "#" in series and series == full.get("series")
    if not is_periodic or profile["lists_its_files"] or not full["has_optimizer"]:
        return False
    kept = [(part, before) for part, before in paired_parts(profile, full) if part and part.tensors]
    return bool(kept) and all(part.tensors.keys() == old.tensors.keys() for part, old in kept)


def _is_weight_of(holders: set[str], tensor: Summary, role: Role) -> bool:
    """Whether it is a weight of a model that is still there, by the first word of its name."""
    is_weight = role is Role.WEIGHT and not is_in_optimizer(tensor.name)
    return is_weight and tensor.name.partition(".")[0] in holders


def _may_vanish(tensor: Summary, role: Role) -> bool:
    """An optimizer may hold a number as a tensor in one step and as a float in the next."""
    return role is Role.RECORD or (role is Role.MOMENTUM and not tensor.shape)


def _has_fixed_shape(tensor: Summary, role: Role) -> bool:
    """Queues, histories, observers and the indices of sparse tensors grow."""
    if tensor.name.endswith((".indices", ".values")):
        return False
    if role is Role.UNNAMED:
        return is_float(tensor.dtype)
    return role in (Role.WEIGHT, Role.VARIANCE, *MOMENTS)
