"""Judge how one tensor's values changed since the baseline: leaps, collapses and new zeros."""

import math
import re
from collections.abc import Iterator

from trainkeep.formats.dtypes import is_float, item_size
from trainkeep.verify.numbers import BLOCK
from trainkeep.verify.optimizers import (
    VANISHING,
    WIDE_RANGE,
    gets_gradients,
    is_average,
    takes_long_strides,
)
from trainkeep.verify.profiles import Profile, Summary
from trainkeep.verify.report import Finding, error
from trainkeep.verify.roles import MOMENTS, TRAINED, Role
from trainkeep.verify.steps import Counters, advance

_SMALLEST_HOLE = 2 * BLOCK
_PAGE = 4096
_SQUARES_OUTLAST = 500  # Steps before a running square can have decayed to zero.
_MOMENTUM_OUTLASTS = 100
_LARGEST_COUNT = 10**15
_LONG_STRIDE = 10**4
_DECAY_TO_ZERO = 1e-30  # A moment that has shrunk by this much may have reached zero.
# Rprop, L-BFGS and Adan keep the last gradient itself, which may be zero anywhere.
_LAST_GRADIENT = re.compile(r"\.(prev|\w*pre\w*_grad)$")


class ValueChanges:
    def __init__(self, profile: Profile, baseline: Profile, same_layout: bool) -> None:
        self._profile = profile
        self._same_layout = same_layout
        now, then = Counters(**profile["counters"]), Counters(**baseline["counters"])
        self._steps = advance(now.step, then.step)
        self._updates = advance(now.optimizer, then.optimizer)
        self._longest_stride = _LONG_STRIDE if takes_long_strides(profile) else 0

    def findings(self, path: str, new: Summary, old: Summary, role: Role) -> Iterator[Finding]:
        """`new` and `old` have the same shape and type."""
        has_outlier = new.name in self._profile["files"][path].get("outliers", ())
        yield from _leap(path, new, old, role, has_outlier, self._longest_stride)
        yield from self._collapse(path, new, old, role)
        yield from self._holes(path, new, old, role)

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
        if role not in (*TRAINED, *MOMENTS) or not is_plain_data:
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
            and not self._same_layout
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
        if role in TRAINED:  # Pruning scatters its zeros, and some happen to lie together.
            return not new.is_sparse or is_pages
        if _LAST_GRADIENT.search(new.name) or self._forgets_quickly(role):
            return False
        # The moments of a parameter that gets no gradient decay to zero, row by row.
        if is_pages and not is_whole_rows:
            return True
        if len(new.shape) > 1 and not is_whole_rows and not new.is_sparse and len(new.holes) < 3:
            return True
        if not self._same_layout or new.dtype not in WIDE_RANGE:
            return False
        steps, updates = self._steps, self._updates
        if updates is None:
            # Muon, Lion and SGD keep no count. L-BFGS keeps bare gradients, which may be zero.
            is_recent = steps is not None and 0 <= steps < _MOMENTUM_OUTLASTS
            return is_recent and is_average(new) and is_pages and not had_holes
        if role is Role.SQUARES:
            return 0 <= updates < _SQUARES_OUTLAST
        # Momentum that keeps nothing (beta1 = 0) has zero rows at once, but then had some before.
        return not updates or (0 < updates < _MOMENTUM_OUTLASTS and on_sectors and not had_holes)

    def _forgets_quickly(self, role: Role) -> bool:
        """Whether the optimizer's own settings let a moment reach zero sooner than is usual."""
        rate = self._profile.get("decay_rates", {}).get(role.value)
        if rate is None or rate**_SQUARES_OUTLAST > _DECAY_TO_ZERO:
            return False
        updates = self._steps if self._updates is None else self._updates
        return updates is None or (updates > 0 and rate**updates <= _DECAY_TO_ZERO)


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
