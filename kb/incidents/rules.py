"""What makes an incident valid, which edits could lift taint, and what deserves a warning."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from kb.fleet.budgets import TIMES
from kb.fleet.inventory import new_node_warning
from kb.incidents.fields import IncidentChanges
from kb.models.incident import Incident
from trainkeep import hostlist
from trainkeep.causes import CAUSES, TAINTING_CAUSES
from trainkeep_site.core.masking.values import masked
from trainkeep_site.core.text import check_text, clean_text

MAX_TITLE_LENGTH = 500
WINDOW = ("suspect_since", "suspect_until")
EDITABLE = tuple(IncidentChanges.__annotations__)
_ALLOWED = {
    "cause": list(CAUSES),
    "kind": Incident.Kind.values,
    "source": Incident.Source.values,
    "remedy": ["", *Incident.Remedy.values],
}

_RESTART = re.compile(r"restart|reboot|requeu|resubmit|relaunch|重启", re.IGNORECASE)
_MORE_THAN_RESTART = re.compile(
    r"swap|replac|rerout|degrad|exclud|drain|cordon|spare|without|fewer|换|剔除|隔离|绕|降级",
    re.IGNORECASE,
)


def check_incident(incident: Incident, changed: Mapping[str, Any] | None = None) -> None:
    """Refuse what cannot be stored or cannot be true. `changed` says which time to blame."""
    check_text(incident.title, "title", MAX_TITLE_LENGTH, required=True)
    check_text(incident.root_cause, "root_cause")
    check_text(incident.recovery_action, "recovery_action")
    for field, allowed in _ALLOWED.items():
        if getattr(incident, field) not in allowed:
            raise ValidationError({field: f"Must be one of: {', '.join(filter(None, allowed))}."})
    if incident.occurred_at is None:
        raise ValidationError({"occurred_at": "An incident must say when it occurred."})
    for fields in (TIMES, WINDOW):
        known = [field for field in fields if getattr(incident, field)]
        for earlier, later in zip(known, known[1:], strict=False):
            if getattr(incident, later) >= getattr(incident, earlier):
                continue
            if changed and earlier in changed and later not in changed:
                raise _out_of_order(incident, earlier, "after", later)
            raise _out_of_order(incident, later, "before", earlier)


def clean_title(title: str) -> str:
    return clean_text(" ".join(title.split()), "title", MAX_TITLE_LENGTH, required=True)


def names_any(title: str, nodes: set[str]) -> bool:
    """Whether a title has one of these nodes: by its name, with a domain, or in a host list."""
    names = set(re.findall(r"[\w-]+", title)) | set(re.findall(r"[\w.-]*\w", title))
    for hosts in re.findall(r"[\w.-]+\[[\d,-]+\][\w-]*", title):
        with suppress(hostlist.HostlistError):
            names.update(hostlist.expand(hosts))
    return not names.isdisjoint(nodes)


def clean_words(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an incident's values that hold free text, as they are stored."""
    texts = [field for field in ("root_cause", "recovery_action") if values.get(field)]
    words: dict[str, Any] = {field: clean_text(values[field], field) for field in texts}
    if values.get("details"):
        words["details"] = masked(values["details"], "details")
    return words | ({"title": clean_title(values["title"])} if "title" in values else {})


def could_lift_taint(before: Mapping[str, Any], changes: Mapping[str, Any]) -> list[str]:
    """The changed fields that might make an incident taint less than it did."""
    if before["cause"] not in TAINTING_CAUSES:
        return []

    def narrows(field: str, new: Any) -> bool:
        old = before[field]
        if field == "nodes":
            # A first node moves the window's start from the attempt's to that node's last check.
            return not old or not set(old) <= set(new)
        if field in WINDOW:
            # A default can lie on either side of a stated time.
            return None in (old, new) or (new > old if field == "suspect_since" else new < old)
        if field == "taints_nothing":
            return bool(new)
        if field in ("detected_at", "restarted_at"):
            # They close the window of a run that reports no attempts.
            return old is not None and (new is None or new < old)
        return field in ("cause", "kind", "run", "attempt_id", "occurred_at")

    return [field for field, new in changes.items() if narrows(field, new)]


def only_restarted(incident: Incident) -> bool:
    """Whether the recovery on record is a restart that changed nothing."""
    if incident.remedy:
        return incident.remedy == Incident.Remedy.RESTART
    action = incident.recovery_action
    return bool(_RESTART.search(action)) and not _MORE_THAN_RESTART.search(action)


def warnings_for(incident: Incident, new_nodes: Sequence[str] = ()) -> list[str]:
    """What whoever handles the incident should be told. Makes no query."""
    found = []
    if new_nodes and incident.status in Incident.STANDING:
        found.append(new_node_warning(list(new_nodes)))
    if incident.cause == "fail_slow" and only_restarted(incident):
        found.append(
            "A restart does not cure a slow node: the job will be as slow when it lands there "
            "again. Swap the node, reroute around it, or go on without it."
        )
    if incident.cause == "numerics" and incident.run_id is None:
        found.append("No run is named, so this taints only a job that was alone on its nodes.")
    since = incident.suspect_since
    if incident.cause in TAINTING_CAUSES and since and since > timezone.now():
        found.append("The window opens in the future, so it taints nothing yet. Check its zone.")
    if isinstance(lead := incident.details.get("clock_ahead_seconds"), int):
        found.append(
            f"Its times lay up to {lead:,} s in the future, and were set back. Check the "
            "reporter's clock and zone."
        )
    if incident.limited_to_runs is not None and incident.status in Incident.STANDING:
        found.append(
            f"A token that is limited to {', '.join(incident.limited_to_runs)} reported this. It "
            "takes no node out of service, and taints no other run, until on-call confirms it."
        )
    if incident.timeout_only:
        found.append(
            "Only the NCCL timeout noticed this fault. Heartbeats or node alerts would have "
            "found it sooner."
        )
    return found


def _out_of_order(incident: Incident, field: str, side: str, other: str) -> ValidationError:
    at = getattr(incident, other)
    # With its parts, so that a form can say it in its own labels and zone.
    parts = {"side": side, "other": other, "at": at, "when": at.isoformat(timespec="seconds")}
    problem = ValidationError("Cannot be %(side)s %(other)s (%(when)s).", "out_of_order", parts)
    return ValidationError({field: problem})
