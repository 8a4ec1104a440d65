"""A window's numbers as each rank gives them to be combined, and as all ranks get them back."""

import math
from typing import NamedTuple

import numpy as np

from trainkeep.guards import meter
from trainkeep.guards.judging import StepNumbers

_LOSS, _LOSSES, _BAD_LOSS, _BAD_RANKS, _BAD_RANK_SUM, _GRAD_SQUARED, _GRADS, _GIVEN = range(8)
_COLUMNS = 8


class Flags(NamedTuple):
    """The highest value of each is what all ranks get. A rank is given as its number plus 1."""

    bad_weights: int
    good_weights: int
    bad_data: int
    # These three are rank 0's to say.
    save_is_due: int
    fast_save_is_due: int
    rise_is_accepted: int


class Shared(NamedTuple):
    steps: list[StepNumbers]
    # For each step, over how many steps the script says that the loss changes from there on.
    changing: list[int]
    flags: Flags
    # The maxima of the ranks' offers of step times.
    times: np.ndarray


def pack(
    rows: np.ndarray, rank: int, flags: Flags, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What is to be added up, and what is to be maximized."""
    sums, losses = np.zeros((len(rows), _COLUMNS)), rows[:, meter.LOSS]
    is_bad = ~np.isfinite(losses)
    sums[:, _LOSS], sums[:, _BAD_LOSS] = np.where(is_bad, 0, losses), np.where(is_bad, losses, 0)
    sums[:, _LOSSES] = rows[:, meter.HAS_LOSS] - is_bad
    sums[:, _BAD_RANKS], sums[:, _BAD_RANK_SUM] = is_bad, is_bad * rank
    sums[:, _GRAD_SQUARED:] = rows[:, meter.GRAD_SQUARED : meter.GRAD_GIVEN + 1]
    return sums.ravel(), np.concatenate([flags, rows[:, meter.CHANGING], times])


def unpack(steps: list[int], sums: np.ndarray, maxima: np.ndarray) -> Shared:
    numbers = [
        StepNumbers(
            step,
            row[_LOSS] / row[_LOSSES] if row[_LOSSES] else None,
            math.sqrt(row[_GRAD_SQUARED]) if row[_GRADS] else None,
            bool(row[_GIVEN]),
            row[_BAD_LOSS],
            int(row[_BAD_RANKS]),
            int(row[_BAD_RANK_SUM]),
        )
        for step, row in zip(steps, sums.reshape(-1, _COLUMNS).tolist(), strict=True)
    ]
    count = len(Flags._fields)
    whole = maxima[: count + len(steps)].astype(int).tolist()
    return Shared(numbers, whole[count:], Flags(*whole[:count]), maxima[len(whole) :])
