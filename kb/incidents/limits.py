"""What a token that is limited to some runs reports stays within them until on-call confirms it."""

from collections.abc import Mapping
from typing import Any

from trainkeep.causes import TAINTING_CAUSES
from trainkeep_site.core import authority

Limit = list[str] | None


def can_reach_other_runs(values: Mapping[str, Any]) -> bool:
    """Whether an incident with this cause and these nodes can exclude a node or taint."""
    return bool(values["nodes"]) or values["cause"] in TAINTING_CAUSES


def limit_for(values: Mapping[str, Any]) -> Limit:
    """The limit of an incident that the current caller gives this cause and these nodes."""
    runs = authority.current().runs
    return sorted(runs) if runs is not None and can_reach_other_runs(values) else None


def may_join(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two reports can be one incident without changing which runs either affects."""
    if first["limited_to_runs"] == second["limited_to_runs"]:
        return True
    trusted, limited = sorted((first, second), key=lambda one: one["limited_to_runs"] is not None)
    if trusted["limited_to_runs"] is not None:
        return False
    return not can_reach_other_runs(trusted) or (
        set(limited["nodes"]) <= set(trusted["nodes"]) and limited["cause"] not in TAINTING_CAUSES
    )


def joint_limit(first: Mapping[str, Any], second: Mapping[str, Any]) -> Limit:
    limits = [one["limited_to_runs"] for one in (first, second) if can_reach_other_runs(one)]
    return None if not limits or None in limits else sorted(set().union(*limits))
