"""Whether the losses in a log diverge, with allowance for a log of only a few steps."""

import math
import re
from collections.abc import Iterator
from itertools import takewhile
from statistics import median

from trainkeep.diagnose.outliers import Finding
from trainkeep.diagnose.series import Reading, lasting_rise
from trainkeep.diagnose.signatures import Signature
from trainkeep.divergence import far_above, find_divergence

_DIVERGED = Signature("loss-diverged", "", "numerics", "The loss diverged", role="warning")
ROSE = Signature("loss-rose", "", "numerics", "The loss rose and has not come back", "", "warning")

# A spike that heals does so within this many steps.
_STEPS_TO_HEAL = 100
_FEW = 25
_REWARD = re.compile(r"\breward(?:_std|_mean)?\b|clip_?(?:ratio|frac)|(?:policy|pg|actor)_loss")
_NEAR_ZERO = 0.01


def loss_trends(readings: list[Reading]) -> Iterator[Finding]:
    """Yield the line at which the loss went wrong, if it is still wrong at the end."""
    # A loss that is not finite has a signature of its own.
    points = [
        (one.position, one.figures.step, loss)
        for one in readings
        if (loss := one.figures.loss) is not None and math.isfinite(loss)
    ]
    steps, losses = [step for _, step, _ in points], [loss for _, _, loss in points]
    # A loss near zero can double and still be noise, hence the margin.
    soared = lasting_rise(list(enumerate(losses)), factor=1.5, margin=1.5)
    is_objective = _is_policy_objective(readings, losses)
    plain = (soared, _leap(losses, factor=100), None if is_objective else _drop_to_zero(losses))
    # Losses with no step or epoch may be those of many layers or models, each at its own level.
    counted = sum(one.is_counted for one in readings if one.figures.loss is not None)
    slight: tuple[int | None, ...] = ()
    if counted > 0.9 * len(losses) and not is_objective:
        slight = (find_divergence(losses), _leap(losses, factor=2), _unhealed(losses, steps))
    for signature, onsets in ((_DIVERGED, plain), (ROSE, slight)):
        if found := [onset for onset in onsets if onset is not None]:
            yield Finding(points[min(found)][0], signature)
            return


def _is_policy_objective(readings: list[Reading], losses: list[float]) -> bool:
    """In reinforcement learning the loss starts at 0 and wanders, so only a blow-up tells."""
    rewarded = sum(bool(_REWARD.search(one.text)) for one in readings)
    starts_at_zero = len(losses) > 1 and abs(losses[0]) < _NEAR_ZERO / 100
    return rewarded > len(losses) / 2 or (starts_at_zero and abs(losses[1]) < _NEAR_ZERO)


def _leap(losses: list[float], factor: float) -> int | None:
    """Detect a last loss so far above all of those before that no hard batch explains it."""
    if len(losses) < 3:
        return None
    before = losses[-_FEW:-1]
    highest, spread = max(1, *before), max(before) - min(before)
    leaps = losses[-1] > max(factor * highest, far_above(highest), highest + 3 * spread)
    return len(losses) - 1 if leaps else None


def _drop_to_zero(losses: list[float]) -> int | None:
    """Some trainers write 0 for a loss that is NaN. One that really reaches 0 falls gradually."""
    zeros = len(list(takewhile(lambda loss: loss == 0, reversed(losses))))
    return len(losses) - zeros if 2 <= zeros < len(losses) and losses[-zeros - 1] > 0.1 else None


def _unhealed(losses: list[float], steps: list[int | None]) -> int | None:
    """Detect a spike among the last few losses that has had time to heal, and has not."""
    for spike in range(max(1, len(losses) - _FEW), len(losses) - 1):
        before, then, now = losses[max(0, spike - _FEW) : spike], steps[spike], steps[-1]
        level, spread = median(before), max(before) - min(before)
        if then is None or now is None or now - then < _STEPS_TO_HEAL:
            continue
        jumped = losses[spike] > far_above(max(before))
        if jumped and min(losses[spike:]) > level + max(0.1 * abs(level), 2 * spread, 0.3):
            return spike
    return None
