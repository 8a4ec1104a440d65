"""An incident as it was reported, checked and diagnosed but not yet stored."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from django.utils import timezone

from kb.fleet.budgets import TIMES
from kb.fleet.inventory import current_names, node_names
from kb.incidents.fields import NewIncident
from kb.incidents.limits import limit_for
from kb.incidents.logs import Log, read_log
from kb.incidents.nearby import earliest_start, nearby_attempts
from kb.incidents.rules import check_incident, clean_words
from kb.models.fleet import Fleet
from kb.models.incident import Incident
from kb.models.run import Run
from trainkeep.causes import CAUSES
from trainkeep.diagnose import Diagnosis
from trainkeep_site.core.names import MAX_NAME_LENGTH, NODE_NAME


@dataclass
class Draft:
    incident: Incident
    run: Run | str | None
    fleet: Fleet | str | None
    nodes: list[str]
    log: Log | None
    # The fault was put into a drill or a self-check on purpose, so it says nothing of the nodes.
    injected: bool = False
    left_empty: Collection[str] = ()

    @property
    def run_name(self) -> str | None:
        return self.run.name if isinstance(self.run, Run) else self.run or None


def draft_incident(fields: NewIncident) -> Draft:
    """Check a report and read its log. This is the slow part, so it writes nothing."""
    given: dict[str, Any] = {field: value for field, value in fields.items() if value is not None}
    run, fleet, log = (given.pop(name, None) for name in ("run", "fleet", "log"))
    nodes, injected = given.pop("nodes", ()), given.pop("injected", False)
    left_empty = given.pop("left_empty", ())
    incident = Incident(**given | clean_words({"title": "", **given}))
    times = [given[field] for field in TIMES if field in given]
    incident.occurred_at = given.get("occurred_at") or min(times, default=timezone.now())
    check_incident(incident)
    if incident.details.get("armed") is False and incident.suspect_since:
        # This is how spools written by release 1.0 say it.
        incident.taints_nothing |= incident.suspect_since == incident.suspect_until
    draft = Draft(incident, run, fleet, sorted(node_names(nodes)), read_log(log) if log else None)
    draft.left_empty = left_empty
    if draft.log:
        for field, value in lessons_of(draft.log, incident, draft.nodes, left_empty).items():
            setattr(draft if field == "nodes" else incident, field, value)
        if "occurred_at" not in {*given, *left_empty}:
            _take_times(draft, draft.log.diagnosis)
    draft.nodes = sorted(current_names(draft.nodes))
    if injected:
        draft.injected = incident.game_day = incident.taints_nothing = True
    incident.limited_to_runs = limit_for({"cause": incident.cause, "nodes": draft.nodes})
    return draft


def _take_times(draft: Draft, found: Diagnosis) -> None:
    """Take times from the log only if they agree with all other known times.

    A log's timestamps seldom name their zone.
    """
    incident, occurred_at = draft.incident, found.occurred_at
    if occurred_at is None:
        return
    # So far this is the earliest time that was stated, else the present.
    latest = incident.occurred_at
    bounds = [earliest_start(draft.run_name, incident.attempt_id), incident.suspect_since]
    if occurred_at > latest or any(bound and occurred_at < bound for bound in bounds):
        return
    incident.occurred_at = occurred_at
    if "detected_at" in draft.left_empty:
        return
    if incident.detected_at is None and found.detected_at and found.detected_at <= latest:
        incident.detected_at = found.detected_at


def lessons_of(
    log: Log, incident: Incident, nodes: list[str], left_empty: Collection[str] = ()
) -> dict[str, Any]:
    """What a log's diagnosis adds to an incident. It overrules nothing that was stated."""
    found = log.diagnosis
    if found.cause not in CAUSES or found.cause == "unknown":
        return {}
    lessons: dict[str, Any] = {}
    # A guess takes no node out of service: it names none, and quarantines none that was stated.
    quarantines = found.cause == "sdc" and nodes and not found.sure
    is_open_question = incident.cause == "unknown" and "cause" not in left_empty
    if incident.cause == found.cause or (is_open_question and not quarantines):
        lessons["cause"] = found.cause
        if not incident.signature:
            lessons["signature"] = (found.signature or "")[:200]
            lessons["advice"] = incident.advice or _advice(found, nodes)
    if not nodes and found.sure and found.node and re.fullmatch(NODE_NAME, found.node):
        lessons["nodes"] = _as_the_job_names_it(found.node[:MAX_NAME_LENGTH], incident)
    noticed_sooner = incident.source in (Incident.Source.ALERT, Incident.Source.HEARTBEAT)
    if found.timeout_only and not noticed_sooner:
        lessons["timeout_only"] = True
    return {field: value for field, value in lessons.items() if field not in left_empty}


def _as_the_job_names_it(host: str, incident: Incident) -> list[str]:
    """A log may have a pod's name or a full host name. Only a node of the attempt is blamed."""
    if incident.attempt_id is None:
        return [host]
    attempts = nearby_attempts(
        run_id=None, attempt_id=incident.attempt_id, nodes=[], at=incident.occurred_at
    )
    if not (own := {name for attempt in attempts for name in attempt.nodes}):
        return [host]
    alike = [name for name in own if name.partition(".")[0] == host.partition(".")[0]]
    return [host] if host in own else alike if len(alike) == 1 else []


def _advice(found: Diagnosis, nodes: list[str]) -> str:
    if found.sure or not found.node or nodes:
        return found.advice
    doubt = f"The log points to {found.node}, but does not prove it. If you agree, name that node."
    return f"{doubt} {found.advice}"
