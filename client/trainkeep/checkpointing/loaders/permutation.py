"""A shuffle of any length, of which any part can be computed without the rest.

It is a Feistel network on a grid just larger than the length. Checkpoints hold positions in this
order, so the function must never change.
"""

import hashlib
import math

import numpy as np

LONGEST = 2**62
_ROUNDS = 12
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_SHIFT = np.uint64(32)


class Permutation:
    def __init__(self, length: int, key: str) -> None:
        self._length = np.uint64(length)
        rows = math.isqrt(length - 1) + 1
        self._sides = np.uint64(rows), np.uint64(-(-length // rows))
        stream = hashlib.shake_256(key.encode()).digest(8 * _ROUNDS)
        self._keys = np.frombuffer(stream, "<u8")

    def between(self, start: int, stop: int) -> list[int]:
        values = self._scramble(np.arange(start, stop, dtype=np.uint64))
        # The few that land on the grid's spare cells go round again.
        while (outside := values >= self._length).any():
            values[outside] = self._scramble(values[outside])
        return list(values.tolist())

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        rows, columns = self._sides
        left, right = np.divmod(values, columns)
        for key in self._keys:
            mixed = (right ^ key) * _MULTIPLIERS[0]
            mixed = (mixed ^ (mixed >> _SHIFT)) * _MULTIPLIERS[1]
            left, right = right, (left + (mixed >> _SHIFT)) % rows
            rows, columns = columns, rows
        return np.asarray(left * columns + right)
