"""Judge a checkpoint against its last good ancestor."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from trainkeep.formats.dtypes import is_float, item_size
from trainkeep.verify.numbers import BLOCK
from trainkeep.verify.optimizers import (
    NO_GRADIENT,
    VANISHING,
    WIDE_RANGE,
    gets_gradients,
    judge_restarts,
    takes_long_strides,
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
from trainkeep.verify.roles import MOMENTS, Role, is_in_optimizer, optimizer_of, role_of
from trainkeep.verify.steps import SCALER_WARM_UP, Counters

_TRAINED = (Role.WEIGHT, Role.UNNAMED)
_SMALLEST_HOLE = 2 * BLOCK
_PAGE = 4096
_SQUARES_OUTLAST = 500  # Steps before a running square can have decayed to zero.
_MOMENTUM_OUTLASTS = 100
_LARGEST_COUNT = 10**15
_LONG_STRIDE = 10**4
_DECAY_TO_ZERO = 1e-30  # A moment that has shrunk by this much may have reached zero.
# Rprop, L-BFGS and Adan keep the last gradient itself, which may be zero anywhere.
_LAST_GRADIENT = re.compile(r"\.(prev|\w*pre\w*_grad)$")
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
        self._changed_optimizers: set[str] = set()
        self._live_moments: dict[str, tuple[str, str]] = {}  # One of each optimizer, and its file.
        self._longest_stride = _LONG_STRIDE if takes_long_strides(profile) else 0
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
        has_advanced = (_advance(self._now.step, self._then.step) or 0) > 0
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
            if role in _TRAINED and is_float(new.dtype) and math.prod(new.shape):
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
                has_outlier = new.name in self._profile["files"][path].get("outliers", ())
                yield from _leap(path, new, old, role, has_outlier, self._longest_stride)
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

    def _note_moment(self, path: str, moment: Summary, is_changed: bool) -> None:
        optimizer = optimizer_key(path, optimizer_of(moment.name))
        if is_changed:
            self._changed_optimizers.add(optimizer)
        elif _is_average(moment) and moment.dtype in WIDE_RANGE and moment.magnitude > NO_GRADIENT:
            self._live_moments.setdefault(optimizer, (path, moment.name))

    def _collapse(self, path: str, new: Summary, old: Summary, role: Role) -> Iterator[Finding]:
        has_collapsed = 0 < new.magnitude < VANISHING and old.magnitude > 1e-6
        if not has_collapsed or role is not Role.WEIGHT:
            return
        is_trained = gets_gradients(new, self._profile)
        if is_trained or (is_trained is None and len(new.shape) > 1):
            message = f"Its largest value fell from {old.magnitude:.3g} to {new.magnitude:.3g}."
            yield error("value_leap", path, message, new.name)

    def _holes(self, path: str, new: Summary, old: Summary, role: Role) -> Iterator[Finding]:
        is_plain_data = is_float(new.dtype) or role is Role.WEIGHT
        if role not in (*_TRAINED, *MOMENTS) or not is_plain_data:
            return
        if role is Role.UNNAMED and len(new.shape) < 2 and math.prod(new.shape) < 1024:
            return
        if role is Role.WEIGHT and old.magnitude and not new.magnitude and not new.fingerprint:
            if math.prod(new.shape) > 1:
                message = f"It is all zeros, and its largest value was {old.magnitude:.3g}."
                yield error("zero_hole", path, message, new.name)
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
        if _LAST_GRADIENT.search(new.name) or self._forgets_quickly(role):
            return False
        # The moments of a parameter that gets no gradient decay to zero, row by row.
        if is_pages and not is_whole_rows:
            return True
        if len(new.shape) > 1 and not is_whole_rows and not new.is_sparse and len(new.holes) < 3:
            return True
        if not self.same_layout or new.dtype not in WIDE_RANGE:
            return False
        updates = _advance(self._now.optimizer, self._then.optimizer)
        if updates is None:
            # Muon, Lion and SGD keep no count. L-BFGS keeps bare gradients, which may be zero.
            steps = _advance(self._now.step, self._then.step)
            is_recent = steps is not None and 0 <= steps < _MOMENTUM_OUTLASTS
            return is_recent and _is_average(new) and is_pages and not had_holes
        if role is Role.SQUARES:
            return 0 <= updates < _SQUARES_OUTLAST
        # Momentum that keeps nothing (beta1 = 0) has zero rows at once, but then had some before.
        return not updates or (0 < updates < _MOMENTUM_OUTLASTS and on_sectors and not had_holes)

    def _forgets_quickly(self, role: Role) -> bool:
        """Whether the optimizer's own settings let a moment reach zero sooner than is usual."""
        rate = self._profile.get("decay_rates", {}).get(role.value)
        if rate is None or rate**_SQUARES_OUTLAST > _DECAY_TO_ZERO:
            return False
        updates = _advance(self._now.optimizer, self._then.optimizer)
        if updates is None:
            updates = _advance(self._now.step, self._then.step)
        return updates is None or (updates > 0 and rate**updates <= _DECAY_TO_ZERO)

    def _progress(self) -> Iterator[Finding]:
        now, then = self._now, self._then
        steps = _advance(now.step, then.step)
        updates = _advance(now.optimizer, then.optimizer)
        # Under gradient accumulation several steps make one update.
        steps_per_update = max(1, round((then.step or 0) / (then.optimizer or 1)))
        least = steps_per_update + (SCALER_WARM_UP if now.may_skip_steps else 0)
        has_trained = (updates or 0) > 1 or (steps or 0) > least
        claimed = _advance(self._profile["registered_step"], self._baseline["registered_step"])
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
        elif self.same_layout and (has_trained or (steps is None and (claimed or 0) > least)):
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
        updates = _advance(self._now.optimizer, self._then.optimizer or 0)
        ticks = _advance(self._now.scheduler, self._then.scheduler)
        return self._profile.get("learning_rate") == 0 or (updates or ticks) in (1, 2)

    def _stale_moments(self) -> Iterator[Finding]:
        """Each update changes an optimizer's moments, and only an update changes every weight."""
        now, before = self._profile.get("optimizers", {}), self._baseline.get("optimizers", {})
        all_moved = self._weights[True] and not (self._weights[False] or self._changed_optimizers)
        for optimizer in sorted(self._live_moments.keys() - self._changed_optimizers):
            updates = _advance(now.get(optimizer), before.get(optimizer)) or 0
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
            if model := next((m for m in models if moments <= self._shapes(m, _TRAINED)), None):
                models.remove(model)
                resting.add(path)
        return resting

    def _shapes(self, path: str, roles: tuple[Role, ...]) -> set[tuple[int, ...]]:
        tensors = (Summary(*row) for row in self._profile["files"][path]["tensors"])
        return {tuple(t.shape) for t in tensors if role_of(t.name, len(t.shape)) in roles}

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


def _is_average(moment: Summary) -> bool:
    return moment.name.endswith((".momentum_buffer", ".exp_avg"))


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


def _leap(
    path: str, new: Summary, old: Summary, role: Role, has_outlier: bool, stride: int
) -> Iterator[Finding]:
    """Detect a leap in magnitude, which must exceed both a ratio and an absolute floor.

    A value that starts near zero can grow by any ratio.
    """
    is_matrix = len(new.shape) > 1
    may_be_total = not is_matrix and new.dtype in ("float32", "float64") and not has_outlier
    if role is Role.UNNAMED and may_be_total:
        ratio, floor = 100, _LARGEST_COUNT  # It may be a counter, such as tokens for each expert.
    elif role is Role.WEIGHT or (role is Role.UNNAMED and math.prod(new.shape) >= 16):
        ratio = 50 if is_matrix else 100
        floor = max(stride, 5 if is_matrix and old.magnitude > 0.01 else 100)
    elif role in MOMENTS and old.magnitude and math.prod(new.shape) > 1:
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
