"""Statistics of a tensor, gathered piece by piece from its raw bits.

Floats of one sign sort as their bits do. So the maximum of the bits as signed integers is the
largest positive value, the maximum as unsigned ones is the most negative, and NaN and Inf sort
above both. Two vectorised passes, with no copy, then clear almost every piece; only one that
holds something extreme is decoded.
"""

import math
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from trainkeep.formats.dtypes import item_size
from trainkeep.formats.layout import TensorEntry

EXTREME = 1e8  # No trained weight comes near this.
LARGE_IN_VECTOR = 100  # From here on its median is worked out, to tell an outlier from a total.
BLOCK = 256  # Zeros are sought in blocks of this many bytes, which finds any run of twice that.
KEPT_HOLES = 8

_FULLY_SUMMED = 1 << 20  # The fingerprint of a larger tensor takes one word of each block.
_SAMPLE = 1000
_NO_ZEROS = (-1, -1)
_WORD = np.dtype("<u8")
_AS_REAL = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_NATIVE = {"float16": "<e", "float32": "<f", "float64": "<d"}
_FP8_EXPONENTS = {  # The width and the bias.
    "float8_e4m3fn": (4, 7),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2": (5, 15),
    "float8_e5m2fnuz": (5, 16),
}


class Tally:
    """What is known of a tensor, or of one piece of it."""

    __slots__ = (
        "fingerprint", "high", "holes", "leading_zeros", "low", "nan", "negative_inf",
        "positive_inf", "scattered_zeros", "trailing_zeros", "typical", "zero_blocks",
    )  # fmt: skip

    def __init__(self) -> None:
        self.low = self.high = 0.0  # The finite extremes, or 0 on a side that has no value.
        self.nan = self.negative_inf = self.positive_inf = 0
        self.typical = 0.0  # The median magnitude beside an extreme value.
        self.fingerprint = 0
        self.zero_blocks = 0
        self.scattered_zeros = 0  # Other blocks that begin with zeros: a measure of sparsity.
        self.holes: tuple[tuple[int, int], ...] = ()  # The longest runs of zeros, in bytes.
        # Zeros at the two ends, as ranges of bytes: a hole in the next piece may reach into them.
        self.leading_zeros = self.trailing_zeros = _NO_ZEROS

    def extend(self, piece: "Tally") -> None:
        """Add the piece that comes next."""
        self.low, self.high = min(self.low, piece.low), max(self.high, piece.high)
        self.nan += piece.nan
        self.negative_inf += piece.negative_inf
        self.positive_inf += piece.positive_inf
        self.typical = max(self.typical, piece.typical)
        self.fingerprint += piece.fingerprint
        self.zero_blocks += piece.zero_blocks
        self.scattered_zeros += piece.scattered_zeros
        if self.holes or piece.holes:
            self.holes = self._joined_holes(piece)
        self.trailing_zeros = piece.trailing_zeros

    def _joined_holes(self, piece: "Tally") -> tuple[tuple[int, int], ...]:
        before, after = list(self.holes), list(piece.holes)
        if before and after and before[-1][1] == after[0][0]:
            before[-1] = (before[-1][0], after.pop(0)[1])
        elif before and before[-1][1] == piece.leading_zeros[0]:
            before[-1] = (before[-1][0], piece.leading_zeros[1])
        elif after and after[0][0] == self.trailing_zeros[1]:
            after[0] = (self.trailing_zeros[0], after[0][1])
        longest = sorted(before + after, key=lambda hole: hole[0] - hole[1])[:KEPT_HOLES]
        return tuple(sorted(longest))


def measure(tensor: TensorEntry, data: Any, position: int) -> Tally:
    """Tally `data`, a uint8 array that begins `position` bytes into the tensor."""
    tally = Tally()
    if len(data) > 1 << 16 and not data[:8].view(_WORD).flags.aligned:
        data = data.copy()  # NumPy's vector loops need aligned data.
    if encoding := _encoding(tensor.dtype):
        _measure_floats(tally, encoding, tensor, data, position)
    elif tensor.length <= 8 and tensor.length == item_size(tensor.dtype):
        tally.high = max(0, int.from_bytes(data.tobytes(), "little", signed=True))  # A counter.

    words = data[: len(data) // 8 * 8].view(_WORD)
    sample = words[: len(data) // BLOCK * (BLOCK // 8) : BLOCK // 8].copy()
    if tensor.length > _FULLY_SUMMED:
        tally.fingerprint = int(np.add.reduce(sample))
    else:
        rest = int.from_bytes(data[len(words) * 8 :].tobytes(), "little")
        tally.fingerprint = int(np.add.reduce(words)) + rest
    if np.count_nonzero(sample) < len(sample):
        _find_holes(tally, data, words, sample, position)
    end = position + len(data)
    if position and (count := _zeros_at_start(data[:BLOCK])):
        tally.leading_zeros = (position, position + count)
    if end < tensor.length and (count := _zeros_at_end(data[-BLOCK:])):
        tally.trailing_zeros = (end - count, end)
    return tally


class _Encoding(NamedTuple):
    name: str
    signed: np.dtype
    unsigned: np.dtype
    sign_bit: int


@cache
def _encoding(dtype: str) -> _Encoding | None:
    name = _AS_REAL.get(dtype, dtype)
    if name not in (*_NATIVE, *_FP8_EXPONENTS, "bfloat16", "float8_e8m0fnu"):
        return None
    size = item_size(name)
    return _Encoding(name, np.dtype(f"<i{size}"), np.dtype(f"<u{size}"), 1 << (size * 8 - 1))


def _measure_floats(
    tally: Tally, encoding: _Encoding, tensor: TensorEntry, data: Any, position: int
) -> None:
    name, signed, unsigned, sign_bit = encoding
    bits = data[: len(data) // unsigned.itemsize * unsigned.itemsize].view(unsigned)
    if not len(bits):
        return
    top = int(np.maximum.reduce(bits))
    if top < sign_bit or name == "float8_e8m0fnu":
        low, high = 0.0, _value(name, top)
    else:
        low = _value(name, top)
        high = _value(name, max(0, int(np.maximum.reduce(bits.view(signed)))))
        if name.endswith("fnuz") and np.minimum.reduce(bits.view(signed)) == -sign_bit:
            high = math.nan  # These types spell NaN as negative zero.
    is_short_vector = len(tensor.shape) == 1 and tensor.length <= _FULLY_SUMMED
    extreme = LARGE_IN_VECTOR if is_short_vector else EXTREME
    has_gaps = bool(tensor.strides) and _has_gaps(tensor)
    if math.isfinite(low) and math.isfinite(high) and not has_gaps:
        tally.low, tally.high = low, high
        if max(-low, high) >= extreme:
            tally.typical = _typical(_decode(name, bits[:: len(bits) // _SAMPLE | 1]))
        return

    values = _decode(name, bits)
    if has_gaps:
        values = values[_in_view(tensor, position, len(bits), unsigned.itemsize)]
    finite = values[np.isfinite(values)]
    tally.negative_inf = int(np.count_nonzero(values == -np.inf))
    tally.positive_inf = int(np.count_nonzero(values == np.inf))
    tally.nan = len(values) - len(finite) - tally.negative_inf - tally.positive_inf
    tally.low, tally.high = float(finite.min(initial=0)), float(finite.max(initial=0))
    tally.typical = _typical(finite[:: len(finite) // _SAMPLE | 1])


def _typical(sample: Any) -> float:
    sizes = np.abs(sample)
    sizes = np.sort(sizes[sizes > 0])
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0.0


def _value(name: str, bits: int) -> float:
    if name in _NATIVE:
        return float(struct.unpack(_NATIVE[name], bits.to_bytes(item_size(name), "little"))[0])
    if name == "bfloat16":
        return _value("float32", bits << 16)
    return float(_fp8_values(name)[bits])


def _decode(name: str, bits: Any) -> Any:
    if name == "bfloat16":
        return (bits.astype("<u4") << 16).view("<f4")
    if name in _NATIVE:
        return bits.view(_NATIVE[name])
    return _fp8_values(name)[bits]


@cache
def _fp8_values(name: str) -> Any:
    codes = np.arange(256)
    if name == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127))
    width, bias = _FP8_EXPONENTS[name]
    scale = 1 << (7 - width)
    exponent, fraction = (codes & 127) // scale, codes % scale / scale
    values = np.where(exponent, 1 + fraction, 2 * fraction) * 2.0 ** (exponent - bias)
    if name == "float8_e5m2":
        values[exponent == 31] = np.where(fraction[exponent == 31], np.nan, np.inf)
    else:
        values[[128] if name.endswith("fnuz") else [127, 255]] = np.nan
    return np.where(codes > 127, -values, values)


def _has_gaps(tensor: TensorEntry) -> bool:
    """A slice of columns leaves other data, or garbage, between its rows."""
    return math.prod(tensor.shape) * item_size(tensor.dtype) < tensor.length


def _in_view(tensor: TensorEntry, position: int, count: int, width: int) -> Any:
    index = (position + np.arange(count) * width) // item_size(tensor.dtype)
    inside = np.ones(count, bool)
    for stride, extent in sorted(zip(tensor.strides or (), tensor.shape, strict=True))[::-1]:
        if stride and extent > 1:
            step, index = np.divmod(index, stride)
            inside &= step < extent
    return inside & (index == 0)


def _find_holes(tally: Tally, data: Any, words: Any, sample: Any, position: int) -> None:
    blocks = words[: len(sample) * (BLOCK // 8)].reshape(len(sample), -1)
    candidates = np.flatnonzero(sample == 0)
    if len(candidates) == len(sample) and not np.maximum.reduce(words):
        zero = candidates
    else:
        zero = candidates[np.bitwise_or.reduce(blocks[candidates], axis=1) == 0]
    tally.zero_blocks, tally.scattered_zeros = len(zero), len(candidates) - len(zero)
    if not len(zero):
        return
    breaks = np.flatnonzero(np.diff(zero) > 1)
    starts, stops = zero[np.append(0, breaks + 1)], zero[np.append(breaks, -1)] + 1
    holes = []
    for run in sorted(np.argsort(starts - stops, kind="stable")[:KEPT_HOLES]):
        start, stop = int(starts[run]) * BLOCK, int(stops[run]) * BLOCK
        start -= _zeros_at_end(data[max(0, start - BLOCK) : start])
        stop += _zeros_at_start(data[stop : stop + BLOCK])
        holes.append((position + start, position + stop))
    tally.holes = tuple(holes)


def _zeros_at_start(data: Any) -> int:
    return len(data) - len(data.tobytes().lstrip(b"\0"))


def _zeros_at_end(data: Any) -> int:
    return len(data) - len(data.tobytes().rstrip(b"\0"))
