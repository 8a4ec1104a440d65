"""Whether the ranks hold the same values, at a cost that does not grow with their number."""

import hashlib
from collections.abc import Sequence

from trainkeep.distributed.ranks import Ranks

_BYTES = 6  # A float holds so many exactly.


def are_alike(ranks: Ranks, texts: Sequence[str | None]) -> list[bool]:
    """A collective: for each text, whether all ranks that have one have the same."""
    marks = [None if text is None else _mark(text) for text in texts]
    ceiling = 2 ** (8 * _BYTES)
    both = [(0, 0) if mark is None else (mark, ceiling - mark) for mark in marks]
    highest = ranks.highest(*(number for pair in both for number in pair))
    return [up + down in (0, ceiling) for up, down in zip(highest[::2], highest[1::2], strict=True)]


def _mark(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=_BYTES).digest(), "big")
