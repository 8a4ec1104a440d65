"""Edits to an incident. Each is recorded on its timeline, and none silently overwrites another."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Unpack

from django.core.exceptions import PermissionDenied, ValidationError
from django.db import transaction
from django.utils import timezone

from kb.fleet import node_state
from kb.fleet.budgets import TIMES
from kb.fleet.inventory import current_names, node_names
from kb.incidents.fields import IncidentChanges
from kb.incidents.nearby import run_of_attempt
from kb.incidents.rules import EDITABLE, WINDOW, clean_words, could_lift_taint
from kb.incidents.storing import apply_changes, as_json, lock, values_of
from kb.models.incident import Incident, IncidentNode, TimelineEntry
from kb.models.run import Run
from kb.signals import incident_changed
from trainkeep import hostlist
from trainkeep_site.core import authority
from trainkeep_site.core.bulk import save_fields
from trainkeep_site.core.errors import Conflict
from trainkeep_site.core.names import SYSTEM_ACTOR
from trainkeep_site.core.text import clean_text


class EditConflict(Conflict):
    """Someone else changed the same fields meanwhile. `theirs` holds their values by field."""

    def __init__(self, theirs: dict[str, Any], actors: Iterable[str], version: int) -> None:
        super().__init__(
            f"{', '.join(sorted(set(actors)))} changed {', '.join(theirs)} while you were editing. "
            f"Nothing was saved. Compare with version {version}, then send yours again."
        )
        self.theirs = theirs
        self.version = version


@transaction.atomic
def update_incident(
    incident: Incident,
    *,
    actor: str,
    version: int | None = None,
    **edits: Unpack[IncidentChanges],
) -> Incident:
    """Change some fields, and return the incident as it now is.

    With the `version` that the editor saw, a field that they left as it was keeps what others
    made of it since, and one that both changed raises EditConflict.
    """
    changes: dict[str, Any] = dict(edits)
    if unknown := changes.keys() - set(EDITABLE):
        raise ValidationError(dict.fromkeys(unknown, "This field cannot be edited."))
    incident = _lock_unmerged(incident)
    if "nodes" in changes:
        changes["nodes"] = sorted(current_names(node_names(changes["nodes"])))
    changes |= clean_words(changes)
    if "run" in changes:
        run = changes["run"]
        changes["run"] = run.name if isinstance(run, Run) else run or None
    stored = values_of(incident)
    names_attempt = changes.get("attempt_id") and incident.attempt_inferred
    stays_harmless = changes.get("taints_nothing")
    changes = {field: new for field, new in changes.items() if new != stored[field]}
    if version is not None:
        changes = _own_changes(incident, changes, version, stored)
    if "run" in changes:
        changes.setdefault("attempt_id", None)
    if incident.taints_nothing and any(map(changes.get, WINDOW)) and not stays_harmless:
        # Whoever gives the incident a window means it to taint.
        changes["taints_nothing"] = False
    if attempt_id := changes.get("attempt_id"):
        named = changes.get("run", stored["run"])
        if (run := run_of_attempt(attempt_id, named)) and not named:
            changes["run"] = run.name
    if not authority.current().is_oncall and (fields := could_lift_taint(stored, changes)):
        raise PermissionDenied(
            f"Changing {', '.join(fields)} could lift taint, which takes the oncall role."
        )
    if "cause" in changes:
        changes |= _diagnosis_for(incident, changes["cause"])
    if names_attempt or "attempt_id" in changes:
        changes["attempt_inferred"] = False
    apply_changes(incident, changes, actor=actor)
    return incident


@transaction.atomic
def stamp_progress(
    incident: Incident, *, actor: str, note: str = "", **times: datetime
) -> Incident:
    """Fill in times that an open incident lacks, leaving out any that would be out of order."""
    incident = lock(incident)
    if incident.status != Incident.Status.OPEN:
        return incident
    known = {field: getattr(incident, field) for field in TIMES}
    stamps = {}
    for index, field in enumerate(TIMES):
        if known[field] is None and (time := times.get(field)):
            earlier = [known[other] for other in TIMES[:index] if known[other]]
            later = [known[other] for other in TIMES[index:] if known[other]]
            if max(earlier) <= time <= min(later, default=time):
                known[field] = stamps[field] = time
    if stamps:
        apply_changes(incident, stamps, actor=actor, text=note)
    return incident


@transaction.atomic
def stamp_now(incident: Incident, field: str, *, actor: str) -> Incident:
    """Stamp the end of a phase for a person, who is told why if that cannot be done."""
    if field not in TIMES[1:]:
        raise ValidationError("There is no such phase.")
    incident, done = lock(incident), field.removesuffix("_at")
    if incident.status not in Incident.STANDING:
        raise Conflict(f"Nothing was stamped: this incident is {incident.status}.")
    if at := getattr(incident, field):
        when = f"{timezone.localtime(at):%Y-%m-%d %H:%M:%S}"
        raise Conflict(f"It was already stamped as {done}, at {when}. Edit it to change that.")
    times: dict[str, Any] = {field: timezone.now()}
    stamped = stamp_progress(incident, actor=actor, **times)
    if getattr(stamped, field) is None:
        raise Conflict(
            "The current time is out of order with the incident's other times. Edit them instead."
        )
    return stamped


def stamp_recovery(incident: Incident, at: datetime, *, actor: str, note: str = "") -> Incident:
    """Resolve an open incident at this time, or at its last stamp if that is later."""
    stamps = filter(None, (getattr(incident, field) for field in TIMES))
    return stamp_progress(incident, actor=actor, note=note, recovered_at=max(at, *stamps))


@transaction.atomic
def dismiss_incident(incident: Incident, *, actor: str, reason: str = "") -> Incident:
    """Mark a false alarm: remove its taint, release its nodes and leave it out of the metrics."""
    incident = _lock_unmerged(incident)
    if incident.status != Incident.Status.DISMISSED:
        text = clean_text(reason, "reason")
        apply_changes(incident, {"status": Incident.Status.DISMISSED}, actor=actor, text=text)
    return incident


@transaction.atomic
def confirm_incident(incident: Incident, *, actor: str) -> Incident:
    """Confirm a run-limited token's report: it then excludes nodes and taints in all runs."""
    incident = _lock_unmerged(incident)
    if incident.limited_to_runs is not None:
        if (caller := authority.current()).runs is not None:
            raise caller.beyond_its_runs("let the incident affect every run")
        text = "Confirmed: it now applies to every run."
        apply_changes(incident, {"limited_to_runs": None}, actor=actor, text=text)
    return incident


@transaction.atomic
def restore_incident(incident: Incident, *, actor: str) -> Incident:
    """Undo a dismissal."""
    incident = _lock_unmerged(incident)
    if incident.status == Incident.Status.DISMISSED:
        edits = incident.timeline.filter(changes__has_key="status").order_by("-version")
        status = edits[0].changes["status"][0] if edits else Incident.Status.OPEN
        apply_changes(incident, {"status": status}, actor=actor)
    return incident


@transaction.atomic
def clear_nodes(
    incident: Incident,
    nodes: str | Iterable[str] | None = None,
    *,
    actor: str,
    at: datetime | None = None,
    reason: str = "",
    settle: bool = True,
) -> Incident:
    """End the outage of some of an incident's nodes, or of all. For `sdc` it ends their taint.

    `settle=False` is for a caller that goes on to settle the nodes' states itself.
    """
    incident = _lock_unmerged(incident)
    links = {link.node.name: link for link in incident.node_links.select_related("node")}
    names = list(links) if nodes is None else current_names(node_names(nodes))
    if strangers := [name for name in names if name not in links]:
        raise ValidationError({"nodes": f"Not in this incident: {hostlist.compress(strangers)}."})
    if at is not None and at < incident.occurred_at:
        raise ValidationError({"at": "A node cannot be cleared before the incident occurred."})
    at = at or max(timezone.now(), incident.occurred_at)
    down = {links[name]: at for name in names if links[name].cleared_at is None}
    clear_links(incident, down, actor=actor, reason=clean_text(reason, "reason"), settle=settle)
    return incident


def clear_links(
    incident: Incident,
    ends: Mapping[IncidentNode, datetime],
    *,
    actor: str,
    reason: str,
    settle: bool = True,
) -> None:
    """End these outages of a locked incident, each at its own time."""
    if not ends:
        return
    for link, at in ends.items():
        link.cleared_at, link.cleared_by = at, actor or SYSTEM_ACTOR
        if link.down_until and link.down_until > at:
            link.down_until = None
    save_fields(list(ends), ["cleared_at", "cleared_by", "down_until"])
    text = f"Cleared {hostlist.compress([link.node.name for link in ends])}. {reason}".strip()
    incident.timeline.create(
        kind=TimelineEntry.Kind.NOTE, actor=actor, text=text, version=incident.version
    )
    if settle:
        node_ids = [link.node_id for link in ends]
        node_state.settle_states(
            node_ids, actor=actor, reason=reason or "Cleared.", incident=incident
        )
    incident_changed.send(Incident, incident=incident, created=False)


def _diagnosis_for(incident: Incident, cause: str) -> dict[str, str]:
    """A signature and its advice go with their cause, and come back if that cause does."""
    edits = incident.timeline.filter(changes__has_key="cause").order_by("-version")
    earlier: dict[str, Any] = next(
        (one.changes for one in edits if one.changes["cause"][0] == cause), {}
    )
    return {field: earlier.get(field, [""])[0] for field in ("signature", "advice")}


def _lock_unmerged(incident: Incident) -> Incident:
    incident = lock(incident)
    if incident.status == Incident.Status.MERGED:
        raise Conflict(f"This incident was merged into {incident.merged_into_id}. Edit that one.")
    return incident


def _own_changes(
    incident: Incident, changes: Mapping[str, Any], version: int, stored: Mapping[str, Any]
) -> dict[str, Any]:
    """Of the values that differ from the stored ones, those that this editor really changed."""
    seen: dict[str, Any] = {}
    editors: dict[str, str] = {}
    for entry in incident.timeline.filter(version__gt=version).order_by("version"):
        for name, (old, _) in entry.changes.items():
            # An entry that only adds nodes does not list those that there were.
            field = "nodes" if name == "more_nodes" else name
            seen.setdefault(field, old)
            editors[field] = entry.actor or SYSTEM_ACTOR
    own = {
        field: new
        for field, new in changes.items()
        if field not in seen or as_json(new) != seen[field]
    }
    theirs = {
        field: stored[field]
        for field in own
        if field in seen and as_json(stored[field]) != seen[field]
    }
    if theirs:
        raise EditConflict(theirs, [editors[field] for field in theirs], incident.version)
    return own
