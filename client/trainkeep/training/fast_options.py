"""The options of `start` for a fast tier."""

import os
import re
from dataclasses import dataclass
from datetime import timedelta

from trainkeep.errors import TrainkeepError
from trainkeep.storage import is_s3, normalize_uri
from trainkeep.training.options import check_interval

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([kmgt])(i?)b?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class FastOptions:
    """docs/tiers.md describes each."""

    directory: str
    every: int | str | timedelta | None
    keep: int
    max_bytes: int | None

    @classmethod
    def of(
        cls,
        directory: str | os.PathLike[str] | None,
        every: int | str | timedelta | None,
        keep: int,
        max_bytes: int | str | None,
    ) -> "FastOptions | None":
        if directory is None:
            if every is not None or max_bytes is not None:
                raise TrainkeepError("fast_every and fast_max_bytes need a fast_directory.")
            return None
        if is_s3(path := normalize_uri(directory)):
            raise TrainkeepError("fast_directory is a path in each node's memory or on its disk.")
        check_interval("fast_every", every)
        if type(keep) is not int or keep < 1:
            raise TrainkeepError("fast_keep must be a whole number, 1 or more.")
        return cls(path, every, keep, None if max_bytes is None else _size(max_bytes))


def _size(given: int | str) -> int:
    size = 0.0
    if isinstance(given, str) and (match := _SIZE.fullmatch(given)):
        size = float(match[1]) * (1024 if match[3] else 1000) ** (
            "kmgt".index(match[2].lower()) + 1
        )
    elif isinstance(given, int | float) and not isinstance(given, bool):
        size = given
    if not 1 <= size < 2**63:
        raise TrainkeepError(
            f"fast_max_bytes is a number of bytes or such as '64GiB', not {given!r}."
        )
    return int(size)
