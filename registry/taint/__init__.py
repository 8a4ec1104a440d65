"""Taint is derived from incidents, in the transaction that changes a fact on which it rests."""

from registry.taint.confirming import confirm, waiting_for
from registry.taint.deriving import derive, derive_all, extend, follow_passed_check
from registry.taint.finding import (
    incidents_bearing_on,
    incidents_tainting,
    standing_incidents,
)

__all__ = [
    "confirm",
    "derive",
    "derive_all",
    "extend",
    "follow_passed_check",
    "incidents_bearing_on",
    "incidents_tainting",
    "standing_incidents",
    "waiting_for",
]
