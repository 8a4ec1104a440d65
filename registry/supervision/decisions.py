"""Puts a supervisor's decision on record: on the incident, on its nodes, and before a person."""

import uuid
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote

from django.db import transaction

from kb import incidents
from kb.fleet import exclusions
from kb.incidents.storing import lock_surviving
from kb.models.incident import Incident, TimelineEntry
from kb.models.run import Run
from kb.notifications import notify
from registry.attempts import failures
from registry.models.attempt import Attempt
from registry.models.policy import RunEvent
from trainkeep import hostlist
from trainkeep_site.core import authority
from trainkeep_site.core.locks import lock_history
from trainkeep_site.core.text import clean_text

_KIND = "supervisor"


@transaction.atomic
def record_decision(
    run: Run,
    *,
    id: uuid.UUID,
    actor: str,
    text: str,
    at: datetime,
    attempt: Attempt | None = None,
    incident: Incident | None = None,
    remedy: str = "",
    exclude: Sequence[str] = (),
    release: Sequence[str] = (),
    page: bool = False,
) -> bool:
    """Returns whether it is new. Without an `incident`, it is about the attempt's stop."""
    lock_history()
    text = clean_text(text, "text", required=True)
    if run.events.filter(kind=_KIND, key=id).exists():
        return False
    RunEvent.objects.create(run=run, kind=_KIND, key=id, actor=actor, text=text, at=at)
    stops = failures.stops_of(attempt) if attempt and attempt.ended_at else []
    concerned = dict.fromkeys([*([lock_surviving(incident)] if incident else []), *stops])
    # What a run-limited token reports changes nothing for other runs.
    is_unlimited = authority.current().runs is None
    for each in concerned:
        each.timeline.create(
            kind=TimelineEntry.Kind.NOTE, actor=actor, text=text, at=at, version=each.version
        )
        is_ours = each.run_id == run.pk or (each.run_id is None and is_unlimited)
        if remedy and is_ours and each.status in Incident.STANDING:
            _fill_in(each, remedy, text, at, actor)
    first = next(iter(concerned), None)
    if first and is_unlimited:
        if refused := exclusions.exclude(first, exclude, actor=actor):
            limit = f"{hostlist.compress(refused)} stays in service: the fleet is at its limit."
            incidents.add_note(first, limit, actor=actor)
            text, page = f"{text} {limit}", True
        exclusions.release(run, release, actor=actor, reason=text)
    if page and not run.demo:
        notify(
            "needs_a_person",
            str(id),
            title=f"{run.name} needs a person",
            text="\n".join(filter(None, [text, first.advice if first else ""])),
            path=f"/incidents/{first.id}/" if first else f"/runs/{quote(run.name)}/",
            data={"run": run.name, "incident": first and str(first.id)},
        )
    return True


def _fill_in(incident: Incident, remedy: str, text: str, at: datetime, actor: str) -> None:
    """Only what is blank, so that nothing a person wrote is replaced."""
    incident = incidents.stamp_progress(incident, actor=actor, localized_at=at)
    words = {"remedy": remedy, "recovery_action": text}
    blank = {field: new for field, new in words.items() if not getattr(incident, field)}
    incidents.update_incident(incident, actor=actor, **blank)  # type: ignore[arg-type]
