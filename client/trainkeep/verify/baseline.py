"""Judge a checkpoint against its last good ancestor."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from trainkeep.formats.dtypes import is_float, item_size
from trainkeep.verify.numbers import BLOCK
from trainkeep.verify.optimizers import judge_restarts, judge_stale_moments, may_have_decayed
from trainkeep.verify.profiles import Part, Profile, Summary, check_version, differs, paired_parts
from trainkeep.verify.report import Finding, error, note, warning
from trainkeep.verify.roles import Role, role_of
from trainkeep.verify.steps import SCALER_WARM_UP, Counters

_TRAINED = (Role.WEIGHT, Role.UNNAMED)
_MOMENTS = (Role.MOMENTUM, Role.SQUARES)
_SMALLEST_HOLE = 2 * BLOCK
_PAGE = 4096
_SQUARES_OUTLAST = 500  # Steps before a running square can have decayed to zero.
_MOMENTUM_OUTLASTS = 100
_LARGEST_COUNT = 10**15
_VANISHING = 1e-30
_WIDE_RANGE = ("float32", "bfloat16", "float64")
_LAYOUT_CODES = ("tensor_vanished", "file_vanished", "shape_changed")


def judge_against(profile: Profile, baseline: Profile, same_layout: bool) -> Iterator[Finding]:
    check_version(profile)
    check_version(baseline)
    if "counters" not in profile or "counters" not in baseline:
        return
    comparison = _Comparison(profile, baseline)
    comparison.same_layout = same_layout and profile["parallelism"] == baseline["parallelism"]
    for finding in comparison.findings():
        is_expected = finding.code in _LAYOUT_CODES and not comparison.same_layout
        yield finding.as_note("the layout may change between attempts") if is_expected else finding


class _Comparison:
    def __init__(self, profile: Profile, baseline: Profile) -> None:
        self.same_layout = True
        self._profile, self._baseline = profile, baseline
        self._now, self._then = Counters(**profile["counters"]), Counters(**baseline["counters"])
        self._weights: Counter[bool] = Counter()  # By whether they changed.
        self._first_weight: tuple[str, str] | None = None
        self._changed_files: set[str] = set()
        self._files_with_moments: dict[str, str] = {}
        self._files_with_weights: set[str] = set()

    def findings(self) -> Iterator[Finding]:
        for part, before in paired_parts(self._profile, self._baseline):
            if part is None:
                report = error if before.is_state else note
                yield report("file_vanished", before.paths[0], "The baseline had this file.")
            else:
                yield from self._compare_part(part, before)
        yield from self._progress()
        yield from judge_restarts(self._profile, self._baseline)

    def _compare_part(self, part: Part, before: Part) -> Iterator[Finding]:
        names = {row[0] for _, row in part.tensors.values()}
        is_whole = all(self._profile["files"][path]["is_whole"] for path in part.paths)
        vanished: dict[str, str] = {}
        reshaped: list[tuple[str, Summary, Summary]] = []
        for key, (old_path, row) in before.tensors.items():
            old = Summary(*row)
            role = role_of(old.name, len(old.shape))
            if key not in part.tensors:
                if old.name not in names and is_whole and not _may_vanish(old, role):
                    vanished[old.name] = old_path if old_path in part.paths else part.paths[0]
                continue
            path, new = part.tensors[key][0], Summary(*part.tensors[key][1])
            is_changed = differs(new, old)
            if is_changed:
                self._changed_files.add(path)
            if role in _TRAINED and is_float(new.dtype) and math.prod(new.shape):
                self._weights[is_changed] += 1
                self._files_with_weights.add(path)
                self._first_weight = self._first_weight or (path, new.name)
            elif role is Role.SQUARES and new.magnitude:
                self._files_with_moments.setdefault(path, new.name)
            if list(new.shape) != list(old.shape):
                if _has_fixed_shape(new, role):
                    reshaped.append((path, new, old))
            elif new.dtype != old.dtype:
                yield note(
                    "dtype_changed", path, f"It was {old.dtype}; it is {new.dtype}.", new.name
                )
            elif is_changed or new.holes != old.holes:
                yield from _leap(path, new, old, role)
                yield from self._collapse(path, new, old, role)
                yield from self._holes(path, new, old, role)
        if vanished:
            name, path = next(iter(vanished.items()))
            message = f"The baseline had this tensor{_and_others(list(vanished))}."
            yield error("tensor_vanished", path, message, name)
        if reshaped:
            path, new, old = reshaped[0]
            others = _and_others([tensor.name for _, tensor, _ in reshaped])
            message = f"The shape of this tensor{others} changed: {old.shape} became {new.shape}."
            yield error("shape_changed", path, message, new.name)

    def _collapse(self, path: str, new: Summary, old: Summary, role: Role) -> Iterator[Finding]:
        has_collapsed = 0 < new.magnitude < _VANISHING and old.magnitude > 1e-6
        if has_collapsed and role is Role.WEIGHT and not may_have_decayed(new, self._profile):
            message = f"Its largest value fell from {old.magnitude:.3g} to {new.magnitude:.3g}."
            yield error("value_leap", path, message, new.name)

    def _holes(self, path: str, new: Summary, old: Summary, role: Role) -> Iterator[Finding]:
        is_plain_data = is_float(new.dtype) or role is Role.WEIGHT
        if role not in (*_TRAINED, *_MOMENTS) or not is_plain_data:
            return
        if role is Role.UNNAMED and len(new.shape) < 2 and math.prod(new.shape) < 1024:
            return
        if role is Role.WEIGHT and old.magnitude and not new.magnitude and not new.fingerprint:
            if math.prod(new.shape) > 1:
                yield error("zero_hole", path, "It is all zeros, and was not before.", new.name)
            return
        if (
            new.corner is None
            and len(new.shape) < 2
            and not self.same_layout
            and role is not Role.WEIGHT
        ):
            return  # A flat partition may now hold other parameters.
        for start, stop, on_sectors in _new_holes(new, old):
            if self._is_damage(new, role, (start, stop, on_sectors), bool(old.holes)):
                message = f"Its bytes {start:,} to {stop:,} are zeros, and were not before."
                yield error("zero_hole", path, message, new.name)
                return

    def _is_damage(
        self, new: Summary, role: Role, hole: tuple[int, int, bool], had_holes: bool
    ) -> bool:
        start, stop, on_sectors = hole
        row = math.prod(new.shape[1:]) * item_size(new.dtype)
        is_whole_rows = len(new.shape) > 1 and not start % row and not stop % row
        is_pages = on_sectors and stop - start >= _PAGE
        if role in _TRAINED:  # Pruning scatters its zeros, and some happen to lie together.
            return not new.is_sparse or is_pages
        # The moments of a parameter that gets no gradient decay to zero, row by row.
        if is_pages and not is_whole_rows:
            return True
        if len(new.shape) > 1 and not is_whole_rows and not new.is_sparse and len(new.holes) < 3:
            return True
        if not self.same_layout or new.dtype not in _WIDE_RANGE:
            return False
        updates = _advance(self._now.optimizer, self._then.optimizer)
        if updates is None:
            # Muon, Lion and SGD keep no count. L-BFGS keeps bare gradients, which may be zero.
            steps = _advance(self._now.step, self._then.step)
            is_recent = steps is not None and 0 <= steps < _MOMENTUM_OUTLASTS
            is_average = new.name.endswith((".momentum_buffer", ".exp_avg"))
            return is_recent and is_average and is_pages and not had_holes
        if role is Role.SQUARES:
            return 0 <= updates < _SQUARES_OUTLAST
        # Momentum that keeps nothing (beta1 = 0) has zero rows at once, but then had some before.
        return not updates or (0 < updates < _MOMENTUM_OUTLASTS and on_sectors and not had_holes)

    def _progress(self) -> Iterator[Finding]:
        now, then = self._now, self._then
        steps = _advance(now.step, then.step)
        updates = _advance(now.optimizer, then.optimizer)
        # Under gradient accumulation several steps make one update.
        steps_per_update = max(1, round((then.step or 0) / (then.optimizer or 1)))
        least = steps_per_update + (SCALER_WARM_UP if now.may_skip_steps else 0)
        has_trained = (updates or 0) > 1 or (steps or 0) > least
        if self._first_weight and not self._weights[True]:
            path, name = self._first_weight
            message = f"None of the {self._weights[False]:,} weights differs from the baseline"
            claimed = _advance(self._profile["registered_step"], self._baseline["registered_step"])
            if has_trained:
                report = error if self._profile["has_optimizer"] else warning
                message += f", {steps or updates} steps earlier."
                yield report("weights_unchanged", path, message, name)
            else:
                report = warning if steps is None and (claimed or 0) > least else note
                yield report("weights_unchanged", path, message + ".", name)
        elif has_trained and self.same_layout:
            unchanged = self._files_with_moments.keys() - self._changed_files
            for path in sorted(unchanged - self._resting_models()):
                message = (
                    "Other files changed, but this file's tensors are still those of the baseline."
                )
                yield error("stale_file", path, message, self._files_with_moments[path])
            if updates and updates > 1 and not unchanged:
                yield from judge_stale_moments(self._profile, self._baseline, updates)
            yield from self._counters_parted()

    def _resting_models(self) -> set[str]:
        """Files that hold a model and its optimizer, while another such model has trained.

        The files of one model's ranks differ only in their numbers, and must all change.
        """
        models = self._files_with_weights & self._files_with_moments.keys()
        trained = {re.sub(r"\d+", "", path) for path in models & self._changed_files}
        return {path for path in models if trained and re.sub(r"\d+", "", path) not in trained}

    def _counters_parted(self) -> Iterator[Finding]:
        """Detect a counter that kept pace with the step until the baseline, then stopped."""
        now, then = self._now, self._then
        steps = _advance(now.step, then.step) or 0
        for name in ("optimizer", "scheduler"):
            count, earlier = getattr(now, name), getattr(then, name)
            kept_pace = earlier is not None and earlier > 2 and abs(earlier - (then.step or 0)) <= 1
            if kept_pace and count == earlier and steps > SCALER_WARM_UP * now.may_skip_steps:
                path = self._first_weight[0] if self._first_weight else None
                message = f"The {name} is still at step {count}, {steps} steps after the baseline."
                yield error("step_mismatch", path, message, name)


def _advance(now: int | None, then: int | None) -> int | None:
    return None if now is None or then is None else now - then


def _and_others(names: list[str]) -> str:
    if len(names) == 1:
        return ""
    return f" and {len(names) - 1:,} more ({', '.join(names[1:4])}{', ...' * (len(names) > 4)})"


def _may_vanish(tensor: Summary, role: Role) -> bool:
    """An optimizer may hold a number as a tensor in one step and as a float in the next."""
    return role is Role.RECORD or (role is Role.MOMENTUM and not tensor.shape)


def _has_fixed_shape(tensor: Summary, role: Role) -> bool:
    """Queues, histories, observers and the indices of sparse tensors grow."""
    if tensor.name.endswith((".indices", ".values")):
        return False
    if role is Role.UNNAMED:
        return is_float(tensor.dtype)
    return role in (Role.WEIGHT, Role.VARIANCE, *_MOMENTS)


def _leap(path: str, new: Summary, old: Summary, role: Role) -> Iterator[Finding]:
    """Detect a leap in magnitude, which must exceed both a ratio and an absolute floor.

    A value that starts near zero can grow by any ratio.
    """
    is_matrix = len(new.shape) > 1
    if role is Role.UNNAMED and not is_matrix and new.dtype in ("float32", "float64"):
        ratio, floor = 100, _LARGEST_COUNT  # It may be a counter, such as tokens for each expert.
    elif role is Role.WEIGHT or (role is Role.UNNAMED and math.prod(new.shape) >= 16):
        ratio = 50 if is_matrix else 100
        floor = 5 if is_matrix and old.magnitude > 0.01 else 100
    elif role in _MOMENTS and old.magnitude and math.prod(new.shape) > 1:
        ratio, floor = (10**8, 10**5) if role is Role.SQUARES else (10**4, 10**3)
    else:
        return
    if is_float(new.dtype) and new.magnitude > max(floor, ratio * old.magnitude):
        message = f"Its largest value leapt from {old.magnitude:.3g} to {new.magnitude:.3g}."
        yield error("value_leap", path, message, new.name)


def _new_holes(new: Summary, old: Summary) -> Iterator[tuple[int, int, bool]]:
    # Where the baseline had more runs of zeros than it kept, only their total can tell.
    had_more = sum(stop - start for start, stop, _ in old.holes) < old.zero_bytes
    if had_more and new.zero_bytes < old.zero_bytes + _SMALLEST_HOLE:
        return
    for start, stop, on_sectors in new.holes:
        known = sum(max(0, min(stop, b) - max(start, a)) for a, b, _ in old.holes)
        if stop - start - known >= _SMALLEST_HOLE:
            yield start, stop, on_sectors
