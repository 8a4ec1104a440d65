"""Automatic reports. The alert, crash report and lost heartbeat of one fault are one incident."""

import uuid
from datetime import timedelta
from typing import Unpack

from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from kb.fleet.budgets import TIMES
from kb.incidents import spreading
from kb.incidents.combining import Account, account_of, combine, obstacle
from kb.incidents.creating import place, store_draft
from kb.incidents.drafts import Draft, draft_incident
from kb.incidents.evidence import attach_log
from kb.incidents.fields import NewIncident
from kb.incidents.limits import may_join
from kb.incidents.nearby import NearbyAttempt, nearby_attempts
from kb.incidents.rules import EDITABLE
from kb.incidents.storing import apply_changes, lock, values_of
from kb.models.incident import Incident, IncidentNode, IncidentReport, TimelineEntry
from trainkeep.causes import HARDWARE_CAUSES, TAINTING_CAUSES
from trainkeep_site.core import authority
from trainkeep_site.core.batches import batched
from trainkeep_site.core.idempotency import reused

Source = Incident.Source
# Reports that an attempt has stopped, which it does only once.
STOPPING_SOURCES = (Source.CRASH, Source.ATTEMPT, Source.HEARTBEAT, Source.SCHEDULER)
JOINED_SOURCES = (*STOPPING_SOURCES, Source.GUARD, Source.ALERT, Source.OUTAGE)
# PyTorch's NCCL timeout is 10 minutes, so a crash can trail its cause by a little more.
JOIN_WINDOW = timedelta(minutes=15)


def report_fault(*, key: str, actor: str, **fields: Unpack[NewIncident]) -> tuple[Incident, bool]:
    """File a report once. Returns its incident, and whether the report is new.

    A report whose `source` is one of JOINED_SOURCES is added to the incident that another of them
    opened for the same fault, if there is one.
    """
    source, request_digest = fields["source"], fields.pop("request_digest", "")
    if known := _reported(key, request_digest):
        return known, False
    draft = draft_incident(fields)
    new = draft.incident
    if not any(getattr(new, field) for field in TIMES[1:]):
        new.detected_at = max(new.occurred_at, timezone.now())
    with transaction.atomic():
        place(draft)
        # Asked again under the lock, since the same report may have been sent twice at once.
        if known := _reported(key, request_digest):
            return known, False
        if Incident.objects.filter(id=new.id).exists():
            raise reused(new.id)
        incident = _file(draft, actor)
        incident.reports.create(key=key, source=source, request_digest=request_digest)
    return incident, True


def _file(draft: Draft, actor: str) -> Incident:
    new = draft.incident
    fault = spreading.fault_of(new) if draft.nodes else ""
    of_nodes_alone = fault and not (new.run_id or new.attempt_id or new.recovered_at)
    if of_nodes_alone and (spread := spreading.spread_at(fault, new.fleet_id, new.occurred_at)):
        if draft.log:
            attach_log(spread.incident, draft.log, actor=actor)
        spreading.widen(spread, draft.nodes, [new.occurred_at], actor=actor)
        return spread.incident
    attempts = nearby_attempts(
        run_id=new.run_id, attempt_id=new.attempt_id, nodes=draft.nodes, at=new.occurred_at
    )
    if new.run_id and attempts and new.source in JOINED_SOURCES and not new.attempt_id:
        new.attempt_id, new.attempt_inferred = attempts[0].id, True
    incident = _join(draft, attempts, actor) or store_draft(draft, actor)
    return spreading.gather(incident, fault, new.occurred_at) if fault else incident


def find_incident(key: uuid.UUID | str) -> Incident | None:
    """The incident with this id, or the one that the report with this key ended up in."""
    by_id = Incident.objects.filter(id=key).first() if isinstance(key, uuid.UUID) else None
    return by_id or Incident.objects.filter(reports__key=str(key)).first()


def _reported(key: str, digest: str) -> Incident | None:
    report = IncidentReport.objects.select_related("incident").filter(key=key).first()
    if report and report.request_digest != digest:
        raise reused(key)
    return report.incident if report else None


def _join(draft: Draft, attempts: list[NearbyAttempt], actor: str) -> Incident | None:
    new = draft.incident
    if new.source not in JOINED_SOURCES:
        return None
    own = {field: getattr(new, field) for field in EDITABLE if field != "nodes"}
    report = account_of(new, own | {"run": new.run and new.run.name, "nodes": draft.nodes})
    for candidate in _candidates(draft, attempts):
        incident = lock(candidate)
        known = account_of(incident, values_of(incident))
        if incident.status not in Incident.STANDING or not _same_fault(known, report):
            continue
        values = combine(known, report)
        if new.cause not in TAINTING_CAUSES:
            values |= {field: known[field] for field in _set_by_hand(incident)}
        if new.source in STOPPING_SOURCES and not values["restarted_at"] and not new.recovered_at:
            # An alert may have cleared already, but the job is still down.
            values["recovered_at"] = None
        if new.cause == "sdc":
            for batch in batched(draft.nodes):
                incident.node_links.filter(node__name__in=batch).update(cleared_by="")
        if draft.log:
            attach_log(incident, draft.log, actor=actor)
        text = f"{Source(new.source).label}: {new.title}"
        apply_changes(incident, values, actor=actor, kind=TimelineEntry.Kind.REPORT, text=text)
        return incident
    return None


def _candidates(draft: Draft, attempts: list[NearbyAttempt]) -> list[Incident]:
    """Incidents of the same job or on the same machines at about the same time, nearest first."""
    new = draft.incident
    close = Q(occurred_at__range=(new.occurred_at - JOIN_WINDOW, new.occurred_at + JOIN_WINDOW))
    if new.attempt_id and new.source in STOPPING_SOURCES:
        # However far apart, unless the job came back by itself in between.
        final = Q(recovered_at=None) | Q(restarted_at__isnull=False)
        close |= Q(final, attempt_id=new.attempt_id, reports__source__in=STOPPING_SOURCES)
    found = Incident.objects.filter(
        close, status__in=Incident.STANDING, kind=new.kind, reports__source__in=JOINED_SOURCES
    )
    if new.attempt_id:
        found = found.filter(Q(attempt_id=None) | Q(attempt_id=new.attempt_id))
    if authority.current().runs is not None:
        found = found.filter(run=new.run_id)
    hosts = set(draft.nodes).union(*(attempt.nodes for attempt in attempts))
    attempt_ids = {attempt.id for attempt in attempts}
    if attempts:
        # A node that was back before the job began did not stop it.
        began = min(attempt.started_at for attempt in attempts)
        found = found.exclude(run=None, recovered_at__lte=began)
    of_the_job = Q(attempt_id__in=attempt_ids) | (Q(run=new.run_id) if new.run_id else Q())
    related = set(found.filter(of_the_job))
    for batch in batched(hosts):
        on_hosts = IncidentNode.objects.filter(node__name__in=batch).values("incident")
        related.update(found.filter(id__in=on_hosts).distinct())
    return sorted(
        related,
        key=lambda one: (one.run_id != new.run_id, abs(one.occurred_at - new.occurred_at), one.id),
    )


def _same_fault(known: Account, report: Account) -> bool:
    if known["attempt_id"] and report["attempt_id"] not in (None, known["attempt_id"]):
        return False
    over_at = known["restarted_at"] or known["recovered_at"]
    # A job can outlive the alert about the fault that kills it by a whole NCCL timeout.
    trails_alert = report["source"] in STOPPING_SOURCES and not known["run"]
    if over_at and report["occurred_at"] >= over_at and not trails_alert:
        return False
    if known["source"] == report["source"] == Source.GUARD:
        return False
    for one, other in ((known, report), (report, known)):
        # A guard that is not armed only reports: the job went on, so what follows is another fault.
        if one["details"].get("armed") is False:
            return False
        # Combined under a tainting cause, a broken node would be either released or treated as
        # corrupting data.
        covered = one["cause"] == "sdc" and set(other["nodes"]) <= set(one["nodes"])
        broken = other["cause"] in HARDWARE_CAUSES - TAINTING_CAUSES and other["nodes"]
        if one["cause"] in TAINTING_CAUSES and broken and not covered:
            return False
    return may_join(known, report) and obstacle(known, report) is None


def _set_by_hand(incident: Incident) -> set[str]:
    edits = incident.timeline.filter(kind=TimelineEntry.Kind.EDIT).values_list("changes", flat=True)
    return {field for changes in edits for field in changes} & {"title", "cause"}
