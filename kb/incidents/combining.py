"""Combines two reports of one fault. The result never taints less than either did alone."""

from collections.abc import Mapping
from typing import Any

from kb.fleet.budgets import TIMES
from kb.incidents.limits import joint_limit
from kb.models.incident import Incident
from trainkeep.causes import HARDWARE_CAUSES, TAINTING_CAUSES

Account = Mapping[str, Any]
_DIAGNOSIS = ("cause", "signature", "advice")
_TAINT_BASIS = ("run", "attempt_id", "attempt_inferred", "suspect_since", "suspect_until")


def account_of(incident: Incident, values: Account) -> dict[str, Any]:
    """An incident's editable values, with the rest of what combining looks at."""
    more = ("source", "signature", "advice", "attempt_inferred", "limited_to_runs")
    return {**values, **{field: getattr(incident, field) for field in more}}


def obstacle(first: Account, second: Account, *, same_training: bool = False) -> str | None:
    """Return why the two cannot be combined into one incident, or None if they can.

    `same_training` says that both fell in one attempt, though they may not name it.
    """
    if first["run"] and second["run"] and first["run"] != second["run"]:
        return "They stopped different runs, and each run's metrics need their own."
    # A person may have confirmed a worker's taint, or have yet to. Neither would carry over.
    raised_by_worker = {first["source"], second["source"]} & set(Incident.FOUND_BESIDE_THE_JOB)
    if second["cause"] in TAINTING_CAUSES and second["source"] in raised_by_worker:
        return "The incident whose taint was raised by a worker must be the target of the merge."
    if {first["cause"], second["cause"]} <= TAINTING_CAUSES:
        alike = ("cause", "run") if same_training else ("cause", "run", "attempt_id")
        same = all(first[field] == second[field] for field in alike)
        named = _names_attempt(first) and _names_attempt(second)
        same_attempt = same_training or named or first["occurred_at"] == second["occurred_at"]
        same_defaults = first["cause"] == "numerics" or all(
            bool(first[field]) == bool(second[field])
            for field in ("suspect_since", "suspect_until", "nodes")
        )
        if raised_by_worker or not (same and same_attempt and same_defaults):
            return "Both taint checkpoints, and no one window covers both. Keep them apart."
    for one, other in ((first, second), (second, first)):
        blamed = other["cause"] in HARDWARE_CAUSES and other["nodes"]
        if one["cause"] == "sdc" and not one["nodes"] and blamed:
            return "Naming a node would move the sdc incident's window. Name it there first."
    return None


def combine(first: Account, second: Account, *, earliest: bool = False) -> dict[str, Any]:
    """Return the values that `first` has once `second` is combined into it.

    `earliest` takes the first times though a window may rest on later ones. Check the taint then.
    """
    lead, other = (second, first) if _weight(second) > _weight(first) else (first, second)
    values = {field: lead[field] for field in _DIAGNOSIS}
    if lead["cause"] == other["cause"] and not lead["signature"]:
        values |= {"signature": other["signature"], "advice": lead["advice"] or other["advice"]}
    values["title"] = lead["title"]
    for field in ("run", "attempt_id", "step"):
        values[field] = other[field] if lead[field] is None else lead[field]
    values["attempt_inferred"] = bool(values["attempt_id"]) and not any(
        _names_attempt(one) and one["attempt_id"] == values["attempt_id"] for one in (lead, other)
    )
    for field in ("root_cause", "recovery_action"):
        values[field] = "\n\n".join(dict.fromkeys(filter(None, [first[field], second[field]])))
    values["limited_to_runs"] = joint_limit(first, second)
    values["remedy"] = first["remedy"] or second["remedy"]
    values["details"] = {**second["details"], **first["details"]}
    if first["details"].get("armed") != second["details"].get("armed") and not values[
        "details"
    ].get("armed"):
        # "The job went on" was true of only one of them.
        del values["details"]["armed"]
    # The host that complains of a symptom is seldom the host at fault.
    blames = _weight(other) == _weight(lead) or other["cause"] in HARDWARE_CAUSES
    if lead["cause"] not in HARDWARE_CAUSES | TAINTING_CAUSES:
        blames = True
    values["nodes"] = sorted({*lead["nodes"], *(other["nodes"] if blames else [])})
    values |= _times(first, second) | _noticed_by(first, second)
    if lead["cause"] in TAINTING_CAUSES:
        values |= _taint_basis(lead, other) | (_times(first, second) if earliest else {})
    return _in_order(values, first, second)


def _names_attempt(account: Account) -> bool:
    return account["attempt_id"] is not None and not account["attempt_inferred"]


def _weight(account: Account) -> int:
    """Rank a cause by how much it explains. A hang or a crash is a symptom of a deeper fault."""
    cause = account["cause"]
    if cause in TAINTING_CAUSES:
        return 5
    if cause in HARDWARE_CAUSES:
        # Ranks that lose a peer report a network error, whatever happened to the peer.
        return 3 if cause == "network" and account["source"] == Incident.Source.CRASH else 4
    if account["source"] == Incident.Source.ATTEMPT and cause == "unknown":
        return -1
    return {"unknown": 0, "hang": 1}.get(cause, 2)


def _times(first: Account, second: Account) -> dict[str, Any]:
    times = {}
    for field in TIMES:
        known = [account[field] for account in (first, second) if account[field]]
        times[field] = (max if field == "recovered_at" else min)(known, default=None)
    return times


def _noticed_by(first: Account, second: Account) -> dict[str, Any]:
    reporters = [one for one in (first, second) if one["source"] != Incident.Source.ATTEMPT]
    earliest = min(reporters or [first], key=lambda one: one["detected_at"] or one["occurred_at"])
    return {"source": earliest["source"], "timeout_only": earliest["timeout_only"]}


def _taint_basis(lead: Account, other: Account) -> dict[str, Any]:
    basis = {field: lead[field] for field in _TAINT_BASIS}
    basis["kind"] = lead["kind"]
    tainting = [one for one in (lead, other) if one["cause"] in TAINTING_CAUSES]
    basis["taints_nothing"] = all(one["taints_nothing"] for one in tainting)
    if {lead["source"], other["source"]} & set(Incident.FOUND_BESIDE_THE_JOB):
        # The source decides whether taint waits to be confirmed.
        basis["source"] = lead["source"]
    if other["cause"] in TAINTING_CAUSES:
        # An unstated end of a numerics window is the attempt's own, which is the widest.
        for field, widest in (("suspect_since", min), ("suspect_until", max)):
            both = lead[field] and other[field]
            basis[field] = widest(lead[field], other[field]) if both else None
        if not _names_attempt(lead):
            for field in TIMES:
                basis[field] = max(filter(None, [lead[field], other[field]]), default=None)
        return basis
    if not _names_attempt(lead):
        # The window then rests on these times, so they must not move.
        basis |= {field: lead[field] for field in TIMES if lead[field]}
    basis["run"] = lead["run"] or other["run"]
    return basis


def _in_order(values: dict[str, Any], *accounts: Account) -> dict[str, Any]:
    """A time that is out of order gives way to the other account's, or is unknown. None moves."""
    latest = values["occurred_at"]
    for field in TIMES[1:]:
        if field == "recovered_at":
            # A recovery from before one of the faults began is not the end of both.
            latest = max(latest, *(one["occurred_at"] for one in accounts))
        known = [values[field], *(one[field] for one in accounts)]
        values[field] = next((time for time in known if time and time >= latest), None)
        latest = values[field] or latest
    return values
