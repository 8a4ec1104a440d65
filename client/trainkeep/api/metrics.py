"""The names and values that a checkpoint's metrics may have."""

import math
import re
from collections.abc import Mapping
from typing import Any

MAX_METRICS = 1000
MAX_NAME_LENGTH = 200
# No comma and no comparison sign, so that a name can stand in a filter such as `loss<2,acc>0.9`.
_PUNCTUATION = r" .:/@%+()\[\]-"
NAME = re.compile(rf"\w[\w{_PUNCTUATION}]{{0,{MAX_NAME_LENGTH - 1}}}(?<! )")
_FOREIGN = re.compile(rf"^\W|[^\w{_PUNCTUATION}]")


def sendable(metrics: Mapping[Any, Any]) -> dict[str, float | None]:
    """What a framework logged, in a form that the server takes.

    Other characters in a name become `_`. NaN and infinity become None, which means "no value".
    Whatever is not one number, such as a text or a histogram, is left out.
    """
    cleaned: dict[str, float | None] = {}
    for key, value in metrics.items():
        name = _FOREIGN.sub("_", str(key).strip())[:MAX_NAME_LENGTH].rstrip()
        if not name or isinstance(value, (str, bytes, bool)) or len(cleaned) == MAX_METRICS:
            continue
        try:
            number = float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            continue
        cleaned[name] = number if math.isfinite(number) else None
    return cleaned
